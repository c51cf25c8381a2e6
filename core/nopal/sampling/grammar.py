"""Constrain a reply to a JSON schema or a tool call, with llguidance."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from nopal.errors import InputError, NopalError
from nopal.sampling.formats import Schema
from nopal.sampling.options import Logits
from nopal.text import Tokenizer

# With no free whitespace, a model that likes newlines cannot spend its reply on them.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# What llguidance's errors say of our grammar's source, and of options that callers cannot set.
_NOISE = re.compile(r"^at \d+\(\d+\): |\n *\d+ \|.*|Enable '\w+' option.*", re.DOTALL)
_SPECIAL = b"\xff"  # how llguidance marks a token that no text stands for


def value_grammar(schema: Schema) -> str:
    """One JSON value. A space may lead, since many vocabularies join it to the opening brace."""
    return f'start: " "? value\nvalue: {_rule(schema)}'


def call_grammar(functions: Mapping[str, Schema]) -> str:
    """A call to any one of the functions. Each schema is its own root, so `$ref` works."""
    calls = " | ".join(f"call{index}" for index in range(len(functions)))
    rules = [
        rf'start: " "? "{{\"name\": " ({calls}) "}}"',
        r'key: ", \"arguments\": " | ", \"parameters\": "',
    ]
    for index, (name, schema) in enumerate(functions.items()):
        literal = json.dumps(json.dumps(name, ensure_ascii=False))
        rules += f"call{index}: {literal} key value{index}", f"value{index}: {_rule(schema)}"
    return "\n".join(rules)


def _rule(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON})}"


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError as error:
        raise NopalError(
            "JSON output and forced tool calls need llguidance, which is in Nopal's optional "
            "extra `json`: pip install llguidance"
        ) from error
    return llguidance


class Constraint:
    """The state of one reply within its schema."""

    def __init__(self, matcher: Any, name: str) -> None:
        self._matcher = matcher
        self._name = name
        self._check()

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

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(_NOISE.sub("", self._matcher.get_error()).split())
            raise InputError(f"{self._name}: the schema cannot be enforced: {reason[:500]}")


class Grammars:
    """Makes constraints for one vocabulary, which it indexes at the first need."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], size: int) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._size = size
        self._index: Any = None

    def constraint(self, grammar: str, name: str) -> Constraint:
        """`name` is the option to blame if the grammar is refused."""
        llguidance = _llguidance()
        if self._index is None:  # no lock: two threads at worst both build it
            vocabulary = _Vocabulary(self._tokenizer, self._end_tokens, self._size)
            self._index = llguidance.LLTokenizer(
                llguidance.TokenizerWrapper(vocabulary), eos_token=vocabulary.ends
            )
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._index, grammar, log_level=0, limits=limits)
        return Constraint(matcher, name)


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
