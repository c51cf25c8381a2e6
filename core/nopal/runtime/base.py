"""What a model shares with its sessions, and with the same model under other adapters."""

import os
from dataclasses import dataclass, field

from nopal.adapters import read_adapter
from nopal.checks import real
from nopal.engine import Engine
from nopal.engine.lora import Lora
from nopal.engine.price import StepCost
from nopal.errors import InputError, ModelError
from nopal.files import ModelFile
from nopal.graph import values
from nopal.hooks.manager import Hooks
from nopal.runtime.drafts import Drafter
from nopal.runtime.guessers import DraftModel, Guesser, Head
from nopal.runtime.identity import Identity
from nopal.runtime.prompts import Prompter
from nopal.runtime.vision import Sight


@dataclass(eq=False, kw_only=True)
class Foundation:
    file: ModelFile
    identity: Identity
    hooks: Hooks
    engine: Engine
    prompter: Prompter
    sight: Sight
    drafts: bool
    draft_engine: Engine | None
    draft_tokens: int | None
    guess_cost: StepCost = field(default_factory=StepCost)

    def drafter(self) -> Drafter | None:
        guesser: Guesser | None = None
        if self.draft_engine:
            guesser = DraftModel(self.draft_engine, self.prompter.vocab, self.guess_cost)
        elif self.engine.guess:
            guesser = Head(self.engine, self.engine.guess, self.prompter.vocab, self.guess_cost)
        return Drafter(guesser, self.draft_tokens) if self.drafts else None

    @property
    def engines(self) -> list[Engine]:
        tower = self.sight.loaded.engine if self.sight.loaded else None
        return [self.engine, *filter(None, [self.draft_engine, tower])]

    def close(self) -> None:
        self.engine.close()
        self.file.close()


def read_lora(
    source: object, scale: float, file: ModelFile, hooks: Hooks, engine: Engine
) -> tuple[Lora, str]:
    """An adapter for the matrices that the graph multiplies by, and where it was found."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"an adapter is given by its path or name, not {source!r}")
    scale, adapter = real("scale", scale, -1e6, 1e6), read_adapter(source, file, hooks)
    graph = values.ordered([engine.network.logits])
    pairs = {}
    for weight in (v.weight for v in graph if isinstance(v, values.Linear) and not v.chosen):
        if (pair := adapter.pairs.get(weight.name)) is not None:
            skipped = weight._offset - file.tensors[weight.name]._offset  # in a fused tensor
            first = skipped * weight.shape[0] // weight.nbytes
            pairs[weight] = pair.a, scale * pair.b[first : first + weight.shape[0]]
    if unused := adapter.pairs.keys() - {weight.name for weight in pairs}:
        raise ModelError(
            f"{adapter.path} adapts {min(unused)}, which this model never multiplies by"
        )
    return Lora(pairs, engine.weights), str(adapter.path.absolute())
