"""Reranking, through Cohere's client and as Jina's asks, and an embedder's prompts."""

import cohere
import pytest

import nopal
from nopal.testing import tiny_model
from served import serving

TEXTS = ["Bread needs yeast.", "The moon", "Tides", ""]
ASK = {"model": "any", "query": "Why tides?", "documents": TEXTS}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny = tiny_model("llama", metadata={"tokenizer.chat_template.rerank": "{query}:{document}"})
    tiny.add("cls.output.weight", 2, 64)
    with nopal.load(tiny.write(tmp_path_factory.mktemp("m") / "m.gguf"), threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def ranked(model):
    return sorted(enumerate(model.rerank(ASK["query"], TEXTS)), key=lambda each: -each[1])


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_get_the_librarys_scores(server, ranked, client):
    got = client(api_key="none", base_url=server.url).rerank(**ASK, top_n=3)
    assert [(each.index, each.relevance_score) for each in got.results] == ranked[:3]


def test_jinas_get_the_documents_back_and_a_count(model, server, ranked):
    body = ASK | {"documents": [{"text": text} for text in TEXTS]}
    got = server.ask("POST", "/v1/rerank", body)[1]
    assert [each["document"]["text"] for each in got["results"]] == [TEXTS[n] for n, _ in ranked]
    pairs = [model.rerank_tokens(ASK["query"], text) for text in TEXTS]
    assert got["usage"]["total_tokens"] == sum(map(len, pairs))
    bare = server.ask("POST", "/v1/rerank", body | {"return_documents": False})[1]
    assert bare["results"][0].keys() == {"index", "relevance_score"}
    assert server.ask("POST", "/v1/rerank", ASK | {"documents": []})[1]["results"] == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"documents": ["a", "x" * 9000]}, "documents[1] with the query needs"),
        ({"documents": [{"text": "a", "image": "aGk="}]}, "documents[0] must be a string"),
        ({"documents": "a"}, "documents: "),
        ({"query": None}, "query: Field required"),
        ({"query": "\ud800"}, "query"),
        ({"top_n": 0}, "top_n"),
        ({"max_tokens_per_doc": 5}, "max_tokens_per_doc is not supported"),
    ],
)
def test_a_bad_request_is_refused(server, fields, cause):
    status, body = server.ask("POST", "/v2/rerank", ASK | fields)
    assert (status, cause in body["message"]) == (400, True), body


def test_a_long_document_is_cut_on_request_and_a_reranker_does_not_embed(server):
    long = ASK | {"documents": ["x" * 9000], "truncate": True}
    assert server.ask("POST", "/v1/rerank", long)[0] == 200
    status, body = server.ask("POST", "/api/embed", {"model": "tiny", "input": "a"})
    assert (status, body) == (400, {"error": "tiny is a reranker, and cannot embed"})


def test_an_embedders_prompt_is_chosen_by_name_or_by_the_type_of_input(tmp_path):
    keys = {"llama.pooling_type": 1, "embedding.prompt.query": "find: "}
    keys |= {"embedding.prompt.passage": "text: ", "embedding.default_prompt": "passage"}
    with (
        nopal.load(
            tiny_model("llama", metadata=keys).write(tmp_path / "e.gguf"), threads=1
        ) as model,
        serving(model) as server,
    ):
        for fields, prefix in [
            ({}, "text: "),
            ({"prompt": ""}, ""),
            ({"prompt": "query"}, "find: "),
            ({"prompt_name": "query"}, "find: "),
            ({"input_type": "search_query"}, "find: "),
            ({"input_type": "document"}, "text: "),
        ]:
            got = server.ask("POST", "/v1/embeddings", {"input": "tides", **fields})[1]
            assert got["data"][0]["embedding"] == model.embed(f"{prefix}tides", prompt="").tolist()
        status, body = server.ask("POST", "/v1/embeddings", {"input": "a", "prompt": "poem"})
        assert (status, "it has query, passage" in body["error"]["message"]) == (400, True)
