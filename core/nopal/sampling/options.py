"""The options of one reply, and their checks."""

import difflib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from nopal.checks import real, whole
from nopal.errors import InputError

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 100
_LARGE = 1 << 62

Logits = NDArray[np.float32]
LogitsProcessor = Callable[[NDArray[np.int32], Logits], Logits]


class Options(TypedDict, total=False):
    """The keywords that `chat` and `generate` share. None stands for the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None
    logprobs: bool | int | None
    response_format: Mapping[str, Any] | None
    cancel: threading.Event | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options that have been checked, with the defaults filled in."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: tuple[str, ...]
    logit_bias: Mapping[int, float]
    logits_processor: tuple[LogitsProcessor, ...]
    logprobs: int | None  # how many alternatives to list
    response_format: Mapping[str, Any] | None
    cancel: threading.Event | None

    @classmethod
    def check(cls, options: Mapping[str, Any], vocab: int) -> Self:
        known = Options.__optional_keys__
        for name in options.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"there is no option {name!r}{hint}")
        get = {name: value for name, value in options.items() if value is not None}.get
        seed = whole("seed", get("seed", -1), -(1 << 63), (1 << 64) - 1)
        if not isinstance(get("cancel"), threading.Event | None):
            raise InputError(f"cancel must be a threading.Event, not {get('cancel')!r}")
        return cls(
            max_tokens=whole("max_tokens", get("max_tokens", _LARGE), 0, _LARGE),
            temperature=real("temperature", get("temperature", 0.8), 0),
            top_k=whole("top_k", get("top_k", 40), 0, _LARGE),
            top_p=real("top_p", get("top_p", 0.95), 0, 1),
            min_p=real("min_p", get("min_p", 0.05), 0, 1),
            repeat_penalty=real("repeat_penalty", get("repeat_penalty", 1), 0.01, 100),
            repeat_last_n=whole("repeat_last_n", get("repeat_last_n", 64), 0, _LARGE),
            presence_penalty=real("presence_penalty", get("presence_penalty", 0), -100, 100),
            frequency_penalty=real("frequency_penalty", get("frequency_penalty", 0), -100, 100),
            seed=None if seed == -1 else seed % (1 << 64),
            stop=_stops(get("stop", ())),
            logit_bias=_biases(get("logit_bias", {}), vocab),
            logits_processor=_processors(get("logits_processor", ())),
            logprobs=_logprobs(get("logprobs", False)),
            response_format=get("response_format"),
            cancel=get("cancel"),
        )


def _stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(s, str) and s for s in stops):
        raise InputError("stop must be a string or a list of strings, none of them empty")
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise InputError(f"stop takes up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
    return tuple(stops)


def _biases(value: Any, vocab: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError("logit_bias must be a dict of token id to number")
    biases = {}
    for key, bias in value.items():
        if isinstance(key, str) and key.isdecimal() and len(key) < 20:  # as JSON has them
            key = int(key)
        token = whole("a token id in logit_bias", key, 0, vocab - 1)
        banned = isinstance(bias, float) and bias == -np.inf
        biases[token] = bias if banned else real(f"logit_bias[{token}]", bias)
    return biases


def _processors(value: Any) -> tuple[LogitsProcessor, ...]:
    processors = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(map(callable, processors)):
        raise InputError("logits_processor must be a function of (ids, logits), or a list of them")
    return processors


def _logprobs(value: Any) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return whole("logprobs", value, 0, MAX_TOP_LOGPROBS)
