"""EmbeddingGemma: Gemma 3's layers, looking both ways, with two dense layers after pooling."""

from collections.abc import Generator
from dataclasses import replace

from nopal.plugin import Architecture, Config, ModelError, ModelFile, Scope, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion
from nopal_gemma_family import checkpoints


@hookimpl
def architecture() -> Architecture:
    names = ("embeddinggemma", "embeddinggemma:300m")
    aliases = dict.fromkeys(names, "unsloth/embeddinggemma-300m")
    return Architecture("gemma-embedding", "EmbeddingGemma", extends="gemma", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "gemma-embedding"


@hookimpl(wrapper=True)
def load_config() -> Generator[None, Config, Config]:
    c = yield
    # The file's window reaches half its size each way.
    windows = [size and size // 2 + 1 for size in c.per_layer["window"]]
    return replace(c, encoder=True, per_layer={**c.per_layer, "window": windows})


@hookimpl
def embedding_head(model: Scope) -> None:
    """Without its dense layers a file gives vectors of the right width, and the wrong values."""
    if model.file.get("embedding.dense_layers", int, None) is None and not model.has("dense_3"):
        raise ModelError(
            f"{model.file.path} lacks EmbeddingGemma's dense layers, dense_2 and dense_3, so its "
            "vectors would not be the model's. Use the alias embeddinggemma, or a file converted "
            "with them. To take other vectors, override embedding.dense_layers with 0"
        )


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    both_ways = checkpoint.config.get("use_bidirectional_attention") is True
    if checkpoint.model_type.removesuffix("_text") != "gemma3" or not both_ways:
        return None
    causal = {**checkpoint.config, "use_bidirectional_attention": False}
    if (plain := checkpoints.convert(replace(checkpoint, config=causal))) is None:
        return None
    metadata = {**plain.metadata, "{arch}.attention.causal": False}
    return replace(plain, architecture="gemma-embedding", metadata=metadata)
