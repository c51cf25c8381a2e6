"""Reading GGUF files, which are untrusted input."""

from nopal.files.model_file import ModelFile
from nopal.files.tensor import Tensor

__all__ = ["ModelFile", "Tensor"]
