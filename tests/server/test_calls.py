"""Requests with no transport, and the choice among adapters."""

import json
import subprocess
import sys
import threading

import click
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nopal
from nopal.cli.serve import serve
from nopal.server.encoding import BLOCK, blocks, whole
from nopal.server.failures import Failure
from nopal.server.routes import answer
from scripted import chatml_file, endless, user
from served import catalog_of, pausing, serving, until


def test_calls_import_no_http_machinery():
    code = "import sys, nopal.server.routes; print({'starlette', 'uvicorn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_stream_is_answered_whole(model, call):
    got = call("chat/completions", messages=user("Hi"), seed=1, max_tokens=5, stream=True)
    assert got["choices"][0]["message"] == model.chat(user("Hi"), seed=1, max_tokens=5).message


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [("/v1/images", {}, 404), ([], {}, 404), ("/v1/completions", None, 400)],
)
def test_a_bad_url_or_body_is_a_failure(model, path, body, status):
    with pytest.raises(Failure) as caught:
        answer(catalog_of(model), path, body)
    assert caught.value.status == status


def test_a_call_can_be_cancelled(model, served, steer):
    cancel, release = threading.Event(), threading.Event()
    steer(lambda: pausing(lambda: (cancel.set(), release.wait(30))))
    request = {"prompt": "Hi", "max_tokens": 1000, "logit_bias": endless(model)}
    with pytest.raises(nopal.CancelledError):
        answer(catalog_of(served), "/v1/completions", request, cancel)
    release.set()
    until(lambda: served.streams[-1].reply.finish_reason == "cancelled")


VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"é', max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"', max_size=2), inner),
    max_leaves=8,
)


@given(VALUES)
def test_iterators_are_written_as_arrays(value):
    def lazy(value):
        if isinstance(value, dict):
            return {key: lazy(item) for key, item in value.items()}
        return map(lazy, value) if isinstance(value, list) else value

    assert json.loads(whole({"value": lazy(value)})) == {"value": value}


def test_a_block_is_written_before_the_rest_is_made():
    numbers = iter(range(10**6))
    block, more = next(blocks({"choices": iter([{"logprobs": {"content": numbers}}])}))
    assert more
    assert BLOCK <= len(block) < BLOCK + 10
    assert next(numbers) < BLOCK


def test_the_requests_model_picks_an_adapter(model, tmp_path):
    with (
        nopal.load(chatml_file(tmp_path / "other.gguf", layers=1), threads=1) as other,
        serving(model, {"org/poet": other}) as server,
        server.client() as client,
    ):
        cards = [(card.id, card.parent) for card in client.models.list()]
        assert cards == [("tiny", None), ("org/poet", "tiny")]
        options = {"messages": user("Hi"), "seed": 1, "max_tokens": 8}
        texts = {"tiny": model.chat(**options).text, "org/poet": other.chat(**options).text}
        assert texts["tiny"] != texts["org/poet"]
        for asked, name in [("tiny", "tiny"), ("org/poet", "org/poet"), ("", "tiny")]:
            got = client.chat.completions.create(model=asked, **options)
            assert (got.model, got.choices[0].message.content) == (name, texts[name])
        vector = client.embeddings.create(model="org/poet", input="Hi").data[0].embedding
        assert vector == other.embed("Hi").tolist()
        with pytest.raises(openai.NotFoundError, match="the models are tiny, org/poet"):
            client.chat.completions.create(model="poet", **options)
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("poet")


def adapters(*given):
    flags = [part for text in given for part in ("--lora", text)]
    return serve.make_context("serve", ["m.gguf", *flags]).params["adapters"]


def test_adapters_are_named_by_the_flag_or_their_stems(tmp_path):
    (folder := tmp_path / "lr=1e-4").mkdir()
    assert adapters("a=x/y=1", "out/poet.GGUF", "org/legal-v1.5/", str(folder)) == {
        "a": "x/y=1",
        "poet": "out/poet.GGUF",
        "legal-v1.5": "org/legal-v1.5/",
        "lr=1e-4": str(folder),
    }


@pytest.mark.parametrize(
    ("given", "cause"), [(["a/x", "b/x"], "two adapters"), (["=x"], "neither"), (["x="], "neither")]
)
def test_an_adapter_needs_a_name_of_its_own(given, cause):
    with pytest.raises(click.BadParameter, match=cause):
        adapters(*given)
