"""Write api.h's declarations as a module for cffi, so that no program parses C as it starts.

python bindings.py OUT.py
"""

import sys
from pathlib import Path

import cffi

here = Path(__file__).parent
text = (here / "include/nopal_op.h").read_text() + (here / "api.h").read_text()
ffi = cffi.FFI()
ffi.cdef("\n".join(line for line in text.splitlines() if not line.startswith("#")))
ffi.set_source("api", None)
ffi.emit_python_code(sys.argv[1])
