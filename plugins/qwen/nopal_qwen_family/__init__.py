"""Qwen 2 to 3.5."""

from nopal.plugin import Architecture, hookimpl


@hookimpl
def architecture() -> Architecture:
    return Architecture("qwen", "Qwen 2 to 3.5")
