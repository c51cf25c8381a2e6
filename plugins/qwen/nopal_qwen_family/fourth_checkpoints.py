"""Converting Hugging Face checkpoints of Qwen4. Only the language model is kept."""

from dataclasses import replace
from typing import Any

from nopal.plugin import ModelError, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, Target, layer_names
from nopal_qwen_family.checkpoints import conversion

DEFAULTS = {
    "head_dim": 256,
    "norm_topk_prob": True,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ple_conv_kernel_size": 4,
}
MIXER = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
TABLE = "model.layers.{layer}.ple.ple_embedding.ngram_embedding"
NAMES: dict[str, Target] = {
    **dict.fromkeys((TABLE, TABLE + ".shard_{shard}"), "per_layer_token_embd"),
    **{f"model.hyper_connection_mixer.{old}": f"output_hc_{new}" for old, new in MIXER.items()},
    **layer_names(
        {
            **{f"attn_hyper_connection.{old}": f"hc_attn_{new}" for old, new in MIXER.items()},
            **{f"mlp_hyper_connection.{old}": f"hc_ffn_{new}" for old, new in MIXER.items()},
            **{f"self_attn.indexer.{role}_layernorm": f"indexer.{role}_norm" for role in "qk"},
            **{f"ple.{role}_proj": f"ple_{role}" for role in ("key", "value")},
            **{f"ple.norm_{role}": f"ple_norm_{role}" for role in ("key", "query", "conv")},
            "ple.conv1d": Part("ple_conv1d", flattened=True),
        }
    ),
}
ARRAYS = {
    "*.ple_embedding.layer_multipliers": "{arch}.ple.layer_multipliers",
    "*.ple_embedding.ngram_heads_offsets": "{arch}.ple.head_offsets",
    "*.ple_embedding.ngram_heads_vocab_sizes": "{arch}.ple.head_vocab_sizes",
}


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type.removesuffix("_text") != "qwen4_exp":
        return None
    checkpoint = checkpoint.with_defaults(**DEFAULTS)
    if checkpoint.get("output_gate_type", str, "silu") != "sigmoid":
        raise ModelError(f"{checkpoint.folder}: a GGUF's output_gate_type can only be sigmoid")
    base = conversion(checkpoint, "qwen4exp")
    heads, size, tokens, block = (
        checkpoint.get(f"indexer_{key}", int)
        for key in ("n_heads", "head_dim", "budget", "compress_ratio")
    )
    period = max(checkpoint.get("full_attention_interval", int, 4), 1)
    usual = [(index + 1) % period != 0 for index in range(checkpoint.layers)]
    recurrent = base.metadata["{arch}.attention.recurrent_layers"] or usual
    keys = {
        "hyper_connection.count": checkpoint.get("hc_count", int),
        "hyper_connection.low_rank": checkpoint.get("hc_lowrank", int),
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": size,
        "attention.indexer.top_k": tokens,
        "attention.compress_ratios": [0 if recurs else block for recurs in recurrent],
        **_ngram_keys(checkpoint),
    }
    halves = [Part("indexer.q_proj", rows=slice(heads * size))]
    halves += [Part("indexer.k_proj", rows=slice(heads * size, None))]
    norms = ("*hc*_norm.weight", "*.indexer.?_norm.weight", "*.ple_norm_*")
    return replace(
        base,
        names={**base.names, **NAMES, **layer_names({"self_attn.indexer.index_qk_proj": halves})},
        metadata={**base.metadata, **{f"{{arch}}.{key}": value for key, value in keys.items()}},
        transforms={**base.transforms, **dict.fromkeys(norms, lambda weight: weight + 1)},
        arrays=ARRAYS if "ple.layers" in keys else {},
    )


def _ngram_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    if not (layers := checkpoint.get("ple_layer_ids", list, [])):
        return {}
    if len(layers) > 1 or type(layers[0]) is not int:
        checkpoint.require("ple_layer_ids")  # a file holds one table
    longest, each = (checkpoint.get(key, int) for key in ("ngram_size", "heads_per_ngram"))
    width = checkpoint.get("ple_embed_dim", int, checkpoint.get("hidden_size", int))
    ends = checkpoint.config.get("eos_token_id")
    return {
        "ple.layers": [layers[0] - 1],
        "ple.ngram_size": longest,
        "ple.heads_per_ngram": each,
        "ple.conv_kernel": checkpoint.get("ple_conv_kernel_size", int),
        "ple.eos_token_id": ends[0] if isinstance(ends, list) and ends else ends,
        "ple.image_token_id": checkpoint.get("image_token_id", int, None),
        "embedding_length_per_layer_input": width // max((longest - 1) * each, 1),
    }
