"""The sampling defaults that a model's maker put in its file."""

import math
import warnings
from typing import Any

import numpy as np

from nopal.errors import InputError, NopalWarning
from nopal.files import ModelFile
from nopal.sampling.options import NUMBERS

_FOR_MINUS_ONE = {"top_k": 0, "repeat_last_n": NUMBERS["repeat_last_n"].high}


def file_defaults(file: ModelFile, vocab: int) -> dict[str, Any]:
    """A value that makes no sense is left out with a warning: the model can run without it."""
    forbidden = file.get("tokenizer.ggml.suppress_tokens", np.ndarray, ())
    defaults: dict[str, Any] = {
        "suppressed": {int(id): -math.inf for id in forbidden if 0 <= id < vocab}
    }
    for name, number in NUMBERS.items():
        key = f"general.sampling.{number.key}"
        if number.key is None or (value := file.metadata.get(key)) is None:
            continue
        if isinstance(value, float):  # 0.95 is stored as 0.949999988
            value = int(value) if value.is_integer() else float(f"{value:.7g}")
        if isinstance(value, int) and value == -1:
            value = _FOR_MINUS_ONE.get(name, value)
        try:
            defaults[name] = number.check(key, value)
        except InputError as error:
            warnings.warn(f"{file.path}: {error!s:.200}; it is ignored", NopalWarning, stacklevel=2)
    return defaults
