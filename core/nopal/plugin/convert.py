"""The names that a plugin's `convert` hook uses."""

from nopal.hooks.conversion import Checkpoint, Conversion, Part, Target, layer_names, siglip_names

__all__ = ["Checkpoint", "Conversion", "Part", "Target", "layer_names", "siglip_names"]
