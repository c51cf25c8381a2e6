"""The Hugging Face hub and its cache, with errors that say what to do and nothing printed."""

import errno
import logging
import os
import re
import threading
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    HFCacheInfo,
    constants,
    errors,
    get_session,
    hf_hub_download,
    scan_cache_dir,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from nopal.convert.folder import Progress
from nopal.errors import ModelError
from nopal.imports import importing
from nopal.sources import cache
from nopal.sources.names import Name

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
        path = self.folder / file
        if not self.offline:
            with _quiet(), _explained(self.repo):
                there = {old.resolve() for old in _storage(self.repo).glob("blobs/*")}
                is_new = not path.exists()
                bar = _bar(f"Downloading {path.name}", progress)
                hf_hub_download(self.repo, file, revision=self.commit, tqdm_class=bar)
            if is_new and path.resolve() not in there:
                cache.note_download(self.repo, path)
        return path


def latest(name: Name) -> Snapshot:
    repo = name.repo
    with _quiet(), _explained(repo):
        with importing:
            get_session()  # the first one imports the HTTP client
        info = HfApi().model_info(repo, revision=name.revision, timeout=TIMEOUT)
    if not re.fullmatch("[0-9a-f]{40}", info.sha or ""):
        raise ModelError(f"the hub at {constants.ENDPOINT} names no commit for {repo}")
    return Snapshot(repo, str(info.sha), frozenset(file.rfilename for file in info.siblings or ()))


def cached(name: Name) -> list[Snapshot]:
    """What any program has downloaded of the repo, newest first."""
    found = []
    with suppress(OSError, ValueError, errors.CacheNotFound):
        for repo in _scan(name.repo).repos:
            for revision in repo.revisions:
                if name.revision in (None, revision.commit_hash, *revision.refs):
                    top = revision.snapshot_path
                    files = frozenset(
                        f.file_path.relative_to(top).as_posix() for f in revision.files
                    )
                    found.append(Snapshot(repo.repo_id, revision.commit_hash, files, offline=True))
        found.sort(key=lambda snapshot: -snapshot.folder.stat().st_mtime_ns)
    return found


def delete_downloads(repo: str, keep: Collection[Path]) -> int:
    """Delete the repo's files that Nopal downloaded, but for the real paths in `keep`.

    Return the bytes that they had.
    """
    receipts = cache.downloads(repo)
    if not receipts or not Path(constants.HF_HUB_CACHE).expanduser().is_dir():
        return 0
    info = _scan(repo)
    revisions = [revision for found in info.repos for revision in found.revisions]
    ours = {
        file: receipt
        for revision in revisions
        for file in revision.files
        if (receipt := cache.receipt(repo, file.file_path)) in receipts
        and file.file_path.resolve() not in keep
    }
    blobs = {file.blob_path: file.size_on_disk for file in ours}
    for file in ours:
        if file.file_path != file.blob_path:
            file.file_path.unlink()
    with _quiet():
        # The library knows which blobs other repos share. Our floor deletes only whole revisions.
        replace(info.delete_revisions(), blobs=frozenset(blobs)).execute()
    for receipt in set(ours.values()):
        receipt.unlink()
    for revision in revisions:
        if not revision.refs:
            _prune(revision.snapshot_path)
    for found in info.repos:
        if not any((found.repo_path / "snapshots").iterdir()):
            _prune(found.repo_path)
    for folder in {receipt.parent for receipt in receipts}:
        _prune(folder)
    return sum(blobs.values())


def _scan(repo: str) -> HFCacheInfo:
    info, wanted = scan_cache_dir(constants.HF_HUB_CACHE), ("model", repo.lower())
    repos = (found for found in info.repos if (found.repo_type, found.repo_id.lower()) == wanted)
    return replace(info, repos=frozenset(repos))


def _prune(top: Path) -> None:
    """Remove the folders here that hold no file."""
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()


def _storage(repo: str) -> Path:
    top = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return top / repo_folder_name(repo_id=repo, repo_type="model")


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
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repo} has no such branch, tag or commit; see {hub}/{repo}")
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
    if status == 429:
        return UnreachableError(
            f"the hub's rate limit was reached while fetching {repo} (HTTP 429). Wait a few "
            f"minutes; for a higher limit, {_LOG_IN}"
        )
    if status is not None and status >= 500:
        return UnreachableError(f"{hub} failed while serving {repo} (HTTP {status}); try later")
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
