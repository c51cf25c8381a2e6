"""The Hugging Face hub and its cache, with errors that say what to do and nothing printed."""

import errno
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from nopal.convert.folder import Progress
from nopal.errors import ModelError

TIMEOUT = 15  # seconds to wait for a repo's list of files
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class UnreachableError(ModelError):
    """The hub gave no answer about the repo, so a cached copy is as good as can be had."""


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repo. `files` are its files, or offline those that are in the cache."""

    repo: str
    commit: str
    files: frozenset[str]
    offline: bool = False

    @property
    def folder(self) -> Path:
        return _storage(self.repo) / "snapshots" / self.commit

    def fetch(self, file: str, progress: Progress | None) -> Path:
        if not self.offline:
            with _quiet(), _explained(self.repo):
                bar = _bar(f"Downloading {Path(file).name}", progress)
                hf_hub_download(self.repo, file, revision=self.commit, tqdm_class=bar)
        return self.folder / file


def latest(repo: str) -> Snapshot:
    with _quiet(), _explained(repo):
        info = HfApi().model_info(repo, timeout=TIMEOUT)
    if not re.fullmatch("[0-9a-f]{40}", info.sha or ""):
        raise ModelError(f"the hub at {constants.ENDPOINT} names no commit for {repo}")
    return Snapshot(repo, str(info.sha), frozenset(file.rfilename for file in info.siblings or ()))


def cached(repo: str) -> list[Snapshot]:
    """What any program has downloaded of the repo, newest first."""
    found = []
    with suppress(OSError):
        folders = (_storage(repo) / "snapshots").iterdir()
        for folder in sorted(folders, key=lambda folder: -folder.stat().st_mtime_ns):
            files = (str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())
            found.append(Snapshot(repo, folder.name, frozenset(files), offline=True))
    return found


def _storage(repo: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=repo, repo_type="model")


def _bar(label: str, progress: Progress | None) -> type[tqdm]:
    class Bar(tqdm):
        """Draws nothing. Bytes are counted as they arrive and as they are written; either leads."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
            self.written = self.received = options.get("initial") or 0
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            self.written += int(n or 0)
            if progress is not None and self.total:
                done = max(self.written, min(self.received, self.total - 1))
                progress(label, done, self.total)

        def update_transfer(self, n: float | None = 1) -> None:
            self.received += int(n or 0)
            self.update(0)

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

    return Bar


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the hub's warnings, without touching the settings of the program around us."""
    thread = threading.get_ident()
    handlers = list(logging.getLogger("huggingface_hub").handlers)
    ignored = ("ignore", None, Warning, re.compile("huggingface_hub"), 0)
    filters: Any = warnings.filters

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    filters.insert(0, ignored)
    for handler in handlers:
        handler.addFilter(from_elsewhere)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(from_elsewhere)
        with suppress(ValueError):
            filters.remove(ignored)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP and Xet clients have error types of their own
        raise _explain(repo, error) from error


def _explain(repo: str, error: BaseException) -> ModelError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    hub = constants.ENDPOINT
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated: accept its terms at {hub}/{repo}, then {_LOG_IN}")
    if (
        isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        or status == 404
    ):
        return ModelError(
            f"{repo} is not a path here, and the hub has no such repo. Check the spelling; if "
            f"the repo is private, {_LOG_IN}"
        )
    if status in (401, 403):
        return ModelError(
            f"the hub refused access to {repo} (HTTP {status}); with a token that may read it, "
            f"{_LOG_IN}"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UnreachableError(f"cannot fetch {repo} while HF_HUB_OFFLINE is set; unset it")
    if isinstance(error, OSError) and error.errno in _LOCAL_FAULTS:
        return ModelError(
            f"cannot store {repo} in {constants.HF_HUB_CACHE}: {error.strerror}. Make room there, "
            "or set HF_HUB_CACHE to another folder"
        )
    cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return UnreachableError(
        f"cannot reach {hub} to fetch {repo} ({cause}). Check the network and any proxy and try "
        "again, or give the path of a GGUF file"
    )
