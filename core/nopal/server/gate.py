"""Who may ask: the checks that come before any route."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from nopal.server.failures import Failure
from nopal.server.routes import error_body
from nopal.server.settings import Settings
from nopal.server.wire import json_response

CLIENT = "nopal.client"  # in an ASGI scope: the digest of the key, or None if there are no keys

_HOST = re.compile(r"(?:\[(?P<address>[^]]*)\]|(?P<name>[^:]*?)\.?)(?::\d*)?")
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")


def refusal(scope: Scope, failure: Failure) -> Response:
    return json_response(error_body(scope["path"], failure), failure.status)


def host_name(host: str) -> str:
    """A Host header without its port. One that is malformed is left as it is."""
    found = _HOST.fullmatch(host.lower())
    return (found["address"] or found["name"] or "") if found else host.lower()


class Gate:
    """Refuses another site's Host, a web page whose origin was not allowed, and a wrong key.

    Leaving out CORS headers would not be enough: a page could still start work that it cannot read.
    A page whose own name was pointed at this machine needs no CORS, but its Host gives it away.
    """

    def __init__(self, app: ASGIApp, settings: Settings, keyless: Collection[str]) -> None:
        self._app = app
        self._settings = settings
        self._keyless = keyless
        self._digests = [*map(_digest, settings.api_keys)]
        self._hosts = {"localhost", socket.gethostname().lower(), *map(host_name, settings.hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        try:
            self._check_site(headers)
            scope[CLIENT] = None if scope["path"] in self._keyless else self._client(headers)
        except Failure as failure:
            app = refusal(scope, failure)
        await app(scope, receive, send)

    def _check_site(self, headers: Headers) -> None:
        host, origin, allowed = (
            headers.get("host", ""),
            headers.get("origin"),
            self._settings.origins,
        )
        ours = self._is_ours(host_name(host))
        if self._settings.check_host and not ours:
            raise Failure(403, f"the host {host!r:.200} is not local; see --allow-host")
        own_page = (ours or self._digests) and origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not own_page and origin not in allowed and "*" not in allowed:
            raise Failure(403, f"the origin {origin!r:.200} is not allowed; see --allow-origin")

    def _is_ours(self, name: str) -> bool:
        if not name or name in self._hosts or "*" in self._hosts or name.endswith(_LOCAL_DOMAINS):
            return True
        try:
            return not ipaddress.ip_address(name).is_global
        except ValueError:
            return False

    def _client(self, headers: Headers) -> str | None:
        if not self._digests:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = _digest(key.strip())  # which hides the length too
            if key.strip() and sum(hmac.compare_digest(digest, each) for each in self._digests):
                return digest
        raise Failure(401, "a wrong or missing API key", "invalid_api_key")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
