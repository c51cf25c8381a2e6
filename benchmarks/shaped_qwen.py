"""Write a mixture of experts or a recurrent hybrid as Q4_K_M, with random weights, for timing.

shaped_qwen.py moe out.gguf       Qwen3-30B-A3B, cut to 12 of its 48 layers (5 GB)
shaped_qwen.py hybrid out.gguf    Qwen3.5-0.8B
shaped_qwen.py head out.gguf      The same, with its draft head
"""

import sys

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T
from shaped_model import add_vocabulary, random_rows

kind, path = sys.argv[1:]
moe, rng = {"moe": True, "hybrid": False, "head": False}[kind], np.random.default_rng(0)
arch, layers, hidden, ffn, heads, kv_heads, head, vocab = (
    ("qwen3moe", 12, 2048, 768, 32, 4, 128, 151936)
    if moe
    else ("qwen35", 24, 1024, 3584, 8, 2, 256, 248320)
)
w = gguf.GGUFWriter(path, arch)


def matrix(name: str, *shape: int, kind: T = T.Q4_K) -> None:
    rows = random_rows(rng, kind, int(np.prod(shape[:-1])), shape[-1])
    w.add_tensor(f"{name}.weight", rows.reshape(*shape[:-1], -1), raw_dtype=kind)


def floats(name: str, values: np.ndarray) -> None:
    w.add_tensor(name, values.astype(np.float32))


keys = {
    "block_count": layers + (kind == "head"),
    "context_length": 32768,
    "embedding_length": hidden,
    "feed_forward_length": ffn,
    "attention.head_count": heads,
    "attention.head_count_kv": kv_heads,
    "attention.key_length": head,
    "attention.value_length": head,
}
if moe:
    keys |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": ffn}
else:
    keys |= {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 16,
        "ssm.inner_size": 2048,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
    }
    w.add_rope_dimension_sections([11, 11, 10, 0])
if kind == "head":
    keys["nextn_predict_layers"] = 1
for key, value in keys.items():
    w.add_uint32(f"{arch}.{key}", value)
w.add_name(f"{kind} (random weights)")
w.add_layer_norm_rms_eps(1e-6)
w.add_rope_freq_base(1e6 if moe else 1e7)
add_vocabulary(w, vocab, ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"))
w.add_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")

matrix("token_embd", vocab, hidden, kind=T.Q4_K if moe else T.Q6_K)
floats("output_norm.weight", np.ones(hidden))
if moe:
    matrix("output", vocab, hidden, kind=T.Q6_K)
for i in range(keys["block_count"]):
    blk, more = f"blk.{i}.", T.Q6_K if i % 2 else T.Q4_K
    # Small norms before the mixers keep tokens distinct, so that they choose different experts.
    floats(blk + "attn_norm.weight", np.full(hidden, 0.02))
    floats(blk + ("ffn_norm.weight" if moe else "post_attention_norm.weight"), np.ones(hidden))
    if moe or i % 4 == 3 or i == layers:
        matrix(blk + "attn_q", heads * head * (1 if moe else 2), hidden)
        matrix(blk + "attn_k", kv_heads * head, hidden)
        matrix(blk + "attn_v", kv_heads * head, hidden, kind=more)
        matrix(blk + "attn_output", hidden, heads * head)
        floats(blk + "attn_q_norm.weight", np.ones(head))
        floats(blk + "attn_k_norm.weight", np.ones(head))
    else:
        matrix(blk + "attn_qkv", 3 * 2048, hidden, kind=T.Q5_K)
        matrix(blk + "attn_gate", 2048, hidden)
        matrix(blk + "ssm_beta", 16, hidden)
        matrix(blk + "ssm_alpha", 16, hidden)
        matrix(blk + "ssm_out", hidden, 2048)
        floats(blk + "ssm_conv1d.weight", rng.normal(0, 0.5, (3 * 2048, 4)))
        floats(blk + "ssm_a", -rng.uniform(0.02, 1.5, 16))
        floats(blk + "ssm_dt.bias", rng.normal(0, 0.5, 16))
        floats(blk + "ssm_norm.weight", np.ones(128))
    stack, suffix = ((128,), "_exps") if moe else ((), "")
    matrix(f"{blk}ffn_gate{suffix}", *stack, ffn, hidden)
    matrix(f"{blk}ffn_up{suffix}", *stack, ffn, hidden)
    matrix(f"{blk}ffn_down{suffix}", *stack, hidden, ffn, kind=more)
    if moe:
        floats(blk + "ffn_gate_inp.weight", rng.normal(0, 0.02, (128, hidden)))
    if i == layers:
        matrix(blk + "nextn.eh_proj", hidden, 2 * hidden)
        for name in ("enorm", "hnorm", "shared_head_norm"):
            floats(f"{blk}nextn.{name}.weight", np.ones(hidden))
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
