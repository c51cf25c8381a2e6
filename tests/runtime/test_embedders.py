import json
import shutil

import numpy as np
import pytest

import nopal
from commands import failure, output
from embedders import TEXTS, checkpoint, converted, embedder
from tiny_transformers import error

PROMPTS = {"query": "When asked: ", "document": "The text is: "}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("modernbert", {"pooling": "cls"}),
        ("modernbert unusual", {"truncate_dim": 24}),
        ("gemma3_text", {"dense": [(96, False), (64, False)]}),
        ("gemma3_text", {}),
        ("qwen3", {"pooling": "lasttoken", "default_prompt_name": "document"}),
        ("bert", {"dense": [(32, True)], "include_prompt": False}),
        ("bert", {"pooling": "cls", "include_prompt": False}),
    ],
)
def test_vectors_are_those_of_sentence_transformers(tmp_path, name, options):
    reference, model = embedder(tmp_path, name, prompts=PROMPTS, **options)
    for prompt in (None, *PROMPTS):
        found = model.embed(TEXTS, prompt=prompt, normalize=False)
        assert error(found, reference.encode(TEXTS, prompt_name=prompt)) < 5e-3
    assert (
        error(model.embed(TEXTS, prompt="", normalize=False), reference.encode(TEXTS, prompt=""))
        < 5e-3
    )
    cut = reference.encode(TEXTS, truncate_dim=16, normalize_embeddings=True)
    found = model.embed(TEXTS, dimensions=16)
    assert error(found, cut) < 5e-3
    np.testing.assert_array_equal(found, [model.embed(text, dimensions=16) for text in TEXTS])
    ids = [model.embedding_tokens(text, prompt="query") for text in TEXTS]
    np.testing.assert_array_equal(
        model.embed(ids, prompt="query"), model.embed(TEXTS, prompt="query")
    )


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    layers = [(96, False), (48, False)]
    return embedder(tmp_path_factory.mktemp("m"), "gemma3_text", dense=layers, prompts=PROMPTS)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Query"}, "no prompt named 'Query'; it has .*query"),
        ({"prompt": 1}, "prompt must be"),
        ({"dimensions": 49}, "dimensions.*48"),
        ({"dimensions": 0}, "dimensions"),
        ({"texts": ["a", "tide " * 200]}, r"texts\[1\] needs.*truncate=True"),
    ],
)
def test_a_bad_option_is_named(gemma, options, message):
    with pytest.raises(nopal.InputError, match=message):
        gemma.embed(**{"texts": "a"} | options)


def test_no_texts_give_no_rows(gemma):
    assert gemma.embed([]).shape == (0, 48)


def test_a_file_without_its_dense_layers_is_refused(tmp_path, gemma):
    with pytest.raises(nopal.ModelError, match="lacks EmbeddingGemma's dense layers"):
        converted(checkpoint(tmp_path / "bare", "gemma3_text"))
    with pytest.raises(nopal.ModelError, match="declares the layer dense_4"):
        nopal.load(gemma.path, overrides={"embedding.dense_layers": 3})


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("2_Dense/config.json", {"activation_function": "torch.nn.GELU"}, "GELU"),
        ("2_Dense/config.json", {"use_residual": True}, "plain layer"),
        ("2_Dense/model.safetensors", None, "lacks model.safetensors"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "not among"),
        ("config_sentence_transformers.json", {"prompts": ["x"]}, "map names"),
        ("config_sentence_transformers.json", {"truncate_dim": -1}, "truncate_dim"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "only an embedder"),
    ],
)
def test_modules_that_would_be_misread_are_refused(tmp_path, gemma, file, changes, message):
    path = shutil.copytree(gemma.path.with_suffix(""), tmp_path / "copy") / file
    if changes:
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    else:
        path.unlink()
    with pytest.raises(nopal.ModelError, match=message):
        converted(tmp_path / "copy")


def test_the_command_takes_a_prompt_and_a_width(gemma):
    line = json.loads(output("embed", gemma.path, "tide", "--prompt", "query", "--dimensions", 8))
    expected = gemma.embed("tide", prompt="query", dimensions=8)
    np.testing.assert_array_equal(np.float32(line["embedding"]), expected)
    assert "text 2 needs" in (message := failure("embed", gemma.path, "a", "tide " * 200))
    assert "--truncate" in message
