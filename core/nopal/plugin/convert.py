"""The names that a plugin's `convert` hook uses."""

from nopal.hooks.conversion import Checkpoint, Conversion

__all__ = ["Checkpoint", "Conversion"]
