"""What can be said of a model without loading its weights."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nopal.engine import placement
from nopal.files import ModelFile
from nopal.graph import values
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network
from nopal.runtime.prompts import Prompter
from nopal.server.encoding import Json

Purpose = Literal["completion", "embedding", "rerank"]
_PROMPT = "embedding.prompt."


@dataclass(frozen=True, kw_only=True)
class Card:
    purpose: Purpose
    encoder: bool
    context: int  # as trained
    architecture: str
    size: int  # on disk
    memory: int  # for its weights, once loaded
    parameters: int
    quantization: str  # the type that holds the most bytes
    metadata: Json  # the file's single values

    @property
    def prompts(self) -> list[str]:
        """The names of an embedder's own."""
        return [key.removeprefix(_PROMPT) for key in self.metadata if key.startswith(_PROMPT)]

    @staticmethod
    def read(path: Path, options: Mapping[str, Any]) -> "Card":
        """`options` are those of `nopal.load`."""
        with ModelFile(path, options.get("overrides")) as file:
            hooks = hooks_for(file, options.get("arch"), options.get("plugins", ()))
            network, sizes = build_network(file, hooks), Counter[str]()
            for tensor in file.tensors.values():
                sizes[tensor.type.name] += tensor.nbytes
            embeds: Purpose = "rerank" if network.pooling == "rank" else "embedding"
            return Card(
                purpose=embeds if network.encoder or network.pooling else "completion",
                encoder=network.encoder,
                context=network.config.context,
                architecture=file.architecture,
                size=sum(shard.stat().st_size for shard in file.paths),
                memory=placement.wanted_bytes(placement.uses_of(values.ordered([network.logits]))),
                parameters=sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
                quantization=sizes.most_common(1)[0][0],
                metadata={key: value for key, value in file.metadata.items() if _single(value)},
            )


def thinks(path: Path, options: Mapping[str, Any]) -> bool:
    """Whether the chat template marks thoughts. This builds the tokenizer, so it is not quick."""
    with ModelFile(path, options.get("overrides")) as file:
        hooks = hooks_for(file, options.get("arch"), options.get("plugins", ()))
        config = hooks.call("load_config", file=file)
        given = options.get("chat_template")
        prompter = Prompter.of(file, hooks, config.vocab, config.context, given)
        return prompter.template.dialect.thoughts is not None


def _single(value: object) -> bool:
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int)
