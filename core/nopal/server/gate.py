"""Who may ask: the checks that come before any route."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from nopal.server.failures import Failure
from nopal.server.wire import refusal


class Gate:
    """Refuses a wrong key, and any web page whose origin was not allowed.

    Leaving out CORS headers would not be enough: a page could still start work that it cannot read.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        self._app = app
        self._digest = None if api_key is None else hashlib.sha256(api_key.encode()).digest()
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._check(scope) if scope["type"] == "http" else None
        await (refusal(failure) if failure else self._app)(scope, receive, send)

    def _check(self, scope: Scope) -> Failure | None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            return Failure(403, f"the origin {origin} is not allowed; see --allow-origin")
        if self._digest is None or scope["path"] == "/health":
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()  # hides the length too
        if hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer":
            return None
        return Failure(401, "a wrong or missing API key", "invalid_api_key")
