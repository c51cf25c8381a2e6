"""The lock under which a tokenizer imports its library and builds its tables."""

import os
import threading

building = threading.RLock()
# A fork waits, so that the child has no module that is half imported by a thread that it lacks.
os.register_at_fork(
    before=building.acquire, after_in_parent=building.release, after_in_child=building.release
)
