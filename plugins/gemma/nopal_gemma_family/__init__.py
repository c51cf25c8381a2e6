"""Gemma 2, 3 and 4."""

from nopal.plugin import Architecture, hookimpl


@hookimpl
def architecture() -> Architecture:
    return Architecture("gemma", "Gemma 2, 3 and 4")
