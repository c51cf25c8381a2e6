"""BERT and Nomic BERT."""

from nopal.plugin import Architecture, hookimpl


@hookimpl
def architecture() -> Architecture:
    return Architecture("bert", "BERT and Nomic BERT")
