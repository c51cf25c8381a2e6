"""Help for testing plugins: tiny random models, and a conformance suite for pytest."""

from nopal.testing.conformance import Conformance
from nopal.testing.tiny import TinyModel, tiny_model

__all__ = ["Conformance", "TinyModel", "tiny_model"]
