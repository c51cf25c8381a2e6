"""Llama 2 and 3.x, SmolLM2 and TinyLlama. The core's plain decoder has their tensors' names."""

from nopal.plugin import Architecture, Layer, ModelFile, Rope, hookimpl
from nopal_llama.chat import chat_template, dialect
from nopal_llama.checkpoints import convert

__all__ = ["chat_template", "convert", "dialect"]


@hookimpl
def architecture() -> Architecture:
    aliases = {
        "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "llama3.2": "bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M",
        "llama3.2:1b": "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M",
        "llama3.1": "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M",
        "llama3": "bartowski/Meta-Llama-3-8B-Instruct-GGUF:Q4_K_M",
        "tinyllama": "TheBloke/TinyLlama-1.1B-Chat-v1.0-GGUF:Q4_K_M",
        "smollm2:360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "smollm2:1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    }
    for tagged in ("smollm2:135m", "llama3.2:3b", "llama3.1:8b", "llama3:8b", "tinyllama:1.1b"):
        aliases[tagged] = aliases[tagged.partition(":")[0]]
    return Architecture("llama", "Llama 2 and 3.x, SmolLM2, TinyLlama", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "llama"


@hookimpl
def tensor_names() -> dict[str, str]:
    return {"rope_divisors": "rope_freqs"}


@hookimpl
def rope(layer: Layer) -> Rope:
    # Conversion permutes the rows of Q and K, so that each pair is adjacent.
    rope = Rope.from_file(layer.file, layer.config.head_size, "adjacent")
    if layer.has("rope_divisors"):  # Llama 3.1's scaling, which no key announces
        return rope.slowed(layer.tensor("rope_divisors", (rope.width // 2,)).array())
    return rope
