"""What sentence-transformers keeps beside a model: its other modules, and its prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nopal.convert.folder import DENSE_WEIGHTS, read_json, read_modules
from nopal.convert.weights import Weight, read_weights
from nopal.errors import InputError, ModelError
from nopal.hooks.heads import FIRST_DENSE, RANK
from nopal.imports import importing
from nopal.text.vocabulary import NAMED_TOKENS

_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # GGUF's numbers
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}  # pooling_mode_X, where X is not the mode
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh"}


@dataclass(frozen=True)
class Embedder:
    """`weights` are by GGUF name. A reranker's `answers` are the ids of its yes and perhaps no."""

    metadata: Mapping[str, Any]
    length: int | None
    weights: Mapping[str, Weight] = field(default_factory=dict)
    answers: tuple[int, ...] = ()


def read_embedder(folder: Path) -> Embedder | None:
    listed = [(kind, folder / place) for kind, place in read_modules(folder)]
    modules = [module for module in listed if module[0] != "Transformer"]
    while modules and modules[-1][0] == "Normalize":
        modules.pop()
    saved = read_json(where := folder / "config_sentence_transformers.json")
    match modules:
        case []:
            return None
        case [("LogitScore", path)]:
            keys = {"{arch}.pooling_type": RANK} | _prompts(saved, where)
            return Embedder(keys, _length(folder), answers=_answers(path / "config.json"))
        case [("Pooling", path), *dense] if (
            all(kind == "Dense" for kind, _ in dense)
            and saved.get("model_type", "SentenceTransformer") == "SentenceTransformer"
        ):
            keys = _pooling(path / "config.json") | _prompts(saved, where)
            keys["embedding.dense_layers"] = len(dense)
            keys["embedding.dimensions"] = _positive(saved, "truncate_dim", where)
            weights: dict[str, Weight] = {}
            for number, (_, path) in enumerate(dense, FIRST_DENSE):
                own_keys, own_weights = _dense(path, f"dense_{number}")
                keys |= own_keys
                weights |= own_weights
            return Embedder(keys, _length(folder), weights)
    raise ModelError(
        f"{folder / 'modules.json'} lists the modules {', '.join(kind for kind, _ in listed)}; "
        "after a Transformer, only an embedder's Pooling, Dense and Normalize in that order are "
        "supported, or a reranker's LogitScore"
    )


def rerank_template(folder: Path, keys: Mapping[str, Any]) -> str:
    """The chat template, rendered as sentence-transformers does, with places for the two texts."""
    with importing:
        from nopal.text.jinja.sandbox import Template

    match read_json(folder / "sentence_bert_config.json"):
        case {"processing_kwargs": {"chat_template": dict(options)}}:
            pass
        case _:
            options = {}
    name = options.get("chat_template")
    source = keys.get(f"tokenizer.chat_template.{name}") or keys.get("tokenizer.chat_template")
    prompt = keys.get(f"embedding.prompt.{keys.get('embedding.default_prompt')}")
    messages = [{"role": "system", "content": prompt}] if prompt else []
    messages += [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    named = {k.removeprefix(NAMED_TOKENS): v for k, v in keys.items() if k.startswith(NAMED_TOKENS)}
    try:
        template = Template(source or "", f"the chat template of {folder}")
        text = template.render(**named | options | {"messages": messages})
    except InputError as error:
        raise ModelError(str(error)) from error
    if "{query}" not in text or "{document}" not in text:
        raise ModelError(f"{folder} needs a chat template that shows the roles query and document")
    return text


def _length(folder: Path) -> int | None:
    where = folder / "sentence_bert_config.json"
    settings, tokenizer = read_json(where), read_json(folder / "tokenizer_config.json")
    if settings.get("do_lower_case") and not tokenizer.get("do_lower_case"):
        raise ModelError(f"{where}: do_lower_case is not supported on a cased tokenizer")
    usual = tokenizer.get("model_max_length")
    length = _positive(settings, "max_seq_length", where)
    return length or (usual if type(usual) is int and usual > 0 else None)


def _positive(settings: Mapping[str, Any], key: str, where: Path) -> int | None:
    value = settings.get(key)
    if value is not None and (type(value) is not int or value < 1):
        raise ModelError(f"{where}: {key} should be a positive int, not {value!r:.60}")
    return value


def _prompts(saved: Mapping[str, Any], where: Path) -> dict[str, Any]:
    prompts, default = saved.get("prompts") or {}, saved.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(
        isinstance(p, str | None) for p in prompts.values()
    ):
        raise ModelError(f"{where}: prompts should map names to texts")
    if default is not None and default not in list(prompts):
        raise ModelError(f"{where}: default_prompt_name {default!r:.60} is not among its prompts")
    keys = {f"embedding.prompt.{name}": text or "" for name, text in prompts.items()}
    return {**keys, "embedding.default_prompt": default}


def _pooling(path: Path) -> dict[str, Any]:
    config = read_json(path, required=True)
    flags = [key.removeprefix("pooling_mode_") for key in config if config[key] is True]
    modes: Any = config.get("pooling_mode") or [
        _FLAGS.get(flag, flag) for flag in flags if flag not in config
    ]
    keys = {"embedding.include_prompt": False} if config.get("include_prompt") is False else {}
    match modes:
        case str(mode) | [str(mode)] if mode in _POOLING_TYPES:
            return {**keys, "{arch}.pooling_type": _POOLING_TYPES[mode]}
    raise ModelError(
        f"{path} asks for the pooling {modes!r:.80}; supported is one of "
        f"{', '.join(_POOLING_TYPES)}"
    )


def _dense(folder: Path, name: str) -> tuple[dict[str, Any], dict[str, Weight]]:
    config = read_json(where := folder / "config.json", required=True)
    function = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if function not in _ACTIVATIONS:
        raise ModelError(f"{where}: the activation {function!r:.60} is not Identity or Tanh")
    if config.get("use_residual") or any(
        config.get(f"module_{end}_name") not in (None, "sentence_embedding")
        for end in ("input", "output")
    ):
        raise ModelError(f"{where}: only a plain layer on the sentence_embedding is supported")
    if not (folder / DENSE_WEIGHTS).is_file():
        raise ModelError(f"{folder} lacks {DENSE_WEIGHTS}; sentence-transformers' save writes it")
    found = read_weights([folder / DENSE_WEIGHTS])
    if (
        found.keys() - {"linear.bias"} != {"linear.weight"}
        or len(found["linear.weight"].shape) != 2
    ):
        raise ModelError(f"{folder / DENSE_WEIGHTS} should hold linear.weight and perhaps its bias")
    for weight in found.values():
        weight.check_readable()
    rows, columns = found["linear.weight"].shape
    keys = {"feat_in": columns, "feat_out": rows, "activation": _ACTIVATIONS[function]}
    return (
        {f"{{arch}}.{name}_{key}": value for key, value in keys.items()},
        {key.replace("linear", name): weight for key, weight in found.items()},
    )


def _answers(path: Path) -> tuple[int, ...]:
    config = read_json(path, required=True)
    match config.get("true_token_id"), config.get("false_token_id"):
        case int(yes), int(no):
            return yes, no
        case int(yes), None:
            return (yes,)
    raise ModelError(f"{path} should give true_token_id and false_token_id as numbers")
