"""Mistral 7B and Nemo. Their files say `llama`, and the maths is Llama's; the chat differs."""

from nopal.plugin import Architecture, ModelFile, hookimpl
from nopal_mistral.chat import chat_template
from nopal_mistral.checkpoints import convert

__all__ = ["chat_template", "convert"]


@hookimpl
def architecture() -> Architecture:
    aliases = {"mistral": "bartowski/Mistral-7B-Instruct-v0.3-GGUF:Q4_K_M"}
    summary = "Mistral 7B v0.1 to v0.3, Mistral Nemo"
    return Architecture("mistral", summary, extends="llama", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    # general.name is unreliable and Llama 2 also writes [INST], so the vocabulary decides.
    tokens = file.get("tokenizer.ggml.tokens", tuple, ())
    since_v3 = tokens[3:5] == ("[INST]", "[/INST]")
    before_v3 = tokens[260:261] + tokens[272:273] == ("▁▁▁▁", "▁the")
    return file.architecture == "llama" and (since_v3 or before_v3)
