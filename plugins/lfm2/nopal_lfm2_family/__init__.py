"""LFM2."""

from nopal.plugin import Architecture, hookimpl


@hookimpl
def architecture() -> Architecture:
    return Architecture("lfm2", "LFM2")
