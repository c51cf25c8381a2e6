"""Keys, hosts and origins, and what keeps one client's prompts from another."""

from contextlib import closing

import click
import pytest

from nopal.cli.serve import serve
from nopal.server.routes import GET, POST
from served import Steered, generating, serving

ROUTES = [*(("POST", path) for path in POST), *(("GET", path) for path in GET), ("GET", "/none")]
SECRET = "You answer for the harbour office, briefly and politely. " * 4


def status(server, method, path, body=None, **headers):
    with closing(server.send(method, path, body, **headers)) as connection:
        return connection.getresponse().status


def keys(*flags):
    return serve.make_context("serve", [*flags]).params["api_keys"]


def test_every_route_checks_the_key_the_host_the_origin_and_the_size(model):
    with serving(model, api_keys=["first", "second"], max_body=100) as server:
        key = {"x_api_key": "second"}
        for route in ROUTES:
            assert status(server, *route, {}) == 401
            assert status(server, *route, {}, x_api_key="", authorization="Bearer ") == 401
            assert status(server, *route, {}, host="pages.example", **key) == 403
            assert status(server, *route, {}, origin="http://pages.example", **key) == 403
            assert status(server, *route, b" " * 101, **key) in (413, 404)
        for headers in (key, {"authorization": "Bearer first"}, {"authorization": "bearer second"}):
            assert status(server, "GET", "/api/tags", **headers) == 200


def test_every_key_counts_and_none_may_be_empty(monkeypatch):
    monkeypatch.delenv("NOPAL_API_KEY", raising=False)
    assert (keys(), keys("--api-key", "a", "--api-key", "b")) == ([], ["a", "b"])
    with pytest.raises(click.BadParameter, match="a key is empty"):
        keys("--api-key", "a", "--api-key", "")
    monkeypatch.setenv("NOPAL_API_KEY", "a b\r\n")
    assert keys() == ["a", "b"]
    for blank in ("", " "):
        monkeypatch.setenv("NOPAL_API_KEY", blank)
        with pytest.raises(click.BadParameter, match="NOPAL_API_KEY is empty"):
            keys()


def test_only_a_local_host_is_answered(model):
    local = ["localhost:80", "LOCALHOST.", "[::1]:8080", "0.0.0.0", "192.168.1.9:1", "a.localhost"]
    local += ["mac.local", "host.docker.internal:8080", "llm.example:443"]
    foreign = ["pages.example", "localhost.example", "127.0.0.1.example", "8.8.8.8", "xlocal"]
    foreign += ["localhost:1@pages.example", "a.llm.example"]
    with serving(model, hosts=["LLM.example"]) as server:
        got = {host: status(server, "GET", "/health", host=host) for host in local + foreign}
    assert got == dict.fromkeys(local, 200) | dict.fromkeys(foreign, 403)


def test_the_servers_own_page_may_call_it_but_not_one_that_borrows_its_address(model):
    with serving(model, check_host=False) as server:
        assert status(server, "GET", "/api/tags", origin=server.url) == 200
        assert status(server, "GET", "/api/tags", origin="http://127.0.0.1:1") == 403
        assert status(server, "GET", "/api/tags", host="llm.example") == 200
        rebound = {"host": "pages.example", "origin": "http://pages.example"}
        assert status(server, "GET", "/api/tags", **rebound) == 403


@pytest.mark.parametrize("path", generating(""))
def test_each_key_and_each_salt_has_a_cache_of_its_own(model, path):
    steered = Steered(model)
    with serving(steered, api_keys=["a", "b"]) as server:

        def cached(key, **fields):
            body = generating(path + SECRET)[path] | fields
            assert server.ask("POST", path, body, x_api_key=key)[0] == 200
            return steered.streams[-1].reply.stats.cached_tokens

        assert cached("a", cache_prompt=False) == 0
        apart = [("a", None), ("b", None), ("a", "b"), ("b", "a"), ("b", "b"), ("a", "null")]
        assert [cached(key, cache_salt=salt) for key, salt in apart] == [0] * len(apart)
        assert all(cached(key, cache_salt=salt) > 100 for key, salt in apart)
        assert cached("a", cache_prompt=False) == 0


def test_scoring_an_echo_leaves_nothing_for_another_salt(call):
    def cached(text, **fields):
        got = call("completions", prompt=text + SECRET, max_tokens=1, **fields)
        return got["usage"]["prompt_tokens_details"]["cached_tokens"]

    for text, fields in [("1", {"cache_salt": "a"}), ("2", {"cache_prompt": False})]:
        cached(text, echo=True, logprobs=1, **fields)
        assert cached(text) == 0
