"""From a model's path or name to a GGUF file on this machine."""

from nopal.convert.folder import Progress
from nopal.sources.companions import draft_head, mmproj
from nopal.sources.resolver import adapter_path, checkpoint_folder, pull, resolve

__all__ = [
    "Progress",
    "adapter_path",
    "checkpoint_folder",
    "draft_head",
    "mmproj",
    "pull",
    "resolve",
]
