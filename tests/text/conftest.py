import itertools

import pytest

import vocabularies


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()
    return lambda *args, **kw: vocabularies.write(tmp_path / f"{next(numbers)}.gguf", *args, **kw)


@pytest.fixture
def build(write):
    """Write a vocabulary, and return its tokenizer and chat template."""
    return lambda *args, **kw: vocabularies.load(write(*args, **kw))
