import pytest

import nopal
from nopal.testing import tiny_model


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    """A model that never ends its reply, with room for a prefill that lasts minutes."""
    template = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}\n{% endfor %}"}
    tiny = tiny_model("llama", context=1 << 20, metadata=template)
    tiny.tensors["output.weight"][:3] = 0
    return tiny.write(tmp_path_factory.mktemp("process") / "tiny.gguf")


@pytest.fixture
def model(path):
    with nopal.load(path, threads=2, prefix_cache=0) as loaded:
        yield loaded
