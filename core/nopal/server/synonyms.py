"""Fields that the clients of other servers send, put into the words of ours.

A field is honoured, or dropped if it changes nothing. The rest are left to be refused.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nopal.server.encoding import Json
from nopal.server.failures import Failure, unsupported
from nopal.server.fields import present

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_INERT = {
    # Labels.
    *("user", "metadata", "prompt_cache_key", "safety_identifier", "request_id"),
    "client_metadata",
    # Nothing is stored, and no template has a place for a hint about length.
    *("store", "verbosity"),
    # Hints about speed and placement, and requests for timings.
    *("n_cache_reuse", "id_slot", "slot_id", "keep_alive", "priority"),
    *("service_tier", "prediction", "prompt_cache_retention", "prompt_cache_options"),
    *("num_thread", "num_batch", "num_gpu", "main_gpu", "low_vram", "use_mmap", "use_mlock"),
    *("numa", "timings_per_token", "return_progress"),
    # What to keep when the context shifts, which it never does here.
    *("n_keep", "num_keep", "n_discard"),
    # The settings of samplers that _NEUTRAL holds switched off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "early_stopping"),
}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "xtc_probability"), (0,)),
    **dict.fromkeys(("dry_multiplier", "top_a", "min_tokens", "n_probs"), (0,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "background"), (False,)),
    **dict.fromkeys(("post_sampling_probs", "return_tokens", "return_token_ids"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("penalize_nl", "penalize_newline", "include_reasoning"), (True,)),
    **dict.fromkeys(("bad_words", "lora"), ([],)),
    "top_n_sigma": (-1, 0),
    "min_keep": (0, 1),
    "suffix": ("",),
    "modalities": (["text"], []),
    "reasoning_format": ("auto", "deepseek"),
}


def _schema(value: Any) -> Json:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):  # the library then refuses the string
            value = json.loads(value)
    return {"type": "json_schema", "schema": value}


def _format(value: Any) -> Json:
    return {"type": "json_object"} if value == "json" else _schema(value)


def _typed(kind: str, key: str) -> Callable[[Any], Json]:
    return lambda value: {"type": kind, key: value}


def _same(value: Any) -> Any:
    return value


_RENAMED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "max_completion_tokens": ("max_tokens", _same),
    "n_predict": ("max_tokens", _same),
    "num_predict": ("max_tokens", _same),
    "repetition_penalty": ("repeat_penalty", _same),
    "json_schema": ("response_format", _schema),
    "guided_json": ("response_format", _schema),
    "format": ("response_format", _format),
    "grammar": ("response_format", _typed("grammar", "grammar")),
    "guided_grammar": ("response_format", _typed("grammar", "grammar")),
    "guided_regex": ("response_format", _typed("regex", "regex")),
    "guided_choice": ("response_format", _typed("choice", "choices")),
    "chat_template_kwargs": ("template_options", _same),
    "enable_thinking": ("think", _same),
    "prompt_name": ("prompt", _same),
    "truncation": ("truncate", _same),
}


def translated(fields: Json) -> Json:
    given = present(fields)
    for name, value in _group(given, "options").items():
        _put(given, name, value, f"options.{name}")
    for name, value in _group(given, "structured_outputs").items():
        if name == "json_object" and value is True:
            name, value = "json", {"type": "object"}
        if f"guided_{name}" not in _RENAMED:
            raise unsupported(f"structured_outputs.{name}")
        _put(given, f"guided_{name}", value, f"structured_outputs.{name}")
    if "repetition_penalty" in given:  # by that name, it covers the whole prompt
        given.setdefault("repeat_last_n", -1)
    for name, (ours, convert) in _RENAMED.items():
        if (value := given.pop(name, "")) != "":  # which is how some clients leave one unset
            _put(given, ours, convert(value), name)
    _thinking(given)
    for name, values in _NEUTRAL.items():
        if given.pop(name, values[0]) not in values:
            raise unsupported(name, f", except as {values[0]!r}, which changes nothing")
    return {name: value for name, value in given.items() if name not in _INERT}


def _thinking(given: Json) -> None:
    """An effort turns thinking on or off, unless another field does, and goes to the template."""
    reasoning, variables = _group(given, "reasoning"), _group(given, "template_options")
    for name in reasoning.keys() - {"effort", "enabled", "summary", "generate_summary", "context"}:
        raise unsupported(f"reasoning.{name}")
    if "enabled" in reasoning:
        _put(given, "think", reasoning["enabled"], "reasoning.enabled")
    if "effort" in reasoning:
        _put(given, "reasoning_effort", reasoning["effort"], "reasoning.effort")
    if isinstance(given.get("think"), str):
        _put(given, "reasoning_effort", given.pop("think"), "think")
    if (effort := given.pop("reasoning_effort", None)) is not None:
        if effort not in _EFFORTS:
            message = f"reasoning_effort must be one of {', '.join(_EFFORTS)}"
            raise Failure(400, message, param="reasoning_effort")
        if "enable_thinking" not in variables:
            given.setdefault("think", effort != "none")
        if effort != "none":
            variables.setdefault("reasoning_effort", effort)
    if variables:
        given["template_options"] = variables


def _group(given: Json, name: str) -> Json:
    group = given.pop(name, {})
    if not isinstance(group, dict):
        raise Failure(400, f"{name} must be an object", param=name)
    return present(group)


def _put(given: Json, name: str, value: Any, source: str) -> None:
    if given.setdefault(name, value) != value:
        raise Failure(400, f"{name} and {source} differ", param=name)
