"""The options of one reply, and their checks. The command line imports this, so numpy waits."""

import difflib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias, TypedDict

from nopal.checks import real, whole
from nopal.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 100
_LARGE = 1 << 62

Logits: TypeAlias = "NDArray[np.float32]"
LogitsProcessor: TypeAlias = Callable[["NDArray[np.int32]", Logits], Logits]


@dataclass(frozen=True)
class Number:
    """A numeric option. `key` names the file's own default, under `general.sampling.`."""

    kind: type[int] | type[float]
    default: float | None
    low: float
    high: float
    help: str
    key: str | None = None

    def check(self, name: str, value: Any) -> float:
        if self.kind is int:
            return whole(name, value, int(self.low), int(self.high))
        return real(name, value, self.low, self.high)


@dataclass(frozen=True, kw_only=True)
class ReplySettings:
    """Options that have been checked, with the defaults filled in.

    Checks, flags, request fields and a file's defaults all derive from the numbers here.
    """

    max_tokens: Annotated[int, Number(int, None, 0, _LARGE, "the most tokens to generate")]
    temperature: Annotated[
        float, Number(float, 0.8, 0, math.inf, "randomness; 0 takes the likeliest token", "temp")
    ]
    top_k: Annotated[
        int, Number(int, 40, 0, _LARGE, "keep this many likeliest tokens; 0 keeps all", "top_k")
    ]
    top_p: Annotated[
        float, Number(float, 0.95, 0, 1, "keep the likeliest tokens up to this total", "top_p")
    ]
    min_p: Annotated[
        float, Number(float, 0.05, 0, 1, "drop tokens below this share of the likeliest", "min_p")
    ]
    repeat_penalty: Annotated[
        float, Number(float, 1.0, 0.01, 100, "penalize recent tokens; 1 is off", "penalty_repeat")
    ]
    repeat_last_n: Annotated[
        int, Number(int, 64, 0, _LARGE, "how many tokens count as recent", "penalty_last_n")
    ]
    presence_penalty: Annotated[
        float, Number(float, 0.0, -100, 100, "penalize each token that the reply has used")
    ]
    frequency_penalty: Annotated[
        float, Number(float, 0.0, -100, 100, "penalize a token for each use in the reply")
    ]
    seed: Annotated[
        int | None, Number(int, None, -(1 << 63), (1 << 64) - 1, "make the sampling repeatable")
    ]
    stop: tuple[str, ...]
    logit_bias: Mapping[int, float]
    logits_processor: tuple[LogitsProcessor, ...]
    logprobs: int | None  # how many alternatives to list
    response_format: Mapping[str, Any] | type | None
    cancel: threading.Event | None
    cache_salt: str | None  # only calls with the same one share a cache
    cache_prompt: bool

    @classmethod
    def check(
        cls, options: Mapping[str, Any], vocab: int, defaults: Mapping[str, float] | None = None
    ) -> Self:
        """`defaults` are the model's own, which come before ours."""
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"there is no option {name!r}{hint}")
        given = {**(defaults or {}), **{k: v for k, v in options.items() if v is not None}}
        numbers: dict[str, Any] = {
            name: number.check(name, given[name]) if name in given else number.default
            for name, number in NUMBERS.items()
        }
        seed, get = numbers.pop("seed"), given.get
        if numbers["max_tokens"] is None:
            numbers["max_tokens"] = _LARGE
        if not isinstance(get("cancel"), threading.Event | None):
            raise InputError(f"cancel must be a threading.Event, not {get('cancel')!r}")
        return cls(
            **numbers,
            seed=None if seed in (None, -1) else seed % (1 << 64),
            stop=_stops(get("stop", ())),
            logit_bias=get("suppressed", {}) | _biases(get("logit_bias", {}), vocab),
            logits_processor=_processors(get("logits_processor", ())),
            logprobs=_logprobs(get("logprobs", False)),
            response_format=get("response_format"),
            cancel=get("cancel"),
            **cache_options(get("cache_salt"), get("cache_prompt")),
        )


NUMBERS: dict[str, Number] = {
    name: hint.__metadata__[0]
    for name, hint in ReplySettings.__annotations__.items()
    if hasattr(hint, "__metadata__")
}


class Options(TypedDict, total=False):
    """The keywords that `chat` and `generate` share, for type checkers. None is the default."""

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
    response_format: Mapping[str, Any] | type | None
    cancel: threading.Event | None
    cache_salt: str | None
    cache_prompt: bool | None


def cache_options(salt: Any, cached: Any) -> dict[str, Any]:
    if not isinstance(salt, str | None):
        raise InputError(f"cache_salt must be a string, not {salt!r}")
    if not isinstance(cached, bool | None):
        raise InputError(f"cache_prompt must be True or False, not {cached!r}")
    return {"cache_salt": salt, "cache_prompt": cached is not False}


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
        banned = isinstance(bias, float) and bias == -math.inf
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
