"""Find where a model first departs from transformers. `compare.compare` is the way in."""
