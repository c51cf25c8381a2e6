"""Converting the image tower of Qwen3-VL and Qwen3.5."""

import math
from typing import Any

from nopal.plugin import hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, layer_names

AT = "model.visual."
BLOCK = {
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}
MERGER = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}


@hookimpl
def convert_tower(checkpoint: Checkpoint) -> Conversion | None:
    if not checkpoint.model_type.startswith(("qwen3_vl", "qwen3_5")):
        return None
    checkpoint.require("hidden_act", "gelu_pytorch_tanh")
    checkpoint.require("temporal_patch_size", 2)
    get = checkpoint.get
    size, layers, deep = (
        get("patch_size", int),
        get("depth", int),
        get("deepstack_visual_indexes", list, []),
    )
    frames = get("hidden_size", int), 3, 2 * size, size
    names = layer_names(BLOCK, AT + "blocks", to="v.blk.{layer}")
    names |= {
        AT + "patch_embed.proj.weight": [
            Part("v.patch_embd.weight", shape=frames, rows=slice(size)),
            Part("v.patch_embd.weight.1", shape=frames, rows=slice(size, None)),
        ],
        AT + "patch_embed.proj.bias": "v.patch_embd.bias",
        AT + "pos_embed": "v.position_embd",
        **{f"{AT}merger.{name}": own for name, own in MERGER.items()},
    }
    for number, block in enumerate(deep):
        for name in MERGER:
            own = name.removeprefix("linear_")
            names[f"{AT}deepstack_merger_list.{number}.{name}"] = f"v.deepstack.{block}.{own}"
    settings: dict[str, Any] = {
        "image_size": math.isqrt(abs(get("num_position_embeddings", int))) * size,
        "num_hidden_layers": layers,
        "num_attention_heads": get("num_heads", int),
        "layer_norm_eps": 1e-6,
    }
    checkpoint = checkpoint.with_defaults(image_mean=[0.5] * 3, image_std=[0.5] * 3)
    limits = get("size", dict, {})
    metadata = {
        "clip.use_gelu": True,
        "clip.vision.spatial_merge_size": get("spatial_merge_size", int, 2),
        "clip.vision.is_deepstack_layers": [block in deep for block in range(min(layers, 1024))],
        "clip.vision.image_min_pixels": limits.get("shortest_edge"),
        "clip.vision.image_max_pixels": limits.get("longest_edge"),
    }
    config = {**checkpoint.config, **settings}
    return Conversion("qwen3vl_merger", names=names, metadata=metadata, config=config)
