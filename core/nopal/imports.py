"""Import late, and safely.

A child that is forked while another thread imports a module inherits that module's lock, with no
thread to release it. So an import inside a function is written under `with importing:`, which
makes a fork wait for it.
"""

# A fork runs the newest handler first. logging's takes a lock that many imports need, so it must
# be older than ours.
import logging  # noqa: F401
import threading

from nopal import host

importing = threading.RLock()

host.at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)
