"""Converting Hugging Face checkpoints of SmolVLM and Idefics3."""

from nopal.plugin import hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, layer_names, siglip_names

KINDS = ("idefics3", "smolvlm")
TEXT = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
}
TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "layer_norm_eps": 1e-6,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type not in KINDS:
        return None
    checkpoint = checkpoint.with_defaults(num_attention_heads=32, rms_norm_eps=1e-6)
    checkpoint.require("hidden_act", "silu", "swish")
    names = layer_names(TEXT, "model.text_model.layers")
    names |= {"model.text_model.embed_tokens": "token_embd", "model.text_model.norm": "output_norm"}
    ignored = ["model.vision_model.*", "model.connector.*"]
    return Conversion(
        "llama", names=names, ignored=ignored, pairing="adjacent", config=checkpoint.config
    )


@hookimpl
def convert_tower(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type not in KINDS:
        return None
    checkpoint.require("hidden_act", "gelu_pytorch_tanh")
    names = siglip_names("model.vision_model")
    names["model.connector.modality_projection.proj"] = "mm.model.fc"
    metadata = {
        "clip.use_gelu": True,
        "clip.vision.projector.scale_factor": checkpoint.get("scale_factor", int, 2),
        "clip.vision.preproc_image_size": checkpoint.get("size", dict, {}).get("longest_edge"),
    }
    config = checkpoint.with_defaults(**TOWER_DEFAULTS).config
    return Conversion("idefics3", names=names, metadata=metadata, config=config)
