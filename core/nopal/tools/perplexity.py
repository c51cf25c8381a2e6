"""How well a model predicts a text, and how far its predictions are from another model's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nopal.errors import InputError
from nopal.runtime.model import Model
from nopal.text.comparing import check_same_vocabulary

_LOGITS_AT_ONCE = 1 << 21  # bounds the memory, whatever the window and the vocabulary


@dataclass(frozen=True)
class Divergence:
    perplexity: float  # the reference's
    kl_mean: float  # KL(reference || model), in nats
    kl_99th_percentile: float
    top_token_agreement: float


@dataclass(frozen=True)
class Perplexity:
    tokens: int  # how many were predicted
    window: int
    perplexity: float
    reference: Divergence | None


def score(
    model: Model,
    text: str,
    *,
    window: int,
    limit: int | None = None,
    reference: Model | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Perplexity:
    """Perplexity the text's first `limit` tokens, in windows that share no context.

    Each window starts with BOS if the model uses one. Every token after its first is predicted.
    """
    if window < 2:
        raise InputError("the context must hold at least 2 tokens, to predict one from another")
    start = model.tokenizer.encode("", eos=False)
    ids = model.tokenizer.encode(text, bos=False)[:limit]
    if reference is not None:
        names, so = (model.path.name, reference.path.name), "their predictions cannot be compared"
        check_same_vocabulary(model.tokenizer, reference.tokenizer, names, so)
    step = window - len(start)
    windows = [start + ids[at : at + step] for at in range(0, len(ids), step)]
    total = sum(len(tokens) - 1 for tokens in windows)
    if total == 0:
        raise InputError("the text is too short: it has no token to predict")

    own, other, divergence, agreed = np.zeros((4, total))
    others = _predictions(reference, windows) if reference else None
    done = 0
    for targets, logprobs in _predictions(model, windows):
        rows, picks = slice(done, done + len(targets)), (np.arange(len(targets)), targets)
        own[rows] = logprobs[picks]
        if others is not None:
            _, expected = next(others)
            other[rows] = expected[picks]
            divergence[rows] = np.einsum("ij,ij->i", np.exp(expected), expected - logprobs)
            agreed[rows] = expected.argmax(1) == logprobs.argmax(1)
        done = rows.stop
        progress(done, total)
    if reference is None:
        return Perplexity(total, window, _perplexity(own), None)
    comparison = Divergence(
        _perplexity(other),
        float(divergence.mean()),
        float(np.percentile(divergence, 99)),
        float(agreed.mean()),
    )
    return Perplexity(total, window, _perplexity(own), comparison)


def _predictions(
    model: Model, windows: Sequence[list[int]]
) -> Iterator[tuple[list[int], NDArray[np.float64]]]:
    """A few tokens at a time, with the log-probabilities that the model gave at their places."""
    rows = max(1, _LOGITS_AT_ONCE // model.tokenizer.vocab_size)
    for tokens in windows:
        seen, targets = tokens[:-1], tokens[1:]
        with model.session() as session:
            for at in range(0, len(seen), rows):
                logits = session.eval(seen[at : at + rows], all_logits=True).astype(np.float64)
                logits -= logits.max(1, keepdims=True)
                logits -= np.log(np.exp(logits).sum(1, keepdims=True))
                yield targets[at : at + rows], logits


def _perplexity(logprobs: NDArray[np.float64]) -> float:
    return float(np.exp(min(-logprobs.mean(), 700)))  # a ruined model must still give a number
