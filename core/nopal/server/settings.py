"""How a server is set up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

BODIES_AT_ONCE = 2  # all bodies together may take this many times `max_body`


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()  # names for this server, beside the local ones
    check_host: bool = True
    allow_pull: bool = False
    think: bool | None = None  # for a request that does not say
    truncate: bool = False  # likewise
    sessions: int = 16
    queue: int = 64
    max_body: int = 32 << 20
    client_timeout: float = 60.0
    beat_seconds: float = 5.0
    log: Callable[[str], None] = lambda line: None  # it must never block
