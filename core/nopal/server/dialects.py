"""Fields that the clients of other servers send, put into the words of ours.

A field is honoured, or dropped if it changes nothing. The rest are left to be refused.
"""

from collections.abc import Callable
from typing import Any

from nopal.server.encoding import Json
from nopal.server.failures import Failure, unsupported

_INERT = {
    # Labels.
    *("user", "metadata", "prompt_cache_key", "safety_identifier", "request_id"),
    *("client_metadata", "input_type"),
    # Hints about speed and placement, and requests for timings.
    *("cache_prompt", "n_cache_reuse", "id_slot", "slot_id", "keep_alive", "priority"),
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
    "verbosity": ("medium",),
    "reasoning_format": ("auto", "deepseek"),
}


def _schema(value: Any) -> Json:
    return {"type": "json_schema", "schema": value}


def _format(value: Any) -> Json:
    return {"type": "json_object"} if value == "json" else _schema(value)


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
}


def translated(fields: Json) -> Json:
    given = _present(fields)
    for name, value in _group(given, "options").items():
        _put(given, name, value, f"options.{name}")
    if "repetition_penalty" in given:  # by that name, it covers the whole prompt
        given.setdefault("repeat_last_n", -1)
    for name, (ours, convert) in _RENAMED.items():
        if (value := given.pop(name, "")) != "":
            _put(given, ours, convert(value), name)
    for name, values in _NEUTRAL.items():
        if given.pop(name, values[0]) not in values:
            raise unsupported(name, f", except as {values[0]!r}, which changes nothing")
    return {name: value for name, value in given.items() if name not in _INERT}


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _group(given: Json, name: str) -> Json:
    group = given.pop(name, {})
    if not isinstance(group, dict):
        raise Failure(400, f"{name} must be an object", param=name)
    return _present(group)


def _put(given: Json, name: str, value: Any, source: str) -> None:
    if given.setdefault(name, value) != value:
        raise Failure(400, f"{name} and {source} differ", param=name)
