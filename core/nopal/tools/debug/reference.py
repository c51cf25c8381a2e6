"""Run a Hugging Face folder in transformers, and record what passes between its parts."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from nopal.convert.plan import EMBEDDING, OUTPUT
from nopal.errors import ModelError, NopalError
from nopal.graph.values import Floats
from nopal.hooks.scopes import Stage

_MIXERS = ("self_attn", "attn", "attention", "self_attention", "linear_attn", "conv", "mixer")


class Reference:
    """A causal language model, or an encoder, in float32. No code from the folder is run."""

    def __init__(self, folder: Path, *, encoder: bool = False) -> None:
        if not (folder / "config.json").is_file():
            raise ModelError(f"{folder} has no config.json, so it is not a Hugging Face folder")
        try:
            import torch
            import transformers
        except ImportError as error:
            raise NopalError(
                f"comparing with transformers needs Nopal's `check` extra ({error}); "
                "run `pip install torch transformers`"
            ) from error
        transformers.logging.disable_progress_bar()
        self.folder = folder
        kind = transformers.AutoModel if encoder else transformers.AutoModelForCausalLM
        with self._failures():
            self._model, loading = kind.from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="eager",
                local_files_only=True,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
        # transformers would make these up. An encoder's hidden states do not need its pooler.
        if missing := [key for key in loading["missing_keys"] if not key.startswith("pooler.")]:
            raise ModelError(f"{folder} lacks the tensor {min(missing)}")
        self._model.eval().requires_grad_(False)
        count = self._model.config.get_text_config().num_hidden_layers
        stacks = (m for m in self._model.modules() if isinstance(m, torch.nn.ModuleList))
        self.layers: Sequence[Any] = next((stack for stack in stacks if len(stack) == count), ())
        self._head = None if encoder else self._model.get_output_embeddings()
        self.vocab, self.hidden = self._model.get_input_embeddings().weight.shape

    def matrices(self, *, untie: bool) -> dict[str, Floats]:
        """Writable views of the weights. `untie` gives the head a matrix of its own."""
        table = self._model.get_input_embeddings()
        head = table if self._head is None else self._head
        if untie and head.weight is table.weight:
            head.weight = type(head.weight)(head.weight.clone(), requires_grad=False)
        names = {id(head.weight): OUTPUT, id(table.weight): EMBEDDING}
        return {
            names.get(id(weight), name): weight.squeeze(1).numpy()  # a convolution has that axis
            for name, weight in self._model.named_parameters()
            if weight.ndim > 1
        }

    def run(self, ids: Sequence[int]) -> dict[Stage, Floats]:
        """Each stage that this architecture lets us see, with a row for each token."""
        import torch

        recorder = _Recorder(len(ids))
        with ExitStack() as undo, self._failures(), torch.no_grad():
            for index, layer in enumerate(self.layers):
                recorder.watch_layer(undo, index, layer)
            if self._head is not None:
                recorder.watch(undo, self._head, None, "output_norm", None)
            if self.layers:
                recorder.watch(undo, self.layers[0], None, "embed", None)
                recorder.watch_attention(undo, sys.modules[type(self.layers[0]).__module__])
            result = self._model(torch.tensor([list(ids)]), use_cache=False)
            last = result.last_hidden_state if self._head is None else result.logits
            recorder.keep(None, "logits", last)
        return recorder.found

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers has no base class for its errors
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"transformers cannot run {self.folder}: {type(error).__name__}: {reason}"
            ) from error


class _Recorder:
    def __init__(self, tokens: int) -> None:
        self.found: dict[Stage, Floats] = {}
        self._tokens = tokens
        self._layer = 0  # the one that is running

    def keep(self, layer: int | None, name: str, tensor: Any) -> None:
        tensor = tensor[0] if isinstance(tensor, tuple) else tensor
        self.found[layer, name] = tensor.reshape(self._tokens, -1).numpy().copy()

    def watch(
        self, undo: ExitStack, module: Any, layer: int | None, before: str | None, after: str | None
    ) -> None:
        def entering(_: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            self._layer = self._layer if layer is None else layer
            if before:
                self.keep(layer, before, args[0] if args else kwargs["hidden_states"])

        def leaving(_: Any, args: Sequence[Any], result: Any) -> None:
            if after:
                self.keep(layer, after, result)

        undo.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
        undo.enter_context(module.register_forward_hook(leaving))

    def watch_layer(self, undo: ExitStack, index: int, layer: Any) -> None:
        self.watch(undo, layer, index, None, "block")
        for name, child in layer.named_children():
            if name in _MIXERS:
                # In a post-norm layer, the module may go on to add the residual and normalize.
                projection = getattr(getattr(child, "output", None), "dense", child)
                self.watch(undo, child, index, "attention_input", None)
                self.watch(undo, projection, index, None, "attention")
            elif name in ("mlp", "feed_forward"):
                self.watch(undo, child, index, "feed_forward_input", "feed_forward")

    def watch_attention(self, undo: ExitStack, source: Any) -> None:
        """Listen to two functions of a modeling file: there Q, K and V are split and normalized."""

        def heads(name: str, tensor: Any) -> None:
            if tensor.ndim == 4 and tensor.shape[2] == self._tokens:
                self.keep(self._layer, name, tensor.transpose(1, 2))

        with_rope = set()

        def rotated(args: Sequence[Any], result: Any) -> None:
            with_rope.add(self._layer)
            if isinstance(result, tuple):
                for name, before, after in zip("qk", args, result, strict=False):
                    heads(name, before)
                    heads(f"{name}_rope", after)

        def attended(args: Sequence[Any], result: Any) -> None:
            if self._layer not in with_rope:
                rotated(args[1:3], tuple(args[1:3]))
            elif (self._layer, "q") not in self.found:  # Q and K were rotated in separate calls
                heads("q_rope", args[1])
                heads("k_rope", args[2])
            heads("v", args[3])
            self.keep(self._layer, "attend", result)

        _listen(undo, source, "apply_rotary_pos_emb", rotated)
        _listen(undo, source, "eager_attention_forward", attended)


def _listen(undo: ExitStack, source: Any, name: str, listener: Callable[..., None]) -> None:
    if (function := getattr(source, name, None)) is not None:

        def overheard(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            listener(args, result)
            return result

        undo.enter_context(mock.patch.object(source, name, overheard))
