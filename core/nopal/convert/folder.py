"""Which files of a Hugging Face folder a conversion reads."""

import json
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from nopal.errors import InputError, ModelError
from nopal.textfile import read_text

Progress = Callable[[str, int, int], None]  # told a task's label, the bytes done, and the total

K_MIXES = ("Q6_K", "Q5_K_M", "Q4_K_M")
TYPES = ("F16", "BF16", "Q8_0", *K_MIXES, "Q4_0")
SNR_FLOOR = 20.0  # dB
INDEX = "model.safetensors.index.json"
DENSE_WEIGHTS = "model.safetensors"
TEMPLATES = "additional_chat_templates"
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.txt",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    INDEX,
)
PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")  # read only for a tower
LFS_POINTER = "version https://git-lfs"


def default_floor(type: str) -> float:
    """A K mix has chosen each tensor's type already, so only an overflow raises one."""
    return 0.0 if type in K_MIXES else SNR_FLOOR


def read_model_text(path: Path) -> str:
    try:
        text = read_text(path)
    except InputError as error:
        raise ModelError(str(error)) from error
    if text.startswith(LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    return text


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    """The JSON object in a file, which is empty if an optional file is absent."""
    if not required and not path.exists():
        return {}
    found = _parsed(path)
    if not isinstance(found, dict):
        raise ModelError(f"{path} should hold a JSON object, not {type(found).__name__}")
    return found


def read_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the sub-folder of each module of a sentence-transformers model."""
    path = folder / "modules.json"
    listed = _parsed(path) if path.exists() else []
    modules = []
    for module in listed if isinstance(listed, list) else [None]:
        match module:
            case {"type": str(kind), "path": str(place)} if _is_inside(place) and place != "..":
                modules.append((kind.rpartition(".")[2], place))
            case _:
                raise ModelError(f"{path} should list modules, each with a type and a sub-folder")
    return modules


def module_files(folder: Path) -> list[str]:
    """What the modules after the model may keep in their sub-folders."""
    places = [place for kind, place in read_modules(folder) if kind != "Transformer" and place]
    return [f"{place}/{name}" for place in places for name in ("config.json", DENSE_WEIGHTS)]


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise ModelError(f"cannot read the folder {folder}: {error.strerror}") from error


def weight_names(folder: Path, names: Collection[str]) -> list[str]:
    """The safetensors files of the model, given the names that the folder or its repo holds."""
    if "model.safetensors" in names:
        return ["model.safetensors"]
    if INDEX in names:
        homes = read_json(folder / INDEX).get("weight_map")
        if not (homes and isinstance(homes, dict) and all(map(_is_inside, homes.values()))):
            raise ModelError(f"{folder / INDEX} needs a weight_map of tensors to files beside it")
        shards = sorted(set(homes.values()))
        if missing := [shard for shard in shards if shard not in names]:
            raise ModelError(f"{folder} lacks {missing[0]}, which {INDEX} lists")
        return shards
    # Mistral's repos hold the same weights again, under other names, as consolidated.safetensors.
    found = [n for n in names if n.endswith(".safetensors") and _is_inside(n)]
    return sorted(n for n in found if not n.startswith(("consolidated", "adapter", ".")))


def source_files(folder: Path) -> list[Path]:
    """Every file that the conversion depends on. It is an error if the folder holds no model."""
    names = file_names(folder)
    for name in names:  # an optional file would otherwise be passed over in silence
        if name.lower() in SETTINGS and name.lower() not in names:
            raise ModelError(f"{folder / name} must be named {name.lower()}")
    weights = weight_names(folder, names) if "config.json" in names else []
    if not weights:
        raise ModelError(f"{folder} is a folder {lack(names)}")
    inner = [name for name in module_files(folder) if (folder / name).exists()]
    inner += sorted(f"{TEMPLATES}/{path.name}" for path in folder.glob(f"{TEMPLATES}/*.jinja"))
    return [folder / name for name in (*(n for n in SETTINGS if n in names), *inner, *weights)]


def lack(names: Collection[str]) -> str:
    """Why these files are not a checkpoint, and what to do, to follow "a folder" or "a repo"."""
    if ggufs := sorted(name for name in names if name.lower().endswith(".gguf")):
        return f"of GGUF files, not a checkpoint; name one of them, such as {ggufs[0]}"
    if "adapter_config.json" in names:
        return "with a LoRA adapter, not a whole model; name its base model, and it with --lora"
    if "config.json" not in names:
        return "with no config.json and no GGUF file, so it holds no model"
    if any(name.endswith((".bin", ".pth", ".pt")) for name in names):
        return (
            "whose weights are PyTorch pickles; load them with transformers and call "
            "save_pretrained, which writes safetensors"
        )
    return "with a config.json but no model.safetensors"


def _parsed(path: Path) -> Any:
    try:
        return json.loads(read_model_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and PurePosixPath(name).name == name
