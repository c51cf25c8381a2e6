"""Converting Hugging Face checkpoints of ModernBERT. Its head for masked words is left out."""

from typing import Any

from nopal.plugin import ModelError, ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, layer_names
from nopal_bert_family.checkpoints import is_reranker

NAMES = {
    "model.embeddings.tok_embeddings": "token_embd",
    "model.embeddings.norm": "token_embd_norm",
    "model.final_norm": "output_norm",
    **layer_names(
        {
            "attn_norm": "attn_norm",
            "attn.Wqkv": "attn_qkv",
            "attn.Wo": "attn_output",
            "mlp_norm": "ffn_norm",
            "mlp.Wi": "ffn_up",
            "mlp.Wo": "ffn_down",
        }
    ),
}
RERANKER = {"head.dense": "cls", "head.norm": "cls.norm", "classifier": "cls.output"}


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "modernbert":
        return None
    checkpoint = checkpoint.with_defaults(max_position_embeddings=8192)
    checkpoint.require("classifier_pooling", "cls", "mean")
    keys: dict[str, Any] = {
        "attention.causal": False,
        "attention.layer_norm_epsilon": checkpoint.get("norm_eps", float, 1e-5),
        "attention.sliding_window": checkpoint.get("local_attention", int, 128),
        "attention.sliding_window_pattern": _period(checkpoint),
        "hidden_activation": checkpoint.get("hidden_activation", str, "gelu"),
    }
    if ranks := is_reranker(checkpoint):
        first = checkpoint.get("classifier_pooling", str, "cls") == "cls"
        keys["classifier.pooling_type"] = 2 if first else 1
        keys["classifier.activation"] = checkpoint.get("classifier_activation", str, "gelu")
    full = checkpoint.get("global_rope_theta", float, 160000.0)
    # Older configs spell "the same as the full layers" as a null.
    local = checkpoint.config.get("local_rope_theta", 10000.0) or full
    older = {"full_attention": {"rope_theta": full}, "sliding_attention": {"rope_theta": local}}
    return Conversion(
        "modern-bert",
        names=NAMES | dict(RERANKER) if ranks else NAMES,
        metadata={f"{{arch}}.{key}": value for key, value in keys.items()},
        rope_types=["per-layer"],
        ignored=[] if ranks else ["head.*", "decoder.*"],
        config={"rope_parameters": older, **checkpoint.config, "tie_word_embeddings": True},
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    return Conversion(file.architecture, names=NAMES)


def _period(checkpoint: Checkpoint) -> int:
    if not (kinds := checkpoint.get("layer_types", list, [])):
        return checkpoint.get("global_attn_every_n_layers", int, 3)
    full = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    period = full[1] if len(full) > 1 else len(kinds)
    if full != list(range(0, len(kinds), period)):
        raise ModelError(f"{checkpoint.folder}: GGUF needs full layers evenly spaced from layer 0")
    return period
