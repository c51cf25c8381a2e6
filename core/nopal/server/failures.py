"""A request's error. Each API writes it in a shape of its own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import nopal


class Failure(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @staticmethod
    def of(error: Exception) -> "Failure":
        if isinstance(error, Failure):
            return error
        if isinstance(error, nopal.ContextError):
            return Overflow(error)
        if isinstance(error, nopal.NopalError):
            return Failure(400 if isinstance(error, nopal.InputError) else 500, str(error))
        logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
        return Failure(500, "an internal error; the log has the details")


class Overflow(Failure):
    """An input that does not fit. The library's advice is for Python, so it is replaced."""

    def __init__(
        self, error: nopal.ContextError, place: str | None = None, advice: str = "shorten it"
    ) -> None:
        message = (
            f"{place or error.what} needs {error.needed} tokens of context, but the context holds "
            f"{error.context}; {advice}"
        )
        super().__init__(400, message, "context_length_exceeded", place)
        self.needed = error.needed
        self.context = error.context


def unsupported(name: str, advice: str = "") -> Failure:
    return Failure(400, f"{name} is not supported{advice}", "unsupported_parameter", name)


@contextmanager
def naming(place: str | None, if_too_long: str = "shorten it") -> Iterator[None]:
    """Say which of several inputs the library refused."""
    try:
        yield
    except nopal.ContextError as error:
        raise Overflow(error, place, if_too_long) from None
    except nopal.InputError as error:
        raise Failure(400, f"{place}: {error}" if place else str(error), param=place) from None
