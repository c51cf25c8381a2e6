"""The lock under which a tokenizer imports its library and builds its tables."""

from nopal.imports import importing

# The one lock that a fork waits for. A second could be made while a fork waits for the first, and
# would then be released without having been taken.
building = importing
