"""Our copies of GGUF's constants, against the `gguf` package."""

import gguf
import pytest

import raw_gguf
from children import python
from nopal.errors import ModelError
from nopal.files import ModelFile, types
from nopal.testing import tiny_model


def test_tensor_types_are_the_packages():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = types.tensor_type(int(kind))
        assert (ours, ours.name, ours.block_values, ours.block_bytes) == (kind, kind.name, *sizes)


@pytest.mark.parametrize(("code", "name"), [(42, "Q2_0"), (43, "F8_E4M3")])
def test_a_type_newer_than_the_package_is_refused_by_name(tmp_path, code, name):
    path = tmp_path / "model.gguf"
    path.write_bytes(raw_gguf.file(tensors=[raw_gguf.tensor("w", [256], code)], data=256))
    with pytest.raises(ModelError, match=rf"tensor type {name} \({code}\), which is not supported"):
        ModelFile(path)


def test_token_types_are_the_packages():
    assert all(getattr(types, kind.name) == kind for kind in gguf.TokenType)
    assert max(gguf.TokenType) == types.BYTE


def test_running_a_gguf_file_imports_nothing_slow(tmp_path):
    code = """
        nopal.load(sys.argv[1]).generate("Hello", max_tokens=1)
        print(*{"gguf", "huggingface_hub", "rich", "torch"} & set(sys.modules))
    """
    assert python(code, tiny_model("llama").write(tmp_path / "model.gguf")).strip() == ""
