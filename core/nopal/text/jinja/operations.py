"""The filters, methods and operators that a template may use, and what each can cost.

An operation whose result can dwarf its operands has an estimate here, in bytes, which is checked
before it runs. The others are charged afterwards. What is not listed is not available.
"""

import json
import re
import string
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nopal.text.jinja.budget import MAX_INTEGER_BITS, LimitError, budget

CHAR = 4  # bytes, at most
OBJECT = 96  # a short string, and a pointer to it
_MAX_COMPARISONS = 1 << 28

Estimate = Callable[..., int]


def _size(value: Any) -> int:
    return budget.get().size(value)


def _modest(*_: Any, **__: Any) -> int:
    return 0


def _itemized(value: Any, *_: Any, **__: Any) -> int:
    return OBJECT * len(value) if isinstance(value, str) else 0


def _sorted(value: Any, *args: Any, **kwargs: Any) -> int:
    keys = 1 + str((args, kwargs)).count(",")
    return keys * (_itemized(value) + CHAR * _size(value))


def _summed(value: Any, attribute: Any = None, start: Any = 0) -> int:
    if not isinstance(start, int | float):
        raise LimitError("it sums things that are not numbers")
    return 0


def _rounded(value: Any, precision: int = 0, method: Any = None) -> int:
    if abs(precision) > MAX_INTEGER_BITS:
        raise LimitError(f"it rounds to {precision} digits")
    return 0


def _padded(value: Any, width: int = 80, *_: Any) -> int:
    return CHAR * int(width)


def _indented(value: Any, width: Any = 4, *_: Any, **__: Any) -> int:
    lines = 1 + sum(map(str(value).count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))
    return lines * (OBJECT + CHAR * (len(width) if isinstance(width, str) else int(width)))


def _replaced(value: Any, old: Any, new: Any, count: Any = None) -> int:
    return CHAR * str(value).count(str(old)) * len(str(new))


def _joined(value: Any, d: Any = "", attribute: Any = None) -> int:
    return _itemized(value) + CHAR * len(value) * len(str(d))


def _searched(value: Any, chars: Any = None, *_: Any) -> int:
    """Stripping, and searching backwards, compare every pair of characters at worst."""
    if isinstance(chars, str) and _size(value) * len(chars) > _MAX_COMPARISONS:
        raise LimitError("it searches a long text for another")
    return 0


def _split(value: str, sep: str | None = None, maxsplit: int = -1) -> int:
    return _searched(value, sep) + OBJECT * (value.count(sep) if sep else len(value) // 2)


def formatted(value: Any, *args: Any, **kwargs: Any) -> int:
    text = str(value)
    fields = text.count("%") + text.count("{")
    budget.get().expect(OBJECT * len(text))
    with suppress(ValueError):  # braces need not pair in a % format
        if any("{" in (spec or "") for _, _, spec, _ in string.Formatter().parse(text)):
            raise LimitError("it formats with a variable width")
    widths = sum(int(digits.lstrip("0")[:12] or 0) for digits in re.findall(r"\d+", text))
    if "*" in text:  # %*s takes its width from the arguments
        widths += sum(abs(arg) for arg in args if isinstance(arg, int))
    return CHAR * (widths + 10 * fields * _size((args, kwargs)))


def operator(symbol: str, left: Any, right: Any) -> int:
    if symbol == "%" and isinstance(left, str):
        return formatted(left, *(right if isinstance(right, tuple) else [right]))
    if symbol == "*":
        for sequence, times in ((left, right), (right, left)):
            if isinstance(sequence, str | list | tuple) and isinstance(times, int):
                return (CHAR if isinstance(sequence, str) else 8) * len(sequence) * times
    if any(isinstance(x, int) and x.bit_length() > MAX_INTEGER_BITS for x in (left, right)):
        raise LimitError(f"it uses a number of more than {MAX_INTEGER_BITS} bits")
    if symbol == "**" and right > MAX_INTEGER_BITS:
        raise LimitError(f"it raises a number to the power {right}")
    return 0


def tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """As in transformers: no escaping for HTML, and keys stay in order."""
    if len(str(separators)) > 32 or (indent and len(str(indent)) > 2):
        raise LimitError("it writes JSON with very wide spacing")
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return "".join(map(budget.get().charge, encoder.iterencode(value)))


def _each(names: str, estimate: Estimate) -> dict[str, Estimate]:
    return dict.fromkeys(names.split(), estimate)


FILTERS: dict[str, Estimate] = {
    **_each("abs capitalize count d default dictsort first float int items last length", _modest),
    **_each("lower reverse safe string tojson truncate upper", _modest),
    **_each("e escape list map max min title unique wordcount", _itemized),
    **_each("reject rejectattr select selectattr", _itemized),
    **_each("groupby sort", _sorted),
    "center": _padded,
    "format": formatted,
    "indent": _indented,
    "join": _joined,
    "replace": _replaced,
    "round": _rounded,
    "sum": _summed,
    "trim": _searched,
}
STRING_METHODS: dict[str, Estimate] = {
    **_each("capitalize casefold count endswith find index lower partition", _modest),
    **_each("isalnum isalpha isdigit islower isnumeric isspace isupper", _modest),
    **_each("removeprefix removesuffix startswith title upper", _modest),
    **_each("lstrip rfind rindex rpartition rstrip strip", _searched),
    **_each("center ljust rjust zfill", _padded),
    **_each("rsplit split", _split),
    "format": formatted,
    "join": lambda separator, items: _joined(items, separator),
    "replace": _replaced,
    "splitlines": lambda value, *_, **__: _indented(value, 0),
}
CONTAINER_METHODS = frozenset(("copy", "count", "get", "index", "items", "keys", "values"))
