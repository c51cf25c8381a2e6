"""Every error that Nopal raises."""


class NopalError(Exception):
    """The base of every error that Nopal raises."""


class ModelError(NopalError):
    """A model cannot be found, fetched, read, converted or run."""


class PluginError(NopalError):
    """A plugin is missing, ambiguous or broken."""


class InputError(NopalError, ValueError):
    """An option, prompt, message or token id is not acceptable."""


class ContextError(InputError):
    """More tokens were asked for than the context holds."""

    def __init__(self, needed: int, context: int) -> None:
        super().__init__(needed, context)
        self.needed = needed
        self.context = context
        self.what = "the input"
        self.advice = "shorten the input or load the model with a larger context"

    def __str__(self) -> str:
        return (
            f"{self.what} needs {self.needed} tokens of context, but the context holds "
            f"{self.context}; {self.advice}"
        )


class OutOfMemoryError(NopalError, MemoryError):
    """The weights, the KV cache or a working buffer do not fit in memory."""


class CancelledError(NopalError):
    """The call was cancelled before it had a result."""


class NopalWarning(UserWarning):
    """Something works, at a cost that the caller may want to avoid."""
