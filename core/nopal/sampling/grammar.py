"""Hold a reply to a grammar, with llguidance."""

import mmap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nopal.errors import InputError, NopalError, OutOfMemoryError
from nopal.sampling.lark import value_grammar
from nopal.sampling.options import Logits
from nopal.sampling.refusals import blame, reason
from nopal.sampling.schemas import Schema
from nopal.text import Tokenizer
from nopal.text.building import building

HEADROOM = 256 << 20
_SPECIAL = b"\xff"  # how llguidance marks a token that no text stands for
# Its defaults stop at a few hundred optional properties.
_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 500_000, "step_lexer_fuel": 2_000_000}


def import_llguidance() -> Any:
    try:  # it aborts the process if an allocation fails, so see that there is room
        mmap.mmap(-1, HEADROOM, mmap.MAP_PRIVATE).close()
    except OSError:
        raise OutOfMemoryError(
            f"a schema or grammar needs {HEADROOM >> 20} MiB of free address space; "
            "raise the limit (ulimit -v), or load the model with a smaller context"
        ) from None
    try:
        with building:
            import llguidance
            import llguidance.gbnf_to_lark
    except ImportError as error:
        raise NopalError(
            "JSON output and forced tool calls need llguidance, which is in Nopal's optional "
            "extra `json`: pip install llguidance"
        ) from error
    return llguidance


class Constraint:
    """The state of one reply within its grammar."""

    def __init__(self, matcher: Any, name: str) -> None:
        self._matcher = matcher
        self._name = name

    @property
    def complete(self) -> bool:
        """Whether the value is whole and nothing may follow it."""
        return bool(self._matcher.is_stopped())

    def mask(self, logits: Logits) -> Logits:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._check()
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def adopt(self, tokens: Sequence[int]) -> bool:
        """Accept tokens that were chosen freely: all, or none if any does not fit."""
        if tokens and self._matcher.validate_tokens(list(tokens)) < len(tokens):
            return False
        for token in tokens:
            self.accept(token)
        return True

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(
                f"{self._name} cannot be enforced: {reason(self._matcher.get_error())}"
            )


class Grammars:
    """Makes constraints for one vocabulary, which it indexes at the first need."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], size: int) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._size = size
        self._index: Any = None
        self._vocabulary: _Vocabulary | None = None

    def constraint(self, grammar: str, name: str, schemas: Mapping[str, Schema]) -> Constraint:
        """If the grammar is refused, one of the `schemas` in it is blamed, or else `name`."""
        llguidance = import_llguidance()
        if self._index is None:  # no lock: two threads at worst both build it
            self._vocabulary = words = _Vocabulary(self._tokenizer, self._end_tokens, self._size)
            wrapper = llguidance.TokenizerWrapper(words)
            self._index = llguidance.LLTokenizer(wrapper, eos_token=words.ends)
        limits = llguidance.LLParserLimits(verbose_errors=False, **_LIMITS)
        matcher = llguidance.LLMatcher(self._index, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            return Constraint(matcher, name)

        def refusal(schema: Schema) -> str:
            failed, errors = llguidance.LLMatcher.validate_grammar_with_warnings(
                value_grammar(schema), limits=limits
            )
            return str(errors[0]).partition("\n   2 |")[0] if failed else ""

        for owner, schema in schemas.items():
            if error := refusal(schema):
                cause = blame(schema, error, refusal) or reason(error)
                raise InputError(f"{owner}: the schema cannot be enforced: {cause}")
        cause = reason(matcher.get_error(), lines=not schemas)
        raise InputError(f"{name} cannot be enforced: {cause}")

    def tokenize(self, text: str) -> list[int]:
        """Ids for a constraint that has been made, which spell exactly this text."""
        assert self._vocabulary is not None
        return self._vocabulary(text.encode())


class _Vocabulary:
    """A tokenizer in the form that llguidance takes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], size: int) -> None:
        self._tokenizer = tokenizer
        self.ends = sorted(end_tokens) or [size]  # it needs one, if only one that cannot be chosen
        self.eos_token_id = self.ends[0]
        self.tokens = [_SPECIAL + b"<%d>" % token for token in range(max(size, self.ends[-1] + 1))]
        for token in range(min(size, tokenizer.vocab_size)):
            piece = tokenizer.piece(token)
            hidden = token in end_tokens or tokenizer.is_control(token) or _SPECIAL in piece
            if piece and not hidden:
                self.tokens[token] = piece
        self._ids = {piece: token for token, piece in enumerate(self.tokens)}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text from the middle of a reply, so with no BOS and no space added."""
        for lead in ("", "\n"):
            ids = self._tokenizer.encode(lead + data.decode(errors="replace"), bos=False)
            tail = b""
            for start in reversed(range(len(ids))):
                tail = self.tokens[ids[start]] + tail
                if tail == data:
                    return ids[start:]
        return [self._ids[piece] for byte in data if (piece := bytes([byte])) in self._ids]
