"""Position interpolation: RoPE turns half as fast, whatever the architecture."""

from collections.abc import Generator

from nopal.plugin import Rope, hookimpl


@hookimpl(wrapper=True)
def rope() -> Generator[None, Rope, Rope]:
    return (yield).slowed(2)
