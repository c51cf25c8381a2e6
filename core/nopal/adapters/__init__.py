"""Reading LoRA adapters, as PEFT saves them or as GGUF files."""

from nopal.adapters.pairs import Adapter, Pair
from nopal.adapters.reading import read_adapter

__all__ = ["Adapter", "Pair", "read_adapter"]
