"""Write the image tower of Qwen3.5-0.8B as F16, with random weights, for timing.

shaped_tower.py mmproj-MODEL.gguf
"""

import sys

import gguf
import numpy as np

LAYERS, HIDDEN, FFN, HEADS, PATCH, TABLE, OUT = 12, 768, 3072, 12, 16, 48, 1024
w, rng = gguf.GGUFWriter(sys.argv[1], "clip"), np.random.default_rng(0)


def add(name: str, *shape: int, kind: type = np.float16) -> None:
    w.add_tensor(name, rng.normal(0, 0.02, shape).astype(kind))


def linear(name: str, *shape: int) -> None:
    add(f"{name}.weight", *shape)
    add(f"{name}.bias", shape[0], kind=np.float32)


def norm(name: str) -> None:
    w.add_tensor(f"{name}.weight", np.ones(HIDDEN, np.float32))
    add(f"{name}.bias", HIDDEN, kind=np.float32)


sizes = {
    "block_count": LAYERS,
    "embedding_length": HIDDEN,
    "feed_forward_length": FFN,
    "attention.head_count": HEADS,
    "patch_size": PATCH,
    "image_size": TABLE * PATCH,
    "projection_dim": OUT,
    "spatial_merge_size": 2,
}
for key, value in sizes.items():
    w.add_uint32(f"clip.vision.{key}", value)
w.add_string("clip.projector_type", "qwen3vl_merger")
w.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
for key in ("has_vision_encoder", "use_gelu"):
    w.add_bool(f"clip.{key}", True)
for key in ("image_mean", "image_std"):
    w.add_array(f"clip.vision.{key}", [0.5] * 3)
w.add_array("clip.vision.is_deepstack_layers", [False] * LAYERS)

linear("v.patch_embd", HIDDEN, 3, PATCH, PATCH)
add("v.patch_embd.weight.1", HIDDEN, 3, PATCH, PATCH)
add("v.position_embd.weight", TABLE**2, HIDDEN, kind=np.float32)
for at in (f"v.blk.{index}." for index in range(LAYERS)):
    norm(at + "ln1")
    linear(at + "attn_qkv", 3 * HIDDEN, HIDDEN)
    linear(at + "attn_out", HIDDEN, HIDDEN)
    norm(at + "ln2")
    linear(at + "ffn_up", FFN, HIDDEN)
    linear(at + "ffn_down", HIDDEN, FFN)
norm("v.post_ln")
linear("mm.0", 4 * HIDDEN, 4 * HIDDEN)
linear("mm.2", OUT, 4 * HIDDEN)
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
