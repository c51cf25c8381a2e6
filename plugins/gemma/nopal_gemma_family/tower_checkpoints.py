"""Converting the image towers of Gemma 3 and 4."""

import math
from typing import Any

from nopal.plugin import hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, Target, layer_names, siglip_names

MATRICES = {f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"}
MATRICES |= {f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")}
MATRICES |= {"self_attn.o_proj": "attn_out"}
LIMITS = ("input_min", "input_max", "output_min", "output_max")
FOURTH_BLOCK: dict[str, Target] = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    **{f"{name}.linear": own for name, own in MATRICES.items()},
    **{f"{n}.{limit}": f"{own}.{limit}" for n, own in MATRICES.items() for limit in LIMITS},
}


@hookimpl
def convert_tower(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type == "gemma3":
        return _third(checkpoint)
    return _fourth(checkpoint) if checkpoint.model_type == "gemma4" else None


def _third(checkpoint: Checkpoint) -> Conversion:
    checkpoint = checkpoint.with_defaults(
        layer_norm_eps=1e-6, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    checkpoint.require("hidden_act", "gelu_pytorch_tanh")
    names = siglip_names("model.vision_tower") | siglip_names("model.vision_tower.vision_model")
    names["model.multi_modal_projector.mm_input_projection_weight"] = "mm.input_projection.weight"
    names["model.multi_modal_projector.mm_soft_emb_norm"] = "mm.soft_emb_norm"
    patches = checkpoint.get("image_size", int) // max(checkpoint.get("patch_size", int), 1)
    side = patches // max(math.isqrt(abs(checkpoint.get("mm_tokens_per_image", int, 256))), 1)
    return Conversion(
        "gemma3",
        names=names,
        metadata={"clip.use_gelu": True, "clip.vision.projector.scale_factor": side},
        transforms={"mm.soft_emb_norm.weight": lambda weight: weight + 1},
        config=checkpoint.config,
    )


def _fourth(checkpoint: Checkpoint) -> Conversion:
    checkpoint.require("hidden_activation", "gelu_pytorch_tanh")
    hidden, size = checkpoint.get("hidden_size", int), checkpoint.get("patch_size", int, 16)
    settings: dict[str, Any] = {"image_mean": [0] * 3, "image_std": [1] * 3, "patch_size": size}
    settings |= {"image_size": 224, "layer_norm_eps": checkpoint.get("rms_norm_eps", float, 1e-6)}
    at = "model.vision_tower."
    names = layer_names(FOURTH_BLOCK, at + "encoder.layers", to="v.blk.{layer}")
    names |= {
        at + "patch_embedder.input_proj": Part("v.patch_embd", shape=(hidden, 3, size, size)),
        at + "patch_embedder.position_embedding_table": "v.position_embd.weight",
        at + "std_bias": "v.std_bias",
        at + "std_scale": "v.std_scale",
        "model.embed_vision.embedding_projection": "mm.input_projection",
    }
    side = checkpoint.get("pooling_kernel_size", int, 3)
    return Conversion(
        "gemma4v",
        names=names,
        metadata={"clip.use_gelu": True, "clip.vision.projector.scale_factor": side},
        # The checkpoint has the channels of each pixel together.
        transforms={
            "v.patch_embd.weight": lambda w: w.reshape(hidden, size, size, 3).transpose(0, 3, 1, 2)
        },
        config={**checkpoint.config, **settings},
    )
