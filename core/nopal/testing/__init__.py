"""Help for testing plugins."""

from nopal.testing.tiny import TinyModel, tiny_model

__all__ = ["TinyModel", "tiny_model"]
