"""Ask the hooks for a model's whole graph."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from nopal.errors import ModelError
from nopal.files import ModelFile
from nopal.graph import values
from nopal.graph.config import Config
from nopal.graph.values import Value
from nopal.hooks.heads import POOLINGS, RANK, Head, Pooled, Reranker
from nopal.hooks.manager import Hooks
from nopal.hooks.scopes import Build, Layer, Scope, Stage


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


def build_network(file: ModelFile, hooks: Hooks) -> Network:
    """Build and check the graph. No weight matrix is read."""
    config: Config = hooks.call("load_config", file=file)
    names = hooks.merged("tensor_names")
    fused = hooks.merged("fused_weights", config=config, file=file)
    build = Build(file, config, names, fused, hooks.call, hooks.origins)
    model = Scope(build)
    x = model._answer("embed", model=model)
    for index in range(config.layers):
        layer = Layer(build, index)
        x = layer._answer("block", x=x, layer=layer)
    logits = model._answer("logits", x=x, model=model)
    network = _with_head(Network(config, logits, build.stages), model, hooks)
    build.apply_scales(logits)
    _check_all_used(build, hooks)
    for value in values.ordered([logits]):
        if isinstance(value, values.Attend) and not (value.causal or config.encoder):
            raise ModelError("attention with causal=False needs a Config with encoder=True")
        if isinstance(value, values.After) and not config.encoder:
            raise ModelError("the op after needs a Config with encoder=True")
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
    return replace(network, used=used)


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


def _check_all_used(build: Build, hooks: Hooks) -> None:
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
