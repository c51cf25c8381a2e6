"""What a MODEL argument stands for."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from nopal.errors import InputError, ModelError, PluginError

_REPO = re.compile(
    r"(?:(?:https://)?(?:huggingface|hf)\.co/)?"
    r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})/?(?::(?P<quant>[\w./+-]{1,150}))?",
    re.ASCII,
)
_QUANT = re.compile(r"(UD-)?([IT]?Q\d\w*|B?FP?\d\d)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Name:
    """A repo on the hub, and perhaps which of its quantizations or files."""

    repo: str
    quant: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def identify(model: str | os.PathLike[str]) -> Path | Name:
    """A path that exists, or else a name. Only a string can be a name."""
    text = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"a model is a path or a name, not {model!r:.80}")
    path = Path(text if os.path.lexists(text) else os.path.expanduser(text))  # noqa: PTH111
    may_be_name = isinstance(model, str)
    try:
        path.stat()
        if may_be_name and path.is_dir() and not (path / "config.json").exists():
            return _alias(text) or path  # a stray folder must not hide the alias of its name
        return path
    except OSError as error:
        reason = error.strerror
    if may_be_name and (name := _repo(text) or _alias(text)):
        return name
    if not may_be_name or os.sep in text or text.lower().endswith(".gguf"):
        raise ModelError(f"cannot open {path}: {reason}")
    raise ModelError(
        f"{text!r} is not a file, a folder, an owner/repo on the Hugging Face hub, or an alias. "
        f"The aliases are: {', '.join(aliases()) or 'none'}"
    )


def aliases() -> dict[str, str]:
    """Every alias that stands for one thing, and that thing."""
    from nopal.hooks import registry

    found = {}
    for plugin in registry.installed():
        for alias in plugin.architecture.aliases if plugin.architecture else ():
            try:
                if target := registry.alias(alias):
                    found[alias] = target
            except PluginError:
                continue  # ambiguous: using it gives the message
    return dict(sorted(found.items()))


def _repo(text: str) -> Name | None:
    match = _REPO.fullmatch(text)
    if match is None or (match["repo"].lower().endswith(".gguf") and not match["quant"]):
        return None
    return Name(match["repo"], match["quant"])


def _alias(text: str) -> Name | None:
    """`alias`, or `alias:QUANT` for another quantization from the same repo."""
    from nopal.hooks import registry

    if target := registry.alias(text) or registry.alias(text.lower()):
        name = _repo(target)
        if name is None:
            raise PluginError(f"the alias {text!r} stands for {target!r}, which is not owner/repo")
        return name
    base, _, quant = text.rpartition(":")
    if base and _QUANT.fullmatch(quant) and (name := _alias(base)):
        return replace(name, quant=quant)
    return None
