import datetime
import decimal
import enum
import json
import re
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import nopal
from scripted import chatml_file, said, user

SHORT = {"type": "string", "maxLength": 3}
A, B = {"properties": {"a": {"const": 1}}}, {"properties": {"b": {"const": 2}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = chatml_file(tmp_path_factory.mktemp("m") / "m.gguf", context=1024, layers=1)
    with nopal.load(path, threads=1) as model:
        yield model


def fitting(schema):
    return {"type": "json_schema", "schema": schema}


def allows(model, schema, value):
    text = json.dumps(value)
    reply = said(model, text.encode(), response_format=fitting(schema), max_tokens=len(text) + 1)
    return reply.text == text


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (A, {"a": 1}, {"a": 1, "c": 1}),
        ({"items": A}, [{"a": 1}], [{"c": 1}]),
        (A | {"required": ["c"]}, {"a": 1, "c": 1}, {"c": 1, "d": 1}),
        (A | {"additionalProperties": SHORT}, {"c": "x"}, {"c": 1}),
        ({"type": "object"}, {"c": 1}, []),
        ({"allOf": [A, B]}, {"a": 1, "b": 2}, {"c": 1}),
        (A | {"anyOf": [B]}, {"a": 1, "b": 2}, {"c": 1}),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, {"a": 1, "b": 2}, {"c": 1}),
        ({"anyOf": [A, B]}, {"b": 2}, {"a": 1, "b": 2}),
        ({"anyOf": [{"not": {}}, SHORT]}, "a", 1),
        ({"format": "date", "pattern": "^2024"}, "2024-01-02", "2024"),
        ({"const": A}, A, {}),
        (
            {"properties": {"format": SHORT, "next": {"$ref": "#"}}},
            {"next": {}},
            {"next": {"c": 1}},
        ),
        ({"type": "string", "format": "colour", "maxLength": 4.0}, "teal", "black"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62), 2**63),
        ({"type": "number", "minimum": 0, "maximum": sys.float_info.max}, 2.5, -1),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, "2000-02-29T23:59:59.5+01:00", "2024-04-31T00:00:00Z"),
        ({"format": "email", "pattern": r"^(?!\.)\S+$"}, "a@b.org", "ab"),
        ({"propertyNames": {"type": "string"}, "additionalProperties": SHORT}, {"k": ""}, {"k": 1}),
        ({"propertyNames": {"enum": ["k"]}}, {"k": 1}, {"j": 1}),
        ({"propertyNames": {"pattern": "^k"}}, {"kk": 1}, {"j": 1}),
        ({"properties": {f"p{n}": SHORT for n in range(500)}}, {"p7": "", "p499": ""}, {"p": ""}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_a_schema_allows(model, schema, allowed, refused):
    jsonschema.validate(allowed, schema)
    assert allows(model, schema, allowed)
    assert not allows(model, schema, refused)


def test_a_small_schema_that_would_grow_huge_is_refused(model):
    schema = {}
    for _ in range(9):
        schema = {"propertyNames": {"enum": list("abcdefghij")}, "additionalProperties": schema}
    with pytest.raises(nopal.InputError, match="too large"):
        model.generate("a", response_format=fitting(schema))


class Colour(enum.StrEnum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Visit(pydantic.BaseModel):
    day: datetime.date
    at: datetime.datetime
    id: pydantic.UUID4
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    tags: Annotated[set[Colour], pydantic.Field(max_length=2)]
    seen: dict[Colour, bool]
    pair: tuple[bool, None]


def test_a_pydantic_class_is_filled_even_by_random_weights(model):
    for seed in range(5):
        reply = model.chat(user("Hi"), response_format=Visit, seed=seed, temperature=3)
        assert isinstance(reply.parsed.id, uuid.UUID)
        assert reply.parsed == Visit.model_validate_json(reply.text)
    assert model.chat(user("Hi"), response_format=Visit, max_tokens=3).parsed is None


def test_a_validator_that_refuses_the_reply_loses_no_text(model):
    class Price(pydantic.BaseModel):
        cost: Annotated[decimal.Decimal, pydantic.AfterValidator(lambda cost: cost or int("none"))]
        file: Path

    text = b'{"cost": 2.5, "file": "a"}'
    assert said(model, text, response_format=Price).parsed.cost == decimal.Decimal("2.5")
    with pytest.warns(nopal.NopalWarning, match="cost"):
        reply = said(model, text.replace(b"2.5", b"0"), response_format=Price)
    assert (reply.parsed, json.loads(reply.text)["cost"]) == (None, 0)


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"type": "regex", "regex": r" [a-c]{2}/\d"}, r" [a-c]{2}/\d"),
        ({"type": "regex", "regex": r"^(yes|no)$"}, r"yes|no"),
        ({"type": "choice", "choices": ['a"/', "é.🦙\n", "\\"]}, r'a"/|é\.🦙\n|\\'),
        ({"type": "choice", "choices": [" a", " b"]}, r" [ab]"),
        ({"type": "grammar", "grammar": '\ufeffroot ::= d "+" d\r\nd ::= [0-9]'}, r"\d\+\d"),
        ({"type": "grammar", "grammar": 'start: "(" D ")"\nD: /[0-9]/'}, r"\(\d\)"),
    ],
)
def test_a_regex_choices_and_grammars_hold(model, shape, pattern):
    for seed in range(4):
        reply = model.chat(user("Hi"), response_format=shape, seed=seed, temperature=9)
        assert re.fullmatch(pattern, reply.text)
        assert (reply.finish_reason, reply.parsed) == ("stop", None)


APART = """
import resource, sys, threading, nopal
model = nopal.load(sys.argv[1], threads=1)

def attempt(shape):
    try:
        model.generate("a", max_tokens=1, response_format=shape)
        print("ran")
    except nopal.NopalError as error:
        print("limit" if "limit" in str(error) else error)

def chains():
    for link in (
        lambda to: to,
        lambda to: {"allOf": [to]},
        lambda to: {"anyOf": [to, {"type": "null"}], "type": "null"},
        lambda to: {"properties": {"a": to}},
        lambda to: {"items": to},
    ):
        for size, group, end in (150, "$defs", {}), (5000, "$defs", {}), (5000, "x", {"$ref": "#"}):
            links = {f"d{n}": link({"$ref": f"#/{group}/d{n + 1}"}) for n in range(size)}
            schema = {group: links | {f"d{size}": end}, "$ref": f"#/{group}/d0"}
            attempt({"type": "json_schema", "schema": schema})

thread = threading.Thread(target=chains)
thread.start(), thread.join()
if sys.platform == "linux":
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (20 << 20),) * 2)
    attempt({"type": "json_object"})
"""


def test_no_chain_of_references_and_no_lack_of_memory_ends_the_process(model):
    printed = subprocess.check_output([sys.executable, "-c", APART, model.path], text=True)
    expected = ["ran", "limit", "limit"] * 5 + ["ran"] * (sys.platform == "linux")
    assert printed.splitlines() == expected


FORKED = """
import faulthandler, os, sys, threading, time, nopal
model = nopal.load(sys.argv[1], threads=1)
shape = {"type": "grammar", "grammar": 'root ::= "a"'}
chat = lambda: model.chat([{"role": "user", "content": "Hi"}], response_format=shape)
first = threading.Thread(target=chat)
first.start()
while first.is_alive() and sys.argv[2] not in sys.modules:
    time.sleep(0)
if not (child := os.fork()):
    faulthandler.dump_traceback_later(60, exit=True)
    os._exit(chat().text != "a")
sys.exit(bool(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("module", ["multiprocessing", "jinja2"])
def test_a_fork_while_another_thread_imports(model, module):
    subprocess.run([sys.executable, "-c", FORKED, model.path, module], check=True)
