"""The real LangChain client, against a server on loopback."""

from typing import Literal

import openai
import pydantic
import pytest
import tiktoken
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from scripted import saying, user


class Weather(pydantic.BaseModel):
    """Look up the weather."""

    city: Literal["Oslo", "Zürich"]


@pytest.fixture
def address(server, monkeypatch):
    """tiktoken would download its vocabulary, so it gets one of bytes, with ids as large."""
    ranks = {bytes([byte]): 90_000 + byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    for name in ("get_encoding", "encoding_for_model"):
        monkeypatch.setattr(tiktoken, name, lambda _: encoding)
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    with openai.DefaultHttpxClient(trust_env=False) as http:
        url = f"http://127.0.0.1:{server.port}/v1"
        yield {"base_url": url, "api_key": "none", "max_retries": 0, "http_client": http}


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def llm(address, request):
    return ChatOpenAI(model="m", use_responses_api=request.param, stream_usage=True, **address)


def test_invoke_and_stream(model, llm, steer):
    steer(lambda: saying(model, "Olá!"))
    first, *others = llm.stream("Hi")
    for message in (llm.invoke("Hi"), sum(others, first)):
        assert message.text == "Olá!"
        assert message.usage_metadata["input_tokens"] == len(model.chat_tokens(user("Hi")))


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(llm, method):
    assert isinstance(llm.with_structured_output(Weather, method=method).invoke("Hi"), Weather)


def test_a_round_of_tools(model, llm, steer):
    asked = llm.bind_tools([Weather], tool_choice="any", parallel_tool_calls=False).invoke("Hi")
    (call,) = asked.tool_calls
    assert (call["name"], [*call["args"]]) == ("Weather", ["city"])
    steer(lambda: saying(model, "Sunny."))
    result = {"role": "tool", "tool_call_id": call["id"], "content": "sun"}
    assert llm.invoke([*user("Hi"), asked, result]).text == "Sunny."


def test_embeddings_name_the_setting_to_change_and_then_work(model, address):
    texts = ["Hi", "Hello world"]
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(model="tiny", **address).embed_documents(texts)
    embeddings = OpenAIEmbeddings(model="tiny", check_embedding_ctx_length=False, **address)
    assert embeddings.embed_documents(texts) == model.embed(texts).tolist()
