"""Converting Hugging Face checkpoints of Granite with experts or Mamba-2 layers."""

from math import inf
from typing import Any

import numpy as np

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, Target, layer_names
from nopal_granite_family.checkpoints import SCALES

ARCHITECTURES = {
    "granitemoe": "granitemoe",
    "granitemoeshared": "granitemoe",
    "granitemoehybrid": "granitehybrid",
}
DEFAULTS = {"rms_norm_eps": 1e-6, "num_local_experts": 8, "num_experts_per_tok": 2}
MAMBA = {"n_heads": 128, "n_groups": 1, "d_state": 256, "d_conv": 4, "expand": 2}


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if (architecture := ARCHITECTURES.get(checkpoint.model_type)) is None:
        return None
    checkpoint = checkpoint.with_defaults(**DEFAULTS)
    checkpoint.require("hidden_act", "silu")
    experts, size = (
        checkpoint.get("num_local_experts", int, 0),
        checkpoint.get("intermediate_size", int),
    )
    shared = checkpoint.get("shared_intermediate_size", int, 1024 * (architecture != "granitemoe"))
    names = _names(experts > 0, size, shared)
    keys: dict[str, Any] = {key: checkpoint.get(name, float, 1.0) for key, name in SCALES.items()}
    if experts:
        keys["expert_count"] = experts
        keys["expert_used_count"] = checkpoint.get("num_experts_per_tok", int)
        keys["expert_shared_feed_forward_length"] = shared or None
    else:
        keys["feed_forward_length"] = shared
    if architecture == "granitehybrid":
        keys |= _mamba_keys(checkpoint)
        heads, groups, inner = (
            keys[f"ssm.{k}"] for k in ("time_step_rank", "group_count", "inner_size")
        )
        names |= layer_names(
            {
                "mamba.A_log": Part("ssm_a", shape=(heads, 1)),
                "mamba.D": Part("ssm_d", shape=(heads, 1)),
                "mamba.norm": Part("ssm_norm", shape=(groups, inner // max(groups, 1))),
            }
        )
    return Conversion(
        architecture,
        names=names,
        metadata={f"{{arch}}.{key}": value for key, value in keys.items()},
        transforms={"*.ssm_a": lambda logarithm: -np.exp(logarithm)},
        pairing="adjacent",
        config=checkpoint.config,
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    size = file.get("{arch}.feed_forward_length", int)
    shared = file.get("{arch}.expert_shared_feed_forward_length", int, 0)
    experts = file.get("{arch}.expert_count", int, 0) > 0
    return Conversion(file.architecture, names=_names(experts, size, shared if experts else size))


def _names(experts: bool, size: int, shared: int) -> dict[str, Target]:
    """Without experts, the shared one is the file's plain FFN."""

    def halves(ending: str, rows: int) -> list[Part]:
        gate, up = slice(rows), slice(rows, None)
        return [Part(f"ffn_gate{ending}", rows=gate), Part(f"ffn_up{ending}", rows=up)]

    return layer_names(
        {
            "block_sparse_moe.router": "ffn_gate_inp",
            "block_sparse_moe.router.layer": "ffn_gate_inp",
            "block_sparse_moe.input_linear": halves("_exps", size),
            "block_sparse_moe.output_linear": "ffn_down_exps",
            "block_sparse_moe.experts.gate_up_proj": halves("_exps.weight", size),
            "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
            "shared_mlp.input_linear": halves("_shexp" * experts, shared),
            "shared_mlp.output_linear": "ffn_down" + "_shexp" * experts,
            "mamba.in_proj": "ssm_in",
            "mamba.out_proj": "ssm_out",
            "mamba.dt_bias": "ssm_dt.bias",
            "mamba.conv1d.weight": Part("ssm_conv1d.weight", flattened=True),
            "mamba.conv1d.bias": "ssm_conv1d.bias",
        }
    )


def _mamba_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    checkpoint.require("time_step_limit", [0, inf], [0, {"__float__": "Infinity"}])
    mamba = {key: checkpoint.get(f"mamba_{key}", int, usual) for key, usual in MAMBA.items()}
    kv_heads = checkpoint.get(
        "num_key_value_heads", int, checkpoint.get("num_attention_heads", int)
    )
    kinds = checkpoint.get("layer_types", list, ["mamba"] * checkpoint.layers)
    return {
        "attention.head_count_kv": [
            kv_heads * (k in ("attention", "full_attention")) for k in kinds
        ],
        "rope.scaling.finetuned": checkpoint.get("position_embedding_type", str, "") == "rope",
        "ssm.conv_kernel": mamba["d_conv"],
        "ssm.state_size": mamba["d_state"],
        "ssm.group_count": mamba["n_groups"],
        "ssm.inner_size": mamba["expand"] * checkpoint.get("hidden_size", int),
        "ssm.time_step_rank": mamba["n_heads"],
    }
