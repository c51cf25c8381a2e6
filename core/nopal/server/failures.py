"""Errors in OpenAI's shape."""

import json
import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

import nopal

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Failure(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @staticmethod
    def of(error: Exception) -> "Failure":
        if isinstance(error, Failure):
            return error
        if isinstance(error, HTTPException):
            return Failure(error.status_code, error.detail)
        if isinstance(error, nopal.ContextError):
            return Failure(400, str(error), "context_length_exceeded")
        if isinstance(error, nopal.NopalError):
            return Failure(400 if isinstance(error, nopal.InputError) else 500, str(error))
        logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
        return Failure(500, "an internal error; the server's log has the details")

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # ASCII only, since a message may quote half of a surrogate pair that a client sent.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")
