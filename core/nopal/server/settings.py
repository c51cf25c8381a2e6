"""How a server is set up."""

from collections.abc import Sequence
from dataclasses import dataclass

BODIES_AT_ONCE = 8  # all bodies together may take this many times `max_body`


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    api_key: str | None = None
    origins: Sequence[str] = ()
    sessions: int = 16
    queue: int = 64
    max_body: int = 8 << 20
    client_timeout: float = 60.0
    keep_alive: float = 5.0
