"""Converting Hugging Face checkpoints of BERT and Nomic BERT. Their training heads are left out."""

from typing import Any

from nopal.plugin import ModelError, ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, layer_names

_BERT = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_NOMIC = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
_MODULES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "emb_ln": "token_embd_norm",
    **layer_names(_BERT, "encoder.layer"),
    **layer_names(_NOMIC, "encoder.layers"),
}
_FIRST_SPELLING = {
    f"{name}.{old}": f"{target}.{new}"
    for name, target in _MODULES.items()
    for old, new in (("gamma", "weight"), ("beta", "bias"))
    if name.endswith("LayerNorm")
}
NAMES = {
    prefix + name: target
    for prefix in ("", "bert.", "nomic_bert.")
    for name, target in (_MODULES | _FIRST_SPELLING).items()
}
IGNORED = ("*pooler.*", "cls.*", "*embeddings.position_ids", "*rotary_emb.inv_freq")
RERANKER = {"bert.pooler.dense": "cls", "classifier": "cls.output"}
# Nomic's own configs spell the sizes as GPT-2's do.
NOMIC_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "max_trained_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}
NOMIC_SETTINGS = {
    "activation_function": "swiglu",
    "hidden_act": "silu",
    "causal": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def is_reranker(checkpoint: Checkpoint) -> bool:
    if not any("ForSequenceClass" in str(a) for a in checkpoint.get("architectures", list, [])):
        return False
    if (
        count := len(checkpoint.get("id2label", dict, {})) or checkpoint.get("num_labels", int, 2)
    ) > 1:
        raise ModelError(f"{checkpoint.folder} is a classifier of {count} labels; a reranker has 1")
    return True


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    keys: dict[str, Any] = {"{arch}.attention.causal": False}
    if checkpoint.model_type == "bert":
        checkpoint.require("hidden_act", "gelu")
        checkpoint.require("position_embedding_type", "absolute")
        checkpoint.require("is_decoder", False)
        checkpoint = checkpoint.with_defaults(max_position_embeddings=512)
        keys |= {"{arch}.rope.freq_base": None, "{arch}.rope.dimension_count": None}
    elif checkpoint.model_type == "nomic_bert":
        for key, value in NOMIC_SETTINGS.items():
            checkpoint.require(key, value)
        given = checkpoint.config
        renamed = {new: given[old] for old, new in NOMIC_KEYS.items() if given.get(old)}
        checkpoint = checkpoint.with_defaults(**{"rope_theta": 1000.0} | renamed)
    else:
        return None
    keys["{arch}.attention.layer_norm_epsilon"] = checkpoint.get("layer_norm_eps", float, 1e-12)
    keys["tokenizer.ggml.token_type_count"] = checkpoint.get("type_vocab_size", int, 2)
    ranks = is_reranker(checkpoint)
    return Conversion(
        checkpoint.model_type.replace("_", "-"),
        names=NAMES | RERANKER if ranks else NAMES,
        metadata=keys,
        ignored=IGNORED[1:] if ranks else IGNORED,
        config={**checkpoint.config, "tie_word_embeddings": True},  # it needs no head
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    return Conversion(file.architecture, names=NAMES, ignored=IGNORED)
