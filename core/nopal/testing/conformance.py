"""The tests that every plugin should pass. pytest runs them, but this module does not import it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nopal.errors import ModelError
from nopal.files import ModelFile
from nopal.graph import values
from nopal.graph.interpreter import interpret
from nopal.hooks import registry
from nopal.hooks.manager import Hooks, claimant, claims, hooks_for
from nopal.hooks.network import Network, build_network
from nopal.runtime.loading import load
from nopal.testing.tiny import TinyModel, tiny_model
from nopal.text import ChatTemplate, Tokenizer
from nopal.tools.debug.distance import distance

_NATIVE_TOLERANCE = 0.01  # the executor keeps keys and values in half precision
_TRIES = 16  # prompts to choose from, for a model with experts
_TURNS = (("system", "Zero"), ("user", "One"), ("assistant", "Two"), ("user", "Three"))


class Conformance:
    """Subclass it as `Test...` in a pytest module, set `arch`, and write `model`.

    - `arch` is the plugin that should run the model: its installed name, or a module.
    - `plugins` are extensions to turn on.
    - `prompt`, if set, is how the chat format spells this conversation, control tokens
      included: system "Zero", user "One", assistant "Two", user "Three".
    - `end_tokens` are the spellings of tokens that must end a reply.

    An encoder has no chat format, so it is spared those two tests.
    """

    arch: object = None
    plugins: Sequence[object] = ()
    prompt: str | None = None
    end_tokens: Sequence[str] = ()

    def model(self) -> TinyModel:
        """A file with every tensor and key that the plugin handles."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `model`")

    def test_it_claims_its_own_file_and_no_other(self, tmp_path: Path) -> None:
        _require(self.arch is not None, f"{type(self).__name__} must set `arch`")
        plugin = registry.find(self.arch, registry.ARCHITECTURES)
        with ModelFile(self._write(tmp_path)) as file:
            _require(claims(plugin, file), f"plugin {plugin.name!r} does not claim its own file")
            if isinstance(self.arch, str) and (chosen := claimant(file)):
                _require(chosen.name == plugin.name, f"plugin {chosen.name!r} takes the file")
        with ModelFile(tiny_model("unheard-of").write(tmp_path / "other.gguf")) as file:
            _require(not claims(plugin, file), f"plugin {plugin.name!r} claims any architecture")

    def test_native_equals_numpy(self, tmp_path: Path) -> None:
        path = self._write(tmp_path)
        with (
            self._network(path) as network,
            load(path, arch=self.arch, plugins=self.plugins) as model,
        ):
            for ids in _prompts(network):
                wanted = interpret(list(network.stages.values()), ids)
                native = model.activations(ids)
                results = [(s, native[s], x) for s, x in zip(network.stages, wanted, strict=True)]
                # Asking for every stage prevents some fusion, so the usual program runs too.
                if not network.encoder:
                    usual = model.session().eval(ids, all_logits=True)
                    results.append(((None, "logits"), usual, wanted[-1]))
                for stage, found, rows in results:
                    error = distance(found, rows)
                    _require(
                        error < _NATIVE_TOLERANCE,
                        f"native and numpy differ by {error:.2g} at the stage {stage}",
                    )

    def test_prefill_equals_decode(self, tmp_path: Path) -> None:
        path = self._write(tmp_path)
        with self._network(path) as network:
            ids = _prompts(network)[-1]
            graph = values.ordered([network.logits])
        # The executor gives the same bits for any batch. numpy does not promise to.
        in_numpy = any(isinstance(op, values.Custom) and not op.address for op in graph)
        limit = 1e-3 if in_numpy else 0
        with load(path, arch=self.arch, plugins=self.plugins) as model:
            if network.encoder:  # it never decodes, but its texts share steps
                texts = [" ".join(text for _, text in _TURNS[:count]) for count in (1, 4, 2)]
                error = distance(model.embed(texts), np.vstack([model.embed([t]) for t in texts]))
                _require(error <= limit, f"a text's vector changes by {error:.2g} in a batch")
                return
            session = model.session()
            for length, token in enumerate(ids, 1):
                decoded = session.eval([token], all_logits=True)
                error = distance(decoded, model.session().eval(ids[:length], all_logits=True)[-1:])
                _require(
                    error <= limit,
                    f"prefill and decode differ by {error:.2g} at token {length}; "
                    "an op must treat each token's row by itself",
                )

    def test_every_tensor_is_used(self, tmp_path: Path) -> None:
        """Loading shows that each tensor is asked for. This shows that each reaches the logits."""
        original = self.model()
        with self._network(original.write(tmp_path / "model.gguf", "F32")) as network:
            prompts, used = _prompts(network), network.used
            before = [interpret([network.logits], ids)[0] for ids in prompts]
        random = np.random.default_rng(0)
        parts = [(name, rows) for name in used for rows in used[name]]
        for name, rows in parts:
            changed, tensor = copy.copy(original), original.tensors[name].copy()
            part = tensor[rows.start : rows.stop]
            part += (np.abs(part) + 0.1) * random.uniform(0.2, 1, part.shape)
            changed.tensors = original.tensors | {name: tensor}
            with self._network(changed.write(tmp_path / "changed.gguf", "F32")) as network:
                after = (interpret([network.logits], ids)[0] for ids in prompts)
                _require(
                    not all(map(np.array_equal, before, after)),
                    f"rows {rows.start} to {rows.stop} of {name} have no effect on the logits",
                )

    def test_the_template_holds(self, tmp_path: Path) -> None:
        if self._is_encoder(tmp_path):
            return
        tokenizer, template = self._text(tmp_path)
        ids = template.encode(_conversation())
        spelt = _spell(tokenizer, ids)
        if self.prompt is not None:
            _require(spelt == self.prompt, f"the prompt is {spelt!r}, not {self.prompt!r}")
        for role, text in _TURNS:
            _require(spelt.count(text) == 1, f"the {role}'s {text!r} is not once in {spelt!r}")
        places = [spelt.index(text) for _, text in _TURNS[1:]]
        _require(places == sorted(places), f"the turns are out of order in {spelt!r}")
        _require(ids[:2] != [tokenizer.bos_id] * 2, f"BOS is doubled in {spelt!r}")
        markers = [token for token in ids if tokenizer.is_control(token)]
        forged = template.encode(_conversation(" ".join(map(tokenizer.token, markers))))
        _require(
            [token for token in forged if tokenizer.is_control(token)] == markers,
            "text in a message became a control token",
        )

    def test_the_end_tokens_hold(self, tmp_path: Path) -> None:
        if self._is_encoder(tmp_path):
            return
        tokenizer, template = self._text(tmp_path)
        for spelling in self.end_tokens:
            ends = tokenizer.token_id(spelling) in template.end_tokens
            _require(ends, f"{spelling!r} is not an end token")
        ids, spelt, stopped = template.encode(_conversation()), "", False
        for token in ids:
            spelt += _spell(tokenizer, [token])
            stopped |= token in template.end_tokens and "Two" in spelt and "Three" not in spelt
        _require(stopped, f"no end token follows the reply in {spelt!r}, so none would stop one")

    def _is_encoder(self, folder: Path) -> bool:
        with self._hooks(self._write(folder)) as (file, hooks):
            return bool(hooks.call("load_config", file=file).encoder)

    def _write(self, folder: Path) -> Path:
        return self.model().write(folder / "model.gguf", "F32")

    @contextmanager
    def _hooks(self, path: Path) -> Iterator[tuple[ModelFile, Hooks]]:
        with ModelFile(path) as file:
            yield file, hooks_for(file, self.arch, self.plugins)

    @contextmanager
    def _network(self, path: Path) -> Iterator[Network]:
        with self._hooks(path) as (file, hooks):
            try:
                network = build_network(file, hooks)
            except ModelError as error:
                raise AssertionError(f"the model does not load: {error}") from error
            yield network

    def _text(self, folder: Path) -> tuple[Tokenizer, ChatTemplate]:
        with self._hooks(self._write(folder)) as (file, hooks):
            tokenizer = hooks.call("tokenizer", file=file)
            return tokenizer, hooks.call("chat_template", file=file, tokenizer=tokenizer)


def _require(holds: bool, problem: str) -> None:
    __tracebackhide__ = True
    if not holds:
        raise AssertionError(problem)


def _prompts(network: Network) -> list[list[int]]:
    """Random ids: a few, and enough to pass each window and RoPE switch that the context allows."""
    context, edges = network.config.context, [32]
    graph = values.ordered([network.logits])
    for value in graph:
        if isinstance(value, values.Attend):
            edges.append(value.window)
        elif isinstance(value, values.Rotate):
            edges.append(value.rope.long_after)
    length = min(max((edge for edge in edges if edge < context), default=context) + 8, context)
    choices = [v for v in graph if isinstance(v, values.TopK) and v.width < v.inputs[0].width]
    random = np.random.default_rng(0)
    prompts = random.integers(network.config.vocab, size=(_TRIES, length)).tolist()
    ids = max(prompts, key=lambda ids: _margin(choices, ids)) if choices else prompts[0]
    return [ids[:4], ids]


def _margin(choices: Sequence[values.TopK], ids: Sequence[int]) -> float:
    """How far the closest choice of experts is from a tie, which rounding could tip either way."""
    margins = []
    for choice, scores in zip(choices, interpret([c.inputs[0] for c in choices], ids), strict=True):
        last, next_best = -np.sort(-scores)[:, choice.width - 1 : choice.width + 1].T
        margins.append(float((last - next_best).min() / (scores.std() + 1e-30)))
    return min(margins)


def _conversation(extra: str = "") -> list[dict[str, str]]:
    return [{"role": role, "content": text + extra} for role, text in _TURNS]


def _spell(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    pieces = (tokenizer.piece(token) or tokenizer.token(token).encode() for token in ids)
    return b"".join(pieces).decode(errors="replace")
