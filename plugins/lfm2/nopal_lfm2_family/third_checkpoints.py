"""Converting Hugging Face checkpoints of LFM3. Only the language model is kept."""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, layer_names
from nopal_lfm2_family import checkpoints

NAMES = {
    **checkpoints.NAMES,
    "model.embedding_norm": "output_norm",
    **layer_names(
        {
            **{f"self_attn.{name}": "attn_gate" for name in ("gate_proj", "g_proj")},
            **{f"self_attn.{role}_norm": f"attn_{role}_norm" for role in "qk"},
            "post_operator_norm": "post_attention_norm",
            "post_ffn_norm": "post_ffw_norm",
        }
    ),
}
DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128000,
    "sliding_window": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.5,
        },
    },
}
CYCLE = ("sliding_attention", "conv", "full_attention", "conv")


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type not in ("lfm3", "lfm3_vl"):
        return None
    checkpoint = checkpoint.with_defaults(**DEFAULTS)
    usual = ["conv", *(CYCLE[index % 4] for index in range(1, checkpoint.layers))]
    kinds = checkpoint.get("layer_types", list, usual)
    heads, size = checkpoint.get("num_key_value_heads", int), checkpoint.head_size
    keys = {
        "attention.head_count_kv": [0 if kind == "conv" else heads for kind in kinds],
        "attention.layer_norm_rms_epsilon": checkpoint.get("norm_eps", float, 1e-5),
        "attention.sliding_window": checkpoint.get("sliding_window", int, 0),
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds],
        "rope.dimension_count": size,
        "shortconv.l_cache": checkpoint.get("conv_L_cache", int, 7),
    }
    return Conversion(
        "lfm3",
        names=NAMES,
        metadata={f"{{arch}}.{key}": value for key, value in keys.items()},
        vectors={"rope_freqs.weight": checkpoint.for_layers("full_attention").rope_divisors(size)},
        rope_types=["per-layer", "proportional"],
        config=checkpoint.config,
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    return Conversion(file.architecture, names=NAMES)
