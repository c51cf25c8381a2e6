"""Errors in OpenAI's shape."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import nopal

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Failure(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.status = status
        self.code = code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @staticmethod
    def of(error: Exception) -> "Failure":
        if isinstance(error, Failure):
            return error
        if isinstance(error, nopal.ContextError):
            return Failure(400, str(error), "context_length_exceeded")
        if isinstance(error, nopal.NopalError):
            return Failure(400 if isinstance(error, nopal.InputError) else 500, str(error))
        logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
        return Failure(500, "an internal error; the log has the details")


def unsupported(name: str, advice: str = "") -> Failure:
    return Failure(400, f"{name} is not supported{advice}", "unsupported_parameter", name)


@contextmanager
def naming(place: str | None) -> Iterator[None]:
    """Say which of several inputs the library refused."""
    try:
        yield
    except nopal.InputError as error:
        if place is None:
            raise
        raise Failure(400, f"{place}: {error}", Failure.of(error).code, place) from None
