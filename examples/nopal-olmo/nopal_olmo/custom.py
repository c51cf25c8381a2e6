"""Two custom ops. numpy defines each one, and custom.c does the same work inside the executor."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nopal.plugin import Value, get_include, ops

Floats = NDArray[np.float32]


def layer_norm(x: Value, eps: float) -> Value:
    def in_numpy(rows: Floats, eps: Floats) -> Floats:
        centred = rows - rows.mean(-1, keepdims=True)
        return np.asarray(centred / np.sqrt(centred.var(-1, keepdims=True) + eps))

    return ops.custom(in_numpy, x, constants=[eps], native=_in_c("layer_norm"))


def clamp(x: Value, limit: float) -> Value:
    def in_numpy(rows: Floats, limit: Floats) -> Floats:
        return np.clip(rows, -limit, limit)

    return ops.custom(in_numpy, x, constants=[limit], native=_in_c("clamp"))


def _in_c(name: str) -> object:
    library = _compiled(os.environ.get("CC", "cc"))
    return None if library is None else library[name]


@cache
def _compiled(compiler: str) -> ctypes.CDLL | None:
    """Compile at first use, against the header of the Nopal that will call the result."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = str(Path(__file__).with_suffix(".c")), f"{folder}/custom.so"
        flags = ["-O2", "-shared", "-fPIC", "-I", get_include(), "-o", library]
        try:
            subprocess.run([*shlex.split(compiler), *flags, source, "-lm"], check=True)
            return ctypes.CDLL(library)
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(f"OLMo's ops will run in numpy, which is slower: {error}", stacklevel=1)
            return None
