"""The C library, through cffi."""

import importlib.util
import os
import runpy
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.checks import whole
from nopal.errors import InputError, NopalError


def _folder() -> Path:
    """Where the build put the library, which in an editable install is not beside this file."""
    spec = importlib.util.find_spec("nopal")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (Path(folder) / "_native" / "api.py").exists():
            return Path(folder) / "_native"
    raise NopalError("Nopal's C library is not built; install the package with pip")


FOLDER = _folder()
ffi: Any = runpy.run_path(str(FOLDER / "api.py"))["ffi"]
lib: Any = ffi.dlopen(str(next(FOLDER.glob("libnopal.*"))))


@cache
def kernel_sets() -> dict[str, Any]:
    """The kernel sets that this CPU runs, best first."""
    found: dict[str, Any] = {}
    while kernels := lib.np_kernels_at(len(found)):
        found[ffi.string(lib.np_kernels_name(kernels)).decode()] = kernels
    return found


def chosen_isa() -> str:
    name = os.environ.get("NOPAL_ISA") or next(iter(kernel_sets()))
    if name not in kernel_sets():
        raise InputError(f"NOPAL_ISA is {name!r}, but this CPU runs {', '.join(kernel_sets())}")
    return name


def floats(array: NDArray[np.float32]) -> Any:
    """A pointer to a contiguous array, which the caller keeps alive."""
    return ffi.from_buffer("float[]", array)


def top_k(logits: NDArray[np.float32], k: int) -> NDArray[np.int32]:
    """The ids of the k largest logits, largest first. Of equal ones, the lower id comes first."""
    values = np.ascontiguousarray(logits, np.float32).ravel()
    ids = np.empty(min(whole("k", k, 1, 1 << 62), len(values)), np.int32)
    if len(ids):
        kernels = kernel_sets()[chosen_isa()]
        lib.np_top_k(
            kernels, floats(values), len(values), len(ids), ffi.from_buffer("int32_t[]", ids)
        )
    return ids
