"""The keys that converting Gemma 4 adds."""

from typing import Any

from nopal.plugin.convert import Checkpoint, Conversion, Target


def conversion(
    checkpoint: Checkpoint, names: dict[str, Target], metadata: dict[str, Any], windowed: list[bool]
) -> Conversion:
    windowed = [*windowed[:-1], False]  # transformers makes the last layer full
    kv_heads, shared = (
        checkpoint.get("num_key_value_heads", int),
        checkpoint.get("num_kv_shared_layers", int, 0),
    )
    size, full_kv_heads = _full_heads(checkpoint, windowed)
    ffn, own = checkpoint.get("intermediate_size", int), len(windowed) - shared
    wide = 2 * ffn if checkpoint.get("use_double_wide_mlp", bool, False) else ffn
    full, local = (checkpoint.for_layers(f"{kind}_attention") for kind in ("full", "sliding"))
    keys = {
        "feed_forward_length": _listed([ffn if i < own else wide for i in range(len(windowed))]),
        "attention.head_count_kv": _listed([kv_heads if w else full_kv_heads for w in windowed]),
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": shared,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.key_length_swa": checkpoint.head_size,
        "attention.value_length_swa": checkpoint.head_size,
        "rope.dimension_count": size,
        "rope.dimension_count_swa": local.rope_width,
        "embedding_length_per_layer_input": checkpoint.get("hidden_size_per_layer_input", int, 256),
    }
    if checkpoint.get("enable_moe_block", bool, False):
        keys["expert_count"] = checkpoint.get("num_experts", int)
        keys["expert_used_count"] = checkpoint.get("top_k_experts", int)
        keys["expert_feed_forward_length"] = checkpoint.get("moe_intermediate_size", int)
    if assists := checkpoint.model_type == "gemma4_assistant":
        keys["attention.shared_kv_layers"] = keys["nextn_predict_layers"] = len(windowed)
        keys["embedding_length_out"] = checkpoint.get("backbone_hidden_size", int)
    return Conversion(
        "gemma4-assistant" if assists else "gemma4",
        ignored=["masked_embedding.*"],  # an assistant's own shortlist
        names=names,
        metadata=metadata | {f"{{arch}}.{key}": value for key, value in keys.items()},
        vectors={"rope_freqs.weight": full.rope_divisors(size)},
        rope_types=["per-layer", "proportional"],
        pre_tokenizer="gemma4",
        config=checkpoint.config,
    )


def _full_heads(checkpoint: Checkpoint, windowed: list[bool]) -> tuple[int, int]:
    """The head size and the KV heads of the layers that have no window."""
    size, count = checkpoint.head_size, checkpoint.get("num_key_value_heads", int)
    if (own := checkpoint.get("per_layer_config", dict, None)) is None:
        size = checkpoint.get("global_head_dim", int, 512)
        if checkpoint.get("attention_k_eq_v", bool, False):
            count = checkpoint.get("num_global_key_value_heads", int, count)
    elif own:
        first = next(iter(own.values()))
        full = {str(index): first for index, local in enumerate(windowed) if not local}
        alike = {key.lstrip("0") or "0": value for key, value in own.items()} == full
        if not (
            alike
            and isinstance(first, dict)
            and first.keys() <= {"head_dim", "num_key_value_heads"}
        ):
            checkpoint.require("per_layer_config")
        layer = Checkpoint(checkpoint.folder, first)
        size, count = layer.get("head_dim", int, size), layer.get("num_key_value_heads", int, count)
    return size, count


def _listed(sizes: list[int]) -> int | list[int]:
    return sizes[0] if len(set(sizes)) == 1 else sizes
