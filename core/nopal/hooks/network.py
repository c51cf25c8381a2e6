"""Ask the hooks for a model's whole graph."""

import warnings
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from nopal.errors import ModelError, NopalWarning
from nopal.files import ModelFile
from nopal.graph import values
from nopal.graph.config import Config
from nopal.graph.values import Value
from nopal.hooks.drafting import Drafting, build_drafting
from nopal.hooks.heads import POOLINGS, RANK, Head, Pooled, Reranker
from nopal.hooks.manager import Hooks
from nopal.hooks.scopes import Build, Scope, Stage


@dataclass(frozen=True)
class Network:
    """A graph. `stages` names the values that passed between hooks, in the order they are made.

    `used` holds the rows that the hooks asked for, of each tensor that they did not ignore.
    An encoder's `logits` are its hidden states. `pooling` is "mean", "cls" or "last" if the file
    says how a text's hidden states become one vector, or "rank" for a reranker. `head` makes that
    vector an embedding, or the `reranker`'s logit.
    """

    config: Config
    logits: Value
    stages: Mapping[Stage, Value]
    used: Mapping[str, Set[range]] = field(default_factory=dict)
    pooling: str | None = None
    head: Head | None = None
    reranker: Reranker | None = None
    draft_head: Drafting | None = None

    @property
    def graph(self) -> list[Value]:
        """Every value that the engine may be asked for."""
        head = self.draft_head
        drafting = [head.logits, head.state, *head.stores.values()] if head else []
        return values.ordered([self.logits, *self.stages.values(), *drafting])

    @property
    def encoder(self) -> bool:
        return self.config.encoder

    @property
    def hidden(self) -> Value:
        """The final hidden state: what the output head is applied to."""
        value = self.logits
        if self.encoder:
            return value
        while value.inputs and not isinstance(value, values.Linear):
            value = value.inputs[0]
        return value.inputs[0] if value.inputs else value


def build_network(file: ModelFile, hooks: Hooks, head: ModelFile | None = None) -> Network:
    """Build and check the graph, with any draft head that `head` holds. No matrix is read."""
    model = _scope(file, hooks)
    build, config = model._build, model.config
    x = model._answer("embed", model=model)
    for index in range(config.layers):
        x = model.layer(index).block(x)
    logits = model._answer("logits", x=x, model=model)
    network = _with_head(Network(config, logits, build.stages), model, hooks)
    build.apply_scales(logits)
    check_all_used(build, hooks)
    for value in values.ordered([logits]):
        if isinstance(value, values.Attend) and not (value.causal or config.encoder):
            raise ModelError("attention with causal=False needs a Config with encoder=True")
        if isinstance(value, values.After) and not config.encoder:
            raise ModelError("the op after needs a Config with encoder=True")
        if isinstance(value, values.Merge):
            raise ModelError("only an image tower may use the op merge")
        if (
            isinstance(value, values.Embed)
            and not value.inputs
            and value.weight.shape[0] < config.vocab
        ):
            raise ModelError(
                f"the tensor {value.weight.name} has {value.weight.shape[0]} rows, but the "
                f"vocabulary has {config.vocab} tokens"
            )
    used = {name: rows for name, rows in build.used.items() if name not in build.ignored}
    network = replace(network, used=used)
    if head is None or config.encoder or network.reranker:
        return network
    return replace(network, draft_head=_draft_head(network, model, hooks, head))


def _scope(file: ModelFile, hooks: Hooks) -> Scope:
    config: Config = hooks.call("load_config", file=file)
    fused = hooks.merged("fused_weights", config=config, file=file)
    return Scope(
        Build(file, config, hooks.merged("tensor_names"), fused, hooks.call, hooks.origins)
    )


def _draft_head(network: Network, model: Scope, hooks: Hooks, file: ModelFile) -> Drafting | None:
    try:
        head = _scope(file, hooks)
    except ModelError:  # the file is of another family, so it may be a model that drafts
        return None
    try:
        drafting = build_drafting(network.logits, network.hidden, model, head)
    except ModelError as error:
        if file is not model.file:
            raise ModelError(f"{file.path} is no draft head for this model: {error}") from error
        warnings.warn(f"the model's draft head is not used: {error}", NopalWarning, stacklevel=2)
        return None
    if drafting:
        head._build.apply_scales(drafting.logits, drafting.state, *drafting.stores.values())
    return drafting


def _with_head(network: Network, model: Scope, hooks: Hooks) -> Network:
    x, number = Pooled((), network.hidden.width), model.file.get("{arch}.pooling_type", int, 0)
    if reranker := hooks.call("reranker", x=x, model=model):
        return replace(network, pooling="rank", head=Head(reranker.logit), reranker=reranker)
    if number == RANK:
        raise ModelError(
            f"{model.file.path} says that it is a reranker, but has no head that its plugin knows, "
            "such as cls.output. Use the repo of its safetensors, which Nopal converts"
        )
    head = Head(hooks.call("embedding_head", x=x, model=model))
    return replace(network, pooling=dict(enumerate(POOLINGS, 1)).get(number), head=head)


def check_all_used(build: Build, hooks: Hooks) -> None:
    unused = []
    for name, tensor in build.file.tensors.items():
        reached = 0
        for rows in sorted(build.used.get(name, ()), key=lambda rows: rows.start):
            if rows.start <= reached:
                reached = max(reached, rows.stop)
        if reached < tensor.shape[0]:
            unused.append(f"{name} from row {reached}" if name in build.used else name)
    if unused:
        more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
        plugin = hooks.architecture.name if hooks.architecture else "core"
        raise ModelError(
            f"{build.file.path} has tensors that plugin {plugin!r} does not use, so its results "
            f"would be wrong: {', '.join(unused[:3])}{more}"
        )
