"""Tiny models of each family, as GGUF files and as transformers models with the same weights.

models/references.npz holds transformers' logits, for machines that have no torch. Run this file
to write it again.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nopal.testing import tiny_model

STORED = Path(__file__).parents[1] / "models" / "references.npz"
IDS = np.random.RandomState(0).randint(3, 512, 80).tolist()
LENGTHS = (32, 33, 80)  # at, just past and well past LongRoPE's switch
KEPT = slice(0, 512, 16)  # the logits that are stored
HIDDEN, HEADS, CONTEXT = 64, 4, 256
HF_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


@dataclass
class Case:
    family: str
    keys: dict = field(default_factory=dict)  # GGUF's, less the architecture
    config: dict = field(default_factory=dict)  # transformers'
    rope: dict = field(default_factory=dict)  # transformers' rope_parameters
    vectors: dict = field(default_factory=dict)
    head_size: int = 16
    tied: bool = False

    def model(self):
        """The weights, in transformers' row order. RandomState's stream never changes."""
        model = tiny_model(
            "phi3" if self.family == "phi3" else "llama",
            hidden=HIDDEN,
            heads=HEADS,
            head_size=self.head_size,
            context=CONTEXT,
            tied=self.tied,
            control_tokens=["[INST]", "[/INST]"] if self.family == "mistral" else [],
            metadata={f"{{arch}}.{key}": value for key, value in self.keys.items()},
        )
        if self.config.get("attention_bias"):
            for name in [name for name in model.tensors if model.tensors[name].ndim == 2]:
                if name.startswith("blk."):
                    model.tensors[name.replace("weight", "bias")] = model.tensors[name][:, 0]
        random = np.random.RandomState(1)
        for name, old in sorted(model.tensors.items()):
            spread = 1.5 * old.shape[-1] ** -0.5 if old.ndim == 2 else 0.2
            values = random.normal(name.endswith("norm.weight"), spread, old.shape)
            model.tensors[name] = np.float32(np.float16(values))
        if self.family == "phi3":
            layer = "blk.{layer}."
            model.fuse(f"{layer}attn_qkv.weight", *(f"{layer}attn_{p}.weight" for p in "qkv"))
            model.fuse(f"{layer}ffn_up.weight", f"{layer}ffn_gate.weight", f"{layer}ffn_up.weight")
        return model

    def write(self, path):
        model = self.model()
        for name, values in model.tensors.items():
            if ".attn_q." in name or ".attn_k." in name:  # llama's files keep each pair adjacent
                halves = values.reshape(-1, 2, self.head_size // 2, *values.shape[1:])
                model.tensors[name] = halves.swapaxes(1, 2).reshape(values.shape)
        model.tensors |= {f"{name}.weight": np.float32(v) for name, v in self.vectors.items()}
        return model.write(path)

    def transformers_logits(self):
        import torch
        import transformers

        config = transformers.AutoConfig.for_model(
            self.family,
            vocab_size=512,
            hidden_size=HIDDEN,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=HEADS,
            num_key_value_heads=2,
            head_dim=self.head_size,
            max_position_embeddings=CONTEXT,
            rms_norm_eps=1e-5,
            tie_word_embeddings=self.tied,
            pad_token_id=None,
            eos_token_id=2,
            rope_parameters={"rope_type": "default", "rope_theta": 1e4, **self.rope},
            **{"sliding_window": None, **self.config},
        )
        network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        state = {}
        for name, values in self.model().tensors.items():
            *layer, role, part = name.split(".")
            place = f"model.layers.{layer[1]}.{HF_NAMES[role]}" if layer else HF_NAMES[role]
            if self.family == "phi3":
                place = place.replace("up_proj", "gate_up_proj")
            state[f"{place}.{part}"] = torch.from_numpy(values)
        state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
        network.load_state_dict(state)
        with torch.no_grad():
            runs = [network.eval()(torch.tensor([IDS[:n]])).logits[0, :, KEPT] for n in LENGTHS]
        return torch.cat(runs).numpy()


def llama3_divisors():
    """Llama 3.1's rule, for a factor of 8 and an original context of 64."""
    turns = 64 * 1e4 ** -(np.arange(8) / 8) / (2 * math.pi)
    kept = np.clip((turns - 1) / (4 - 1), 0, 1)
    return 1 / (kept + (1 - kept) / 8)


def long_rope(pairs, **rest):
    short, long = np.linspace(1, 2.5, pairs).tolist(), np.linspace(1.1, 30, pairs).tolist()
    return Case(
        "phi3",
        keys={"rope.scaling.original_context_length": 32, "rope.dimension_count": 2 * pairs},
        config={"original_max_position_embeddings": 32},
        rope={"rope_type": "longrope", "short_factor": short, "long_factor": long}
        | {"original_max_position_embeddings": 32, "partial_rotary_factor": pairs / 8},
        vectors={"rope_factors_short": short, "rope_factors_long": long},
        **rest,
    )


def windowed(family, window):
    return Case(family, {"attention.sliding_window": window}, {"sliding_window": window or None})


YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
YARN_KEYS = {f"rope.scaling.{key}": value for key, value in YARN_KEYS.items()}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
CASES = {
    "llama-biases": Case("llama", config={"attention_bias": True, "mlp_bias": True}),
    "llama-tied-rope-freqs": Case(
        "llama",
        rope={"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        vectors={"rope_freqs": llama3_divisors()},
        tied=True,
    ),
    "llama-linear": Case("llama", {"rope.scaling.factor": 4.0}, rope=LINEAR),
    "llama-legacy-linear": Case("llama", {"rope.scale_linear": 4.0}, rope=LINEAR),
    "llama-yarn": Case("llama", YARN_KEYS, rope=YARN),
    "llama-yarn-multiplier": Case(
        "llama",
        YARN_KEYS | {"rope.scaling.yarn_log_multiplier": 0.5, "rope.scaling.yarn_beta_fast": 2.0},
        rope=YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 2.0},
    ),
    "mistral-head-size": Case(
        "mistral", {"rope.freq_base": 1e6}, rope={"rope_theta": 1e6}, head_size=24
    ),
    "mistral-window": windowed("mistral", 20),
    "phi3-window-absent": Case("phi3"),
    "phi3-window": windowed("phi3", 15),
    "phi3-window-zero": windowed("phi3", 0),
    "phi3-window-past-the-context": windowed("phi3", 262144),
    "phi3-longrope": long_rope(8),
    "phi3-partial-tied": long_rope(6, tied=True),
}


def stored_logits(name):
    """For each length, the logits of one pass over that many ids."""
    rows = np.load(STORED)[name].astype(np.float32)
    return dict(zip(LENGTHS, np.split(rows, np.cumsum(LENGTHS)[:-1]), strict=True))


def worst_error(got, want):
    return (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()


if __name__ == "__main__":
    np.savez_compressed(
        STORED, **{n: np.float16(c.transformers_logits()) for n, c in CASES.items()}
    )
