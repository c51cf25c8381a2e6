"""All that Python must do differently on Windows. posix.py says what each name is for."""

import sys

if sys.platform == "win32":
    from nopal.host.windows import *  # noqa: F403
else:
    from nopal.host.posix import *  # noqa: F403
