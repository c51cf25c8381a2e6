"""OLMoE: experts, and a norm on all of Q and all of K."""

from collections.abc import Generator, Iterator, Sequence

from nopal.plugin import Architecture, Layer, ModelFile, Value, hookimpl, ops
from nopal.plugin.convert import Checkpoint, Conversion, layer_names
from nopal.plugin.text import ChatTemplate, Marker, Message, Tokenizer

QKV = tuple[Value, Value, Value]
END = "<|endoftext|>"
NAMES = {
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.experts.{{expert}}.{r}_proj": f"ffn_{r}_exps" for r in ("gate", "up", "down")},
}


@hookimpl
def architecture() -> Architecture:
    return Architecture("olmoe", "OLMoE")


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "olmoe"


@hookimpl(wrapper=True)
def project_qkv(layer: Layer) -> Generator[None, QKV, QKV]:
    q, k, v = yield
    return layer.norm(q, "blk.{layer}.attn_q_norm"), layer.norm(k, "blk.{layer}.attn_k_norm"), v


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value:
    shares = ops.softmax(layer.linear(x, "router"))
    chosen = ops.top_k(shares, layer.file.get("{arch}.expert_used_count", int))
    return layer.experts(x, chosen, ops.take(shares, chosen))


def turns(messages: Sequence[Message], tools: object) -> Iterator[str | Marker]:
    yield Marker(END)
    for message in messages:
        yield f"<|{message.role}|>\n{message.content}"
        yield from (Marker(END), "\n") if message.role == "assistant" else "\n"
    yield "<|assistant|>\n"


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    return ChatTemplate.from_file(file, tokenizer, stock=[ChatTemplate(tokenizer, turns)])


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "olmoe":
        return None
    checkpoint.require("hidden_act", "silu")
    checkpoint.require("clip_qkv")
    checkpoint.require("norm_topk_prob", False)
    metadata = {
        "{arch}.expert_count": checkpoint.get("num_experts", int),
        "{arch}.expert_used_count": checkpoint.get("num_experts_per_tok", int),
    }
    return Conversion("olmoe", names=layer_names(NAMES), metadata=metadata)
