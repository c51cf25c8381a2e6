import functools

import pytest

import seeing
from nopal.convert.pipeline import convert_folder
from nopal.convert.tower import convert_tower


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A model's GGUF by its name in `seeing`, with its tower and its checkpoint beside it."""

    @functools.cache
    def convert(name):
        folder = seeing.save(name, tmp_path_factory.mktemp("seeing"))
        assert convert_tower(folder, folder / "mmproj-model.gguf")
        return convert_folder(folder, folder / "model.gguf", "F16", pre_tokenizer="gpt-2").path

    return convert
