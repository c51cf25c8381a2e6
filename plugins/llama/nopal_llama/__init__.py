"""Llama 2 and 3.x, SmolLM2 and TinyLlama. The core's plain decoder has their tensors' names."""

from nopal.plugin import Architecture, Config, Layer, ModelError, ModelFile, Rope, hookimpl
from nopal_llama.chat import chat_template
from nopal_llama.checkpoints import convert

__all__ = ["chat_template", "convert"]


@hookimpl
def architecture() -> Architecture:
    aliases = {
        "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "llama3.2": "bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M",
        "llama3.2:1b": "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M",
    }
    return Architecture("llama", "Llama 2 and 3.x, SmolLM2, TinyLlama", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "llama"


@hookimpl
def load_config(file: ModelFile) -> Config:
    if experts := file.get("{arch}.expert_count", int, 0):
        raise ModelError(
            f"{file.path} is a mixture of {experts} experts (expert_count), like Mixtral; "
            "the tensors ffn_gate_inp and ffn_*_exps are not supported"
        )
    return Config.from_file(file)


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
