"""What a MODEL argument stands for."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import NoReturn
from urllib.parse import parse_qs, quote, unquote

from nopal.errors import InputError, ModelError, PluginError
from nopal.imports import importing

QUANT = r"(?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|MXFP\d\w*)"
_OWNER_REPO = r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
_REPO = re.compile(
    _OWNER_REPO + r"(?:@(?P<revision>[\w.%+-]{1,150}))?/?(?::(?P<quant>[^\0-\x1f:]{1,255}))?",
    re.ASCII,
)
_PAGE = re.compile(
    _OWNER_REPO + r"/(?P<view>blob|resolve|raw|tree)/"
    r"(?P<revision>(?:refs/pr/)?[\w.%+-]{1,150})(?:/(?P<file>.{0,765}))?",
    re.ASCII,
)
_HUB = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_OLLAMA = re.compile(r"(?:https?://)?(?:ollama\.com|registry\.ollama\.ai)/(?:library/)?")
_TAG_QUANT = re.compile(rf"(?P<rest>.+?)[:-](?P<quant>{QUANT})", re.IGNORECASE | re.ASCII)
_TAG_FILLER = re.compile(r":latest$|[:-](?:instruct|it|chat)$")


@dataclass(frozen=True)
class Name:
    """A repo on the hub, and perhaps which of its quantizations or files, and which revision."""

    repo: str
    quant: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return self.repo + revision + (f":{self.quant}" if self.quant else "")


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
    if may_be_name:
        if page := _OLLAMA.match(text):
            text = text[page.end() :].rstrip("/")
            return _alias(text) or _refuse_alias(text)
        if name := parse(text) or _alias(text):
            return name
        if _HUB.match(text) or "://" in text:
            raise ModelError(
                f"{text:.200} is not a model's address on the Hugging Face hub, such as "
                "https://huggingface.co/OWNER/REPO; download the file, and give its path"
            )
    if not may_be_name or re.search(r"[/\\]|^[A-Za-z]:", text) or text.lower().endswith(".gguf"):
        raise ModelError(f"cannot open {path}: {reason}")
    return _refuse_alias(text)


def parse(text: str) -> Name | None:
    """`owner/repo[@REVISION][:QUANT]`, or the address of a page or a file on the hub."""
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/") + "/"
    if mirror != "/" and text.startswith(mirror):
        return _address(text.removeprefix(mirror))
    if host := _HUB.match(text):
        return _address(text[host.end() :])
    name = _repo(text)
    is_file = name and name == Name(name.repo) and name.repo.lower().endswith(".gguf")
    return None if is_file else name


def aliases() -> dict[str, str]:
    """Every alias that stands for one thing, and that thing."""
    registry, found = _registry(), {}
    for plugin in registry.installed():
        for alias in plugin.architecture.aliases if plugin.architecture else ():
            try:
                if target := registry.alias(alias):
                    found[alias] = target
            except PluginError:
                continue  # ambiguous: using it gives the message
    return dict(sorted(found.items()))


def _registry() -> ModuleType:
    with importing:
        from nopal.hooks import registry
    return registry


def _repo(text: str) -> Name | None:
    if (match := _REPO.fullmatch(text)) is None:
        return None
    quant = None if match["quant"] == "latest" else match["quant"]
    return Name(match["repo"], quant, _revision(match["revision"]))


def _revision(text: str | None) -> str | None:
    return None if text in (None, "main") else unquote(text or "")


def _address(text: str) -> Name | None:
    path, _, query = text.partition("#")[0].partition("?")
    if path.startswith(("datasets/", "spaces/")):
        return None
    if page := _PAGE.fullmatch(path):
        file = unquote(page["file"] or "").rstrip("/")
        # Any other file at the top, such as README.md or model.safetensors, means its repo.
        picks = file.lower().endswith(".gguf") or "/" in file or page["view"] == "tree"
        name: Name | None = Name(
            page["repo"], file if file and picks else None, _revision(page["revision"])
        )
    else:
        name = _repo(path)
    if name and (shown := parse_qs(query).get("show_file_info", [""])[0]).endswith(".gguf"):
        return replace(name, quant=shown)
    return name


def _alias(text: str) -> Name | None:
    """An alias, with what Ollama's tags add to it: `:latest`, `-instruct`, a quantization."""
    if len(text) > 255:
        return None
    if name := _plain_alias(text):
        return name
    if (tag := _TAG_QUANT.fullmatch(text)) and (name := _plain_alias(tag["rest"])):
        return replace(name, quant=tag["quant"])
    return None


def _plain_alias(text: str) -> Name | None:
    for alias in (text, text.lower(), _TAG_FILLER.sub("", text.lower())):
        if target := _registry().alias(alias):
            if (name := parse(target)) is None:
                raise PluginError(
                    f"the alias {text!r} stands for {target!r}, which is not owner/repo"
                )
            return name
    return None


def _refuse_alias(text: str) -> NoReturn:
    known, base = aliases(), text.lower().partition(":")[0]
    if related := [alias for alias in known if alias.partition(":")[0] == base]:
        raise ModelError(
            f"{text!r:.200} is not an alias, but these are: {', '.join(related)}. For another "
            "size or variant, give its owner/repo on the Hugging Face hub"
        )
    short = [alias for alias in known if ":" not in alias or alias.partition(":")[0] not in known]
    raise ModelError(
        f"{text!r:.200} is not a file, a folder, an owner/repo on the Hugging Face hub, or an "
        f"alias. The aliases are: {', '.join(short) or 'none'}; `nopal list` adds their sizes"
    )
