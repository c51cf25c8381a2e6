"""gpt-oss."""

from nopal.plugin import Architecture, hookimpl


@hookimpl
def architecture() -> Architecture:
    return Architecture("gpt-oss", "gpt-oss")
