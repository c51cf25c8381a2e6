"""Tiny chat models, and a way to put words in their mouths."""

import json

import nopal
from nopal.testing import tiny_model

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MISTRAL_TOKENS = (
    *("[INST]", "[/INST]", "[TOOL_CALLS]"),
    *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
            "required": ["city"],
        },
    },
}


def chatml_file(path, *, pieces=(), **sizes):
    """A llama with no tool format. `pieces` take the place of its last tokens."""
    metadata = {"tokenizer.chat_template": CHATML}
    controls = ("<|im_start|>", "<|im_end|>")
    tiny = tiny_model("llama", control_tokens=controls, metadata=metadata, **sizes)
    if pieces:
        tiny.metadata["tokenizer.ggml.tokens"][-len(pieces) :] = pieces
    return tiny.write(path)


def mistral_file(path):
    return tiny_model("llama", control_tokens=MISTRAL_TOKENS, context=2048).write(path)


def user(text):
    return [{"role": "user", "content": text}]


def spell(model, *parts):
    """Each part as the token of that spelling if there is one, or else byte by byte."""
    ids = []
    for part in parts:
        id = model.tokenizer.token_id(part) if isinstance(part, str) else None
        data = part.encode() if isinstance(part, str) else part
        ids += [model.tokenizer.token_id(f"<0x{b:02X}>") for b in data] if id is None else [id]
    return ids


def saying(model, *parts):
    """Options that make the model say the parts and then end, unless a constraint forbids it."""
    ids = iter(spell(model, *parts))

    def favour(_, logits):
        logits[next(ids, model.tokenizer.eos_id)] = 1000
        return logits

    return {"logits_processor": favour, "temperature": 0}


def endless(model):
    """A logit_bias that forbids the end tokens of `chatml_file`."""
    return {model.tokenizer.token_id(end): -1000 for end in ("</s>", "<|im_end|>")}


def chat_model(
    folder, markers, template, *, words=(), kind=4, architecture="llama", metadata=None, **load
):
    """A loaded model. The markers in `words` have the type `kind`; the rest are control."""
    keys = {"tokenizer.chat_template": template} if template else {}
    keys |= metadata or {}
    tiny = tiny_model(architecture, layers=1, control_tokens=markers, context=4096, metadata=keys)
    for word in words:
        tiny.metadata["tokenizer.ggml.token_type"][3 + markers.index(word)] = kind
    return nopal.load(tiny.write(folder / "chat.gguf"), threads=1, **load)


def said(model, *parts, messages=None, **options):
    """The reply of a model that says the parts, once checked against its pieces."""
    stream = model.chat(messages or user("Hi"), stream=True, **saying(model, *parts), **options)
    pieces = list(stream)
    assert "".join(piece.text for piece in pieces) == stream.reply.text
    assert "".join(piece.reasoning for piece in pieces) == stream.reply.reasoning
    assert [token for piece in pieces for token in piece.tokens] == stream.reply.tokens
    for call in stream.reply.tool_calls:
        deltas = [delta for piece in pieces for delta in piece.calls if delta.id == call.id]
        assert {delta.name for delta in deltas} == {call.name}
        assert json.loads("".join(delta.arguments for delta in deltas)) == call.arguments
    return stream.reply


def prompt_of(model, messages, *parts, **options):
    """What a chat leaves in the cache, with markers spelt out and no spaces."""
    session = model.session()
    session.chat(messages, **options, **(saying(model, *parts) if parts else {"max_tokens": 0}))
    find = model.tokenizer
    pieces = (find.piece(id) or find.token(id).encode() for id in session.tokens)
    return b"".join(pieces).decode(errors="replace").replace(" ", "").removeprefix("<s>")
