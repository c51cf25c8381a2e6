"""Granite: Llama's layers with four scales, none of them folded into the weights."""

from nopal.plugin import Architecture, Config, Layer, ModelError, ModelFile, Rope, hookimpl
from nopal_granite_family.chat import chat_template, dialect
from nopal_granite_family.checkpoints import convert

__all__ = ["chat_template", "convert", "dialect"]


@hookimpl
def architecture() -> Architecture:
    aliases = {
        "granite3.3": "ibm-granite/granite-3.3-2b-instruct",
        "granite3.3:2b": "ibm-granite/granite-3.3-2b-instruct",
        "granite3.3:8b": "ibm-granite/granite-3.3-8b-instruct",
    }
    return Architecture("granite", "Granite 3", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "granite"


@hookimpl
def load_config(file: ModelFile) -> Config:
    if (divisor := file.get("{arch}.logit_scale", float)) <= 0:
        raise ModelError(f"logit_scale must be positive, not {divisor}")
    return Config.from_file(
        file,
        scale_embedding=file.get("{arch}.embedding_scale", float, 1.0),
        scale_scores=file.get("{arch}.attention.scale", float, None),
        scale_branches=file.get("{arch}.residual_scale", float, 1.0),
        scale_logits=1 / divisor,
    )


@hookimpl
def rope(layer: Layer) -> Rope:
    return Rope.from_file(layer.file, layer.config.head_size, "adjacent")
