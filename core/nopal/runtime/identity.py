"""Tell one model file from another, without reading it all."""

import hashlib
import json
from dataclasses import dataclass

from nopal.files import ModelFile


@dataclass(frozen=True)
class Identity:
    name: str
    digest: str

    @staticmethod
    def of(file: ModelFile) -> "Identity":
        """From each tensor's name, shape and type, and its first, middle and last 256 bytes."""
        digest = hashlib.sha256()
        for name, tensor in sorted(file.tensors.items()):
            digest.update(json.dumps([name, tensor.shape, int(tensor.type)]).encode())
            size = min(256, tensor.nbytes)
            for at in (0, (tensor.nbytes - size) // 2, tensor.nbytes - size):
                digest.update(tensor._shard.read(tensor._offset + at, size).data)
        return Identity(file.path.name, digest.hexdigest())
