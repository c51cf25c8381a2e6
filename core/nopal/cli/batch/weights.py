"""Tell one set of weights from another, whatever their names."""

import hashlib
import json
from pathlib import Path

from nopal.files import ModelFile

_CHUNK = 32 << 20


def fingerprint(model: Path, adapter: Path | None) -> str:
    """A hash of every tensor and of the adapter. Outputs store it, so it must never change.

    The model's metadata is left out, so that a folder which is converted again is the same model.
    """
    digest = hashlib.sha256()
    with ModelFile(model) as file:
        for name, tensor in sorted(file.tensors.items()):
            digest.update(json.dumps([name, tensor.shape]).encode())
            rows = tensor.shape[0]
            step = max(rows * _CHUNK // max(tensor.nbytes, 1), 1) if tensor.shape[1:] else rows
            for start in range(0, rows, step):
                digest.update(tensor.rows(start, min(start + step, rows)).raw().data)
    if adapter is not None:
        for path in sorted(adapter.glob("adapter_*")) if adapter.is_dir() else [adapter]:
            if path.is_file():
                with path.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:32]
