"""A model's tokenizer, built from its file's metadata."""

import codecs
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from nopal import checks
from nopal.errors import ContextError, InputError, ModelError
from nopal.files import ModelFile
from nopal.files.types import CONTROL, UNKNOWN
from nopal.text.added_tokens import AddedTokens, Edges
from nopal.text.encoder import MARGIN
from nopal.text.pre_tokenizers import PreTokenizer, named_by
from nopal.text.segments import Segmenter
from nopal.text.vocabulary import BYTE_BPE, UNIGRAM, WORDPIECE, Vocabulary

MAX_PROMPT_CHARS = 4 << 20
COUNTED_EXCESS = 1 << 14  # tokens past a limit that are still counted, for an exact message
_ALWAYS_COUNTED = 1 << 16  # characters
_SURROGATE = re.compile("[\ud800-\udfff]")


class FarPastContextError(ContextError):
    """The input was refused before all of it was counted."""

    def __str__(self) -> str:
        return super().__str__().replace("needs", "needs at least", 1)


@dataclass(frozen=True)
class Marker:
    """In a chat format, the one token that has this spelling. A plain string is always text."""

    spelling: str


Part = str | Marker | list[int]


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
    """BPE, WordPiece or Unigram, as the file says. Threads may share one.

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
        kind = vocabulary.kind
        pre = pre_tokenizer or named_by(file) if kind == BYTE_BPE else None
        stripping = (id for id in map(vocabulary.ids.get, strip_after) if id is not None)
        self._edges = Edges(
            vocabulary.listed(file, "lstrip_token_ids"),
            vocabulary.listed(file, "rstrip_token_ids").union(stripping),
            vocabulary.listed(file, "single_word_token_ids"),
        )
        self._segmenter = Segmenter(file, vocabulary, pre, self._edges, space_prefix)
        self._space_prefix = self._segmenter.space_prefix
        usual = pre.bos if pre else kind != UNIGRAM
        self._add_bos = file.get("tokenizer.ggml.add_bos_token", bool, usual)
        self._add_eos = file.get(
            "tokenizer.ggml.add_eos_token", bool, kind in (WORDPIECE, UNIGRAM)
        ) or (kind == WORDPIECE and file.get("tokenizer.ggml.add_sep_token", bool, False))
        controls = vocabulary.of_type(UNKNOWN) | vocabulary.of_type(CONTROL)
        self._markers = AddedTokens({s: id for s, id in controls.items() if s[1:]}, self._edges)
        self._controls = self._markers.spellings
        self._named_tokens = vocabulary.named
        self._pieces: dict[int, bytes] = {}
        self.vocab_size = len(vocabulary.tokens)
        self.bos_id = vocabulary.bos
        self.eos_id = vocabulary.eos

    def encode(
        self,
        text: str,
        *,
        bos: bool | None = None,
        eos: bool | None = None,
        special: bool = False,
    ) -> list[int]:
        """The ids of the text, with BOS (or CLS) before it and EOS (or SEP) after it.

        None follows the file, but `bos=False` alone gives the bare text. Neither is ever doubled.
        With `special`, the spelling of a control token becomes that token.
        """
        return self._encode(text, bos=bos, eos=eos, special=special)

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

    def _prepare(self) -> None:
        """Build now what encoding would otherwise build when it first needs it."""
        self._segmenter.encoder().whole()

    def _encode(
        self,
        text: str,
        *,
        bos: bool | None = None,
        eos: bool | None = None,
        special: bool = False,
        limit: int | None = None,
        truncate: bool = False,
    ) -> list[int]:
        """As `encode`, with the `limit` of `_ids`. To `truncate` to it keeps the end token."""
        for name, value in (("bos", bos), ("eos", eos)):
            if value not in (None, True, False):
                raise InputError(f"{name} must be True, False or None, not {value!r}")
        if special not in (True, False):
            raise InputError(f"special must be True or False, not {special!r}")
        if eos and self.eos_id is None:
            raise InputError("eos=True, but the model has no EOS token")
        checked_text("the text", text)
        parts = self._split(text) if special else [text]
        ids = self._with_bos(self._ids(parts, limit=limit, truncate=truncate), bos)
        wanted = (self._add_eos and (bos is None or bos)) if eos is None else eos
        end = [self.eos_id] if wanted and self.eos_id is not None else []
        if end and special and parts[-1:] == [Marker(self.token(end[0]))]:
            ids = ids[:-1] if ids[-1:] == end else ids
        return ids[: limit - len(end)] + end if truncate and limit is not None else ids + end

    def _split(self, text: str) -> list[str | Marker]:
        tokens = self._vocabulary.tokens
        return [p if isinstance(p, str) else Marker(tokens[p]) for p in self._markers.split(text)]

    def _marker_id(self, marker: Marker) -> int:
        id = self.token_id(marker.spelling)
        if id is None:
            raise ModelError(
                f"the chat format needs the token {marker.spelling!r}, which the vocabulary of "
                f"{self._vocabulary.path} lacks"
            )
        return id

    def _ids(
        self,
        parts: Iterable[Part],
        *,
        chat: bool = False,
        limit: int | None = None,
        truncate: bool = False,
    ) -> list[int]:
        """Encode texts, markers and ready ids. No two texts are adjacent.

        In a `chat`, a space at the start of a text is its space prefix. Far past the `limit` the
        work stops: with a ContextError, or if asked to `truncate`, with the ids so far.
        """
        limit = sys.maxsize if limit is None else limit
        enough = limit + (MARGIN if truncate else COUNTED_EXCESS)
        ids: list[int] = []
        for segment in self._segments(parts, chat):
            if isinstance(segment, int):
                ids.append(segment)
            else:
                encoder = self._segmenter.encoder()
                is_long = len(segment) > _ALWAYS_COUNTED and not truncate
                if is_long and (fewest := encoder.fewest(segment)) > limit:
                    raise FarPastContextError(len(ids) + fewest, limit)
                ids += encoder.encode(segment, enough - len(ids))
            if len(ids) >= enough:
                if truncate:
                    break
                raise FarPastContextError(enough, limit)
        return ids

    def _segments(self, parts: Iterable[Part], chat: bool) -> Iterator[str | int]:
        resolved = (self._marker_id(p) if isinstance(p, Marker) else p for p in parts if p != "")
        before: int | list[int] | None = None
        for part, after in pairwise(chain(resolved, [None])):
            if isinstance(part, str):
                left, right = (id if isinstance(id, int) else None for id in (before, after))
                text = self._edges.between(left, part, right)
                first, joined = before is None, isinstance(before, list)
                yield from self._segmenter.split(text, first=first, joined=joined, chat=chat)
            elif part is not None:
                yield from [part] if isinstance(part, int) else part
                before = part

    def _with_bos(self, ids: list[int], bos: bool | None) -> list[int]:
        if bos and self.bos_id is None:
            raise InputError("bos=True, but the model has no BOS token")
        wanted = self._add_bos if bos is None else bos
        if wanted and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids
