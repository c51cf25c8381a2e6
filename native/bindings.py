"""Write api.h's declarations as a module for cffi, so that no program parses C as it starts.

python bindings.py OUT.py
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import cffi


def declarations(header: str) -> Iterator[str]:
    for line in (Path(__file__).parent / header).read_text().splitlines():
        if line.startswith('#include "'):
            yield from declarations(line.split('"')[1])
        elif not line.startswith("#"):
            yield line


ffi = cffi.FFI()
ffi.cdef("\n".join(declarations("api.h")))
ffi.set_source("api", None)
ffi.emit_python_code(sys.argv[1])
