"""Converting the delta layers of Qwen's hybrids."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nopal.plugin import ModelError
from nopal.plugin.convert import Checkpoint, Part, Target, layer_names


def names(
    architecture: str, hidden: int, keys: int, heads: int, key_size: int, size: int
) -> dict[str, Target]:
    """A checkpoint has the value heads of each key head together, and a GGUF has them in turns.

    Qwen3-Next's files keep the checkpoint's order.
    """
    if min(keys, heads, key_size, size) < 1 or heads % keys or heads * (key_size + size) > 1 << 20:
        raise ModelError(f"{heads} value heads of {size} cannot share {keys} keys of {key_size}")

    together = architecture == "qwen3next"

    def in_turns(each: int) -> list[int]:
        order = np.arange(heads * each).reshape(keys, -1, each).swapaxes(0, 1)
        return sorted(order.ravel().tolist()) if together else order.ravel().tolist()

    before = 2 * keys * key_size
    values, ones = in_turns(size), in_turns(1)
    qkv = [*range(before), *(before + row for row in values)]
    fused = np.arange(before + 2 * heads * size).reshape(keys, -1)  # q, k, v and z of each key head
    *parts, z = np.split(fused, np.cumsum([key_size, key_size, heads // keys * size]), axis=1)
    cuts = {"attn_qkv": np.concatenate(parts, axis=None), "attn_gate": z.ravel()}
    return layer_names(
        {
            "post_attention_layernorm": "post_attention_norm",
            "linear_attn.in_proj_qkvz": [
                Part(name, shape=(fused.size, hidden), rows=rows.tolist())
                for name, rows in cuts.items()
            ],
            "linear_attn.in_proj_ba": "ssm_ba",
            "linear_attn.in_proj_qkv": Part("attn_qkv", rows=qkv),
            "linear_attn.in_proj_z": Part("attn_gate", rows=values),
            "linear_attn.in_proj_b": Part("ssm_beta", rows=ones),
            "linear_attn.in_proj_a": Part("ssm_alpha", rows=ones),
            "linear_attn.conv1d": Part("ssm_conv1d", rows=qkv, flattened=True),
            "linear_attn.A_log": Part("ssm_a", rows=ones),
            "linear_attn.dt_bias": Part("ssm_dt.bias", rows=ones),
            "linear_attn.norm": "ssm_norm",
            "linear_attn.out_proj": Part("ssm_out", columns=values),
        }
    )


def head_names(own: Mapping[str, Target], layer: int) -> dict[str, Target]:
    """The draft head's, which is the layer after the last. `own` are the model's."""
    plain = {"input_layernorm": "attn_norm", "self_attn.o_proj": "attn_output"}
    plain |= {f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"}
    plain |= {f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")}
    outer = {"fc": "eh_proj", "norm": "shared_head_norm"}
    outer |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    return {f"mtp.{name}": f"blk.{layer}.nextn.{target}" for name, target in outer.items()} | {
        name.replace("model.", "mtp.", 1): [
            replace(part, name=part.name.replace("{layer}", str(layer))) for part in Part.listed(to)
        ]
        for name, to in {**layer_names(plain), **own}.items()
    }


def metadata(
    checkpoint: Checkpoint, keys: int, heads: int, key_size: int, size: int
) -> dict[str, Any]:
    kinds = checkpoint.get("layer_types", list, [])
    sections = [*checkpoint.get("rope.mrope_section", list, [11, 11, 10]), 0, 0, 0][:4]
    return {
        "{arch}.ssm.conv_kernel": checkpoint.get("linear_conv_kernel_dim", int, 4),
        "{arch}.ssm.state_size": key_size,
        "{arch}.ssm.group_count": keys,
        "{arch}.ssm.time_step_rank": heads,
        "{arch}.ssm.inner_size": heads * size,
        "{arch}.attention.recurrent_layers": [kind == "linear_attention" for kind in kinds],
        "{arch}.full_attention_interval": checkpoint.get("full_attention_interval", int, 4),
        "{arch}.rope.dimension_sections": None if "next" in checkpoint.model_type else sections,
    }
