"""Converting Hugging Face checkpoints of gpt-oss. Experts in MXFP4 stay so, bit for bit."""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, layer_names

# Gate and up take turns in one tensor. As floats its matrices are (inputs, outputs).
TURNS = {"ffn_gate_exps": slice(0, None, 2), "ffn_up_exps": slice(1, None, 2)}
NAMES = layer_names(
    {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": [
            Part(f"{name}.weight", rows=turn, transposed=True) for name, turn in TURNS.items()
        ],
        "mlp.experts.gate_up_proj_blocks": [
            Part(f"{name}.weight", rows=turn) for name, turn in TURNS.items()
        ],
        "mlp.experts.gate_up_proj_bias": [
            Part(f"{name}.bias", columns=turn) for name, turn in TURNS.items()
        ],
        "mlp.experts.down_proj": Part("ffn_down_exps.weight", transposed=True),
        "mlp.experts.down_proj_blocks": "ffn_down_exps.weight",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }
)
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "gpt_oss":
        return None
    checkpoint = checkpoint.with_defaults(
        head_dim=64,
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
        rope_theta=150000.0,
        rope_parameters=YARN | {"truncate": False},
    )
    checkpoint.require("swiglu_limit", 7.0)
    checkpoint.require("swiglu_alpha", 1.702)
    turns = ["sliding_attention", "full_attention"] * checkpoint.layers
    checkpoint.require("layer_types", turns[: checkpoint.layers])
    keys = {
        "attention.sliding_window": checkpoint.get("sliding_window", int, 128),
        "expert_count": checkpoint.get("num_local_experts", int),
        "expert_used_count": checkpoint.get("num_experts_per_tok", int, 4),
        "expert_feed_forward_length": checkpoint.get("intermediate_size", int),
        "rope.scaling.yarn_truncate": checkpoint.get("rope.truncate", bool, True),
    }
    metadata = {f"{{arch}}.{key}": value for key, value in keys.items()}
    return Conversion("gpt-oss", names=NAMES, metadata=metadata, config=checkpoint.config)


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    return Conversion(file.architecture, names=NAMES)
