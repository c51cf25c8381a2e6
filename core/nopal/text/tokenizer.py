"""A model's tokenizer, built from its file's metadata."""

import codecs
import os
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nopal import checks
from nopal.errors import InputError, ModelError
from nopal.files import ModelFile
from nopal.files.types import CONTROL, UNKNOWN
from nopal.text.pre_tokenizers import PreTokenizer, named_by
from nopal.text.spellings import Spellings
from nopal.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from nopal.text.bpe import Encoder

MAX_PROMPT_CHARS = 4 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")
_building = threading.Lock()


def _renew_lock() -> None:
    global _building  # the thread that held it may not exist in the child
    _building = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True)
class Marker:
    """In a chat format, the one token that has this spelling. A plain string is always text."""

    spelling: str


def checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {type(text).__name__}")
    check_length(name, len(text))
    if found := _SURROGATE.search(text):
        raise InputError(
            f"{name} is not valid Unicode: it has the lone surrogate U+{ord(found[0]):04X} at "
            f"character {found.start()}; was it read in the wrong encoding?"
        )
    return text


def check_length(name: str, chars: int) -> None:
    if chars > MAX_PROMPT_CHARS:
        raise InputError(f"{name} has {chars} characters; the limit is {MAX_PROMPT_CHARS}")


class Decoder:
    """Turns ids into text one at a time, holding back the bytes of an unfinished character."""

    def __init__(self, piece: Callable[[int], bytes], strip_prefix: bool) -> None:
        self._piece = piece
        self._strip_prefix = strip_prefix
        self._pending = b""

    def push(self, id: int) -> str:
        data = self._pending + self._piece(id)
        if self._strip_prefix and data:
            data, self._strip_prefix = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """The end of the text: U+FFFD if it stopped inside a character."""
        data, self._pending = self._pending, b""
        return data.decode(errors="replace")


class Tokenizer:
    """SentencePiece or byte-level BPE, as the file says. Threads may share one.

    `pre_tokenizer` stands in for the one that `tokenizer.ggml.pre` names, and `space_prefix` for
    a missing `add_space_prefix`. The control tokens in `strip_after` swallow the whitespace that
    follows them.
    """

    def __init__(
        self,
        file: ModelFile,
        *,
        pre_tokenizer: PreTokenizer | None = None,
        space_prefix: bool = True,
        strip_after: Iterable[str] = (),
    ) -> None:
        self._vocabulary = vocabulary = Vocabulary(file)
        self._pre = None if vocabulary.sentencepiece else pre_tokenizer or named_by(file)
        self._space_prefix = vocabulary.sentencepiece and file.get(
            "tokenizer.ggml.add_space_prefix", bool, space_prefix
        )
        usual = self._pre is None or self._pre.bos
        self._add_bos = file.get("tokenizer.ggml.add_bos_token", bool, usual)
        self._strip_after = frozenset(strip_after)
        self._pieces: dict[int, bytes] = {}
        self._encoder: Encoder | None = None
        self.vocab_size = len(vocabulary.tokens)
        self.bos_id = vocabulary.bos
        self.eos_id = vocabulary.eos

    def encode(self, text: str, *, bos: bool | None = None, special: bool = False) -> list[int]:
        """The ids of the text. `bos=None` follows the file; BOS is never doubled.

        With `special`, the spelling of a control token becomes that token.
        """
        if bos not in (None, True, False):
            raise InputError(f"bos must be True, False or None, not {bos!r}")
        if special not in (True, False):
            raise InputError(f"special must be True or False, not {special!r}")
        checked_text("the text", text)
        return self._with_bos(self._ids(self._split(text) if special else [text]), bos)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, without control tokens. Invalid UTF-8 becomes U+FFFD."""
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise InputError(f"ids must be a list of token ids, not {type(ids).__name__}")
        data = b"".join(map(self.piece, ids))
        return (data.removeprefix(b" ") if self._space_prefix else data).decode(errors="replace")

    def decoder(self, *, strip_prefix: bool) -> Decoder:
        """`strip_prefix` drops the space that SentencePiece puts before the start of a text."""
        return Decoder(self.piece, strip_prefix and self._space_prefix)

    def piece(self, id: int) -> bytes:
        """The bytes that the token adds to running text. A control token adds none."""
        if type(id) is not int or id not in self._pieces:
            id = self._checked(id)
            self._pieces[id] = self._vocabulary.piece(id)
        return self._pieces[id]

    def token(self, id: int) -> str:
        """How the vocabulary spells the token."""
        return self._vocabulary.tokens[self._checked(id)]

    def token_id(self, spelling: str) -> int | None:
        return self._vocabulary.ids.get(spelling)

    def is_control(self, id: int) -> bool:
        """Whether the token stands for no text: a marker, padding or the unknown token."""
        return self._vocabulary.is_control(self._checked(id))

    # The rest is shared with the chat modules of this package.

    def _checked(self, id: Any) -> int:
        if type(id) is int and 0 <= id < self.vocab_size:
            return id
        return checks.whole("a token id", id, 0, self.vocab_size - 1)

    @cached_property
    def _controls(self) -> Spellings:
        return Spellings(s for s in self._vocabulary.of_type(CONTROL, UNKNOWN) if len(s) > 1)

    def _split(self, text: str) -> list[str | Marker]:
        parts = self._controls.split(text)
        return [Marker(part) if index % 2 else part for index, part in enumerate(parts) if part]

    def _marker_id(self, marker: Marker) -> int:
        id = self.token_id(marker.spelling)
        if id is None:
            raise ModelError(
                f"the chat format needs the token {marker.spelling!r}, which the vocabulary of "
                f"{self._vocabulary.path} lacks"
            )
        return id

    def _ids(self, parts: Iterable[str | Marker | list[int]], *, chat: bool = False) -> list[int]:
        """Encode texts, markers and ready ids. No two texts are adjacent.

        Text takes the space prefix at the start and after a marker. In a `chat`, a space that is
        already there is that prefix.
        """
        ids: list[int] = []
        prefix, strip = self._space_prefix, False
        for part in parts:
            if isinstance(part, Marker):
                ids.append(self._marker_id(part))
                prefix, strip = self._space_prefix, part.spelling in self._strip_after
            elif isinstance(part, list):
                ids += part
                prefix = strip = False
            elif text := part.lstrip() if strip else part:
                add = prefix and not (chat and text.startswith(" "))
                ids += self._built().encode(" " + text if add else text)
        return ids

    def _with_bos(self, ids: list[int], bos: bool | None) -> list[int]:
        if bos and self.bos_id is None:
            raise InputError("bos=True, but the model has no BOS token")
        wanted = self._add_bos if bos is None else bos
        if wanted and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def _built(self) -> "Encoder":
        if self._encoder is None:
            with _building:
                if self._encoder is None:
                    from nopal.text.bpe import Encoder

                    self._encoder = Encoder(self._vocabulary, self._pre)
        return self._encoder
