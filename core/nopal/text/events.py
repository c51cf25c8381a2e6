"""What a reply is made of, in the order in which it is written."""

from enum import Enum, auto


class Kind(Enum):
    TEXT = auto()
    PARAGRAPH = auto()  # the text goes on after a thought or a call
    THOUGHT = auto()
    THOUGHT_CLOSED = auto()
    CALL_OPENED = auto()  # with the function's name
    ARGUMENTS = auto()  # with a part of their JSON
    CALL_CLOSED = auto()  # a call that is malformed or cut short never is


# The kind, the text, and for TEXT where in the reply it starts. Only TEXT has marks.
Event = tuple[Kind, str, int]
