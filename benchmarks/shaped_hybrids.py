"""Write a model with latent attention or Mamba-2 layers as Q4_K_M, with random weights, for timing.

shaped_hybrids.py latent out.gguf    GLM-4.7-Flash, cut to 10 of its 47 layers (4 GB)
shaped_hybrids.py mamba out.gguf     Granite 4.0 H Tiny (4 GB)

A third argument gives another number of layers.
"""

import argparse
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T
from shaped_model import add_vocabulary, random_rows


class Shaped:
    def __init__(self, path: str, arch: str, hidden: int, vocab: int, keys: dict[str, Any]) -> None:
        self.writer = w = gguf.GGUFWriter(path, arch)
        self.hidden, self.rng = hidden, np.random.default_rng(0)
        adders = {int: w.add_uint32, float: w.add_float32, bool: w.add_bool, list: w.add_array}
        common = {"context_length": 131072, "embedding_length": hidden, "vocab_size": vocab}
        for key, value in (common | {"attention.layer_norm_rms_epsilon": 1e-5} | keys).items():
            adders[type(value)](f"{arch}.{key}", value)
        w.add_name(f"{arch} (random weights)")
        add_vocabulary(w, vocab)
        self.floats("output_norm.weight", np.ones(hidden))

    def matrix(self, name: str, *shape: int, kind: T = T.Q4_K) -> None:
        rows = random_rows(self.rng, kind, int(np.prod(shape[:-1])), shape[-1])
        self.writer.add_tensor(f"{name}.weight", rows.reshape(*shape[:-1], -1), raw_dtype=kind)

    def floats(self, name: str, values: np.ndarray) -> None:
        self.writer.add_tensor(name, values.astype(np.float32))

    def norms(self, blk: str) -> None:
        # Small norms before the mixers keep tokens distinct, so that they choose different experts.
        self.floats(blk + "attn_norm.weight", np.full(self.hidden, 0.02))
        self.floats(blk + "ffn_norm.weight", np.ones(self.hidden))

    def ffn(self, layer: int, suffix: str, size: int, *stack: int) -> None:
        blk, more = f"blk.{layer}.", T.Q6_K if layer % 2 else T.Q4_K
        self.matrix(f"{blk}ffn_gate{suffix}", *stack, size, self.hidden)
        self.matrix(f"{blk}ffn_up{suffix}", *stack, size, self.hidden)
        self.matrix(f"{blk}ffn_down{suffix}", *stack, self.hidden, size, kind=more)
        if stack:
            self.floats(
                blk + "ffn_gate_inp.weight", self.rng.normal(0, 0.02, (*stack, self.hidden))
            )

    def finish(self) -> None:
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


def latent(path: str, layers: int = 10) -> None:
    hidden, vocab, heads = 2048, 154880, 20
    keys = {
        "block_count": layers,
        "feed_forward_length": 10240,
        "leading_dense_block_count": 1,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 576,
        "attention.value_length": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "rope.dimension_count": 64,
        "rope.freq_base": 1e6,
        "expert_count": 64,
        "expert_used_count": 4,
        "expert_shared_count": 1,
        "expert_feed_forward_length": 1536,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.8,
    }
    s = Shaped(path, "deepseek2", hidden, vocab, keys)
    s.matrix("token_embd", vocab, hidden)
    s.matrix("output", vocab, hidden, kind=T.Q6_K)
    for i in range(layers):
        s.norms(blk := f"blk.{i}.")
        s.matrix(blk + "attn_q_a", 768, hidden)
        s.matrix(blk + "attn_q_b", heads * 256, 768)
        s.matrix(blk + "attn_kv_a_mqa", 576, hidden)
        s.matrix(blk + "attn_k_b", heads, 512, 192, kind=T.Q5_0)
        s.matrix(blk + "attn_v_b", heads, 256, 512)
        s.matrix(blk + "attn_output", hidden, heads * 256)
        s.floats(blk + "attn_q_a_norm.weight", np.ones(768))
        s.floats(blk + "attn_kv_a_norm.weight", np.full(512, 0.02))
        if i:
            s.ffn(i, "_exps", 1536, 64)
            s.ffn(i, "_shexp", 1536)
            s.floats(blk + "exp_probs_b.bias", s.rng.normal(0, 0.01, 64))
        else:
            s.ffn(i, "", 10240)
    s.finish()


def mamba(path: str, layers: int = 40) -> None:
    hidden, vocab, inner, heads, state = 1536, 100352, 3072, 48, 128
    kv_heads = [4 * (i % 10 == 5) for i in range(layers)]
    keys = {
        "block_count": layers,
        "feed_forward_length": 512,
        "attention.head_count": 12,
        "attention.head_count_kv": kv_heads,
        "attention.scale": 1 / 128,
        "rope.dimension_count": 128,
        "rope.scaling.finetuned": False,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 6.0,
        "expert_count": 64,
        "expert_used_count": 6,
        "expert_shared_feed_forward_length": 1024,
        "ssm.conv_kernel": 4,
        "ssm.state_size": state,
        "ssm.group_count": 1,
        "ssm.inner_size": inner,
        "ssm.time_step_rank": heads,
    }
    s = Shaped(path, "granitehybrid", hidden, vocab, keys)
    s.matrix("token_embd", vocab, hidden, kind=T.Q6_K)
    for i in range(layers):
        s.norms(blk := f"blk.{i}.")
        if kv_heads[i]:
            for role, rows in {"q": hidden, "k": 512, "v": 512, "output": hidden}.items():
                s.matrix(f"{blk}attn_{role}", rows, hidden)
        else:
            s.matrix(blk + "ssm_in", 2 * inner + 2 * state + heads, hidden)
            s.matrix(blk + "ssm_out", hidden, inner)
            s.floats(blk + "ssm_conv1d.weight", s.rng.normal(0, 0.5, (inner + 2 * state, 4)))
            s.floats(blk + "ssm_conv1d.bias", s.rng.normal(0, 0.001, inner + 2 * state))
            s.floats(blk + "ssm_dt.bias", s.rng.normal(0, 0.5, heads))
            s.floats(blk + "ssm_a", -s.rng.uniform(0.02, 1.5, (heads, 1)))
            s.floats(blk + "ssm_d", np.ones((heads, 1)))
            s.floats(blk + "ssm_norm.weight", np.ones((1, inner)))
        s.ffn(i, "_exps", 512, 64)
        s.ffn(i, "_shexp", 1024)
    s.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["latent", "mamba"])
    parser.add_argument("out")
    parser.add_argument("layers", type=int, nargs="?")
    args = parser.parse_args()
    {"latent": latent, "mamba": mamba}[args.kind](args.out, *filter(None, [args.layers]))
