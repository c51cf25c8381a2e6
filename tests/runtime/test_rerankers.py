import json
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nopal
from commands import failure, output
from embedders import QUERY, TEXTS, checkpoint, converted, log_odds, reranker
from nopal.engine.sequence import common
from nopal.engine.step import Step
from nopal.plugin import Reranker, hookimpl, ops
from nopal.testing import tiny_model

LONG = " ".join(TEXTS * 6)


@pytest.fixture(
    scope="module", params=["bert", "modernbert", "modernbert unusual", "qwen3", "qwen3 untied"]
)
def pair(request, tmp_path_factory):
    return reranker(tmp_path_factory.mktemp("m"), request.param)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return reranker(tmp_path_factory.mktemp("m"), "bert")[1]


def logits(reference, query, documents):
    return reference.predict([(query, text) for text in documents], activation_fn=lambda x: x)


def test_scores_are_those_of_sentence_transformers(pair):
    reference, model = pair
    expected = logits(reference, QUERY, TEXTS)
    assert np.ptp(expected) > 0.02
    np.testing.assert_allclose(log_odds(model.rerank(QUERY, TEXTS)), expected, atol=4e-3)


def test_a_score_does_not_depend_on_the_other_documents(pair):
    _, model = pair
    documents = [*TEXTS, "", TEXTS[0], TEXTS[0][:20]]
    alone = [model.rerank(QUERY, [text])[0] for text in documents]
    np.testing.assert_array_equal(model.rerank(QUERY, documents), alone)
    assert model.rerank(QUERY, []).shape == (0,)


@pytest.mark.parametrize(
    ("query", "document"),
    [(QUERY, LONG), (LONG, QUERY), (LONG, LONG[9:]), (LONG[9:300], LONG[:330])],
    ids=["document", "query", "both", "together"],
)
def test_a_long_pair_is_refused_or_cut(pair, query, document):
    reference, model = pair
    with pytest.raises(nopal.ContextError, match=r"(documents\[0\]|the query) needs.*truncate"):
        model.rerank(query, [document])
    ids, short = model.rerank_tokens(query, document, truncate=True), model.rerank_tokens("", "")
    assert model.context - 2 <= len(ids) <= model.context and ids[-1] == short[-1]
    if model.architecture != "qwen" and not (query == LONG and document != QUERY):
        cut = reference.tokenizer(query, document, truncation=True, max_length=model.context)
        assert ids == cut["input_ids"]


def test_a_decoder_evaluates_the_query_once_and_keeps_nothing(tmp_path, monkeypatch):
    _, model = reranker(tmp_path, "qwen3")
    documents, counts, prepare = ["x", "yy", "z z z"], [], Step.prepare

    def counted(step, segments):
        counts.extend(segment.count for segment in segments)
        prepare(step, segments)

    monkeypatch.setattr(Step, "prepare", counted)
    pairs = [model.rerank_tokens(TEXTS[0], text) for text in documents]
    shared = min(common(pairs[0], pair) for pair in pairs)
    assert shared > 40
    for _ in range(2):
        counts.clear()
        model.rerank(TEXTS[0], documents)
        assert sum(counts) == shared + sum(len(ids) - shared for ids in pairs)
    assert model._engine.scheduler.pool.used == 0


def test_texts_cannot_spell_control_tokens(pair):
    _, model = pair
    plain, spelt = model.rerank_tokens("a", "b"), model.rerank_tokens("<|end|>", "<|end|>")
    assert spelt.count(1) == plain.count(1)


def test_a_reranker_only_reranks(pair):
    _, model = pair
    for call in model.embed, model.generate:
        with pytest.raises(nopal.InputError, match="is a reranker"):
            call("a")
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(nopal.CancelledError):
        model.rerank(QUERY, TEXTS, cancel=cancel)


@pytest.mark.parametrize(
    ("query", "documents", "message"),
    [(None, ["a"], "query must be"), ("a", "b", "must be a list"), ("a", ["b", 1], r"ments\[1\]")],
)
def test_bad_input_is_named(bert, query, documents, message):
    with pytest.raises(nopal.InputError, match=message):
        bert.rerank(query, documents)


def test_other_models_are_not_taken_for_rerankers(tmp_path):
    path = tiny_model("llama").write(tmp_path / "m.gguf")
    with pytest.raises(nopal.InputError, match="not a reranker"):
        nopal.load(path, threads=1).rerank("a", ["b"])
    with pytest.raises(nopal.ModelError, match="has no head"):
        nopal.load(path, overrides={"llama.pooling_type": 4})
    with pytest.raises(nopal.ModelError, match="classifier of 3 labels"):
        head = "AutoModelForSequenceClassification"
        converted(checkpoint(tmp_path / "three", "bert", head, num_labels=3))


def test_a_bert_without_its_pooler_is_refused(tmp_path, bert):
    path = tmp_path / "m.gguf"
    path.write_bytes(bert.path.read_bytes().replace(b"cls.weight", b"xxx.weight"))
    with pytest.raises(nopal.ModelError, match=r"lacks cls\.weight, the pooler"):
        nopal.load(path)


def test_the_documented_plugin_adds_a_head(tmp_path):
    page = (Path(__file__).parents[2] / "docs/embeddings.md").read_text("utf-8")
    exec(re.findall(r"(?s)```python\n(.*?)```", page)[-1], hooks := {})
    tiny = tiny_model("llama")
    plain = nopal.load(tiny.write(tmp_path / "plain.gguf"), threads=1)
    tiny.add("score.weight", 1, 64)
    plugin = SimpleNamespace(reranker=hooks["reranker"])
    model = nopal.load(tiny.write(tmp_path / "m.gguf"), threads=1, plugins=[plugin])
    ids = [model.rerank_tokens("Tide?", text) for text in TEXTS]
    assert ids[1] == plain.tokenizer.encode("Question: Tide?\nPassage: Coffee", eos=True)
    expected = plain.embed(ids, pooling="last", normalize=False) @ tiny.tensors["score.weight"][0]
    np.testing.assert_allclose(log_odds(model.rerank("Tide?", TEXTS)), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda x: Reranker(x, "last"), "one wide"),
        (lambda x: Reranker(ops.total(x), "first"), "pooling"),
        (lambda x: Reranker(ops.add(ops.total(x), ops.position()), "last"), "cannot use position"),
    ],
)
def test_a_mistake_in_a_head_is_reported_at_load(tmp_path, answer, message):
    plugin = SimpleNamespace(reranker=hookimpl(answer))
    with pytest.raises(nopal.PluginError, match=message):
        nopal.load(tiny_model("llama").write(tmp_path / "m.gguf"), plugins=[plugin])


def test_the_command_prints_the_best_first(bert):
    piped = "\r\n\r\n".join(TEXTS).encode("utf-16")
    lines = [
        json.loads(line) for line in output("rerank", bert.path, QUERY, input=piped).splitlines()
    ]
    scores = bert.rerank(QUERY, TEXTS)
    order = np.argsort(-scores).tolist()
    assert lines == [{"index": n, "score": scores[n], "text": TEXTS[n]} for n in order]
    assert json.loads(output("rerank", bert.path, QUERY, *TEXTS, "--top", 1)) == lines[0]
    assert "document 2 needs" in failure("rerank", bert.path, QUERY, "a", LONG)


@pytest.mark.real_weights
def test_the_real_minilm_gives_transformers_scores():
    library, name = (
        pytest.importorskip("sentence_transformers"),
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    )
    expected = logits(library.CrossEncoder(name, device="cpu"), QUERY, TEXTS)
    found = log_odds(nopal.load(name, threads=1).rerank(QUERY, TEXTS))
    np.testing.assert_allclose(found, expected, atol=0.2)
    assert found.argmax() == 0
