"""The command line and each API give the library's reply, and the server opens nothing."""

import json

import pytest

import nopal
from commands import Terminal, failure, output, parsed
from seeing import asking, data_url, picture
from served import serving

CAT, DOG = picture(90, 70), picture(90, 70, 1)
URL, TEXT = data_url(CAT), "what is it?"
DATA = URL.partition(",")[2]
PART = {"type": "image_url", "image_url": {"url": URL, "detail": "high"}}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
INPUT = {"type": "input_image", "image_url": URL}


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": TEXT}]}]


@pytest.fixture(scope="module")
def model(converted):
    with nopal.load(converted("qwen3_5")) as model:
        yield model


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server


def test_the_command_takes_several_images(model, tmp_path):
    CAT.save(cat := tmp_path / "a cat.png")
    DOG.save(dog := tmp_path / "DOG.BMP")
    command = ("run", model.path, TEXT, "-n", 8, "--temperature", 0)
    expected = model.chat(asking(CAT, DOG), max_tokens=8, temperature=0)
    assert parsed(*command, "--image", cat, "--image", dog)["tokens"] == expected.tokens
    (tmp_path / "chat.json").write_text(json.dumps(asking(str(cat), str(dog))))
    again = parsed(*command[:2], *command[3:], "--messages", tmp_path / "chat.json")
    assert again["tokens"] == expected.tokens
    assert "No such file" in failure(*command, "--image", tmp_path / "none.png")
    assert "chat.json is damaged, or is not an image" in failure(
        *command, "--image", tmp_path / "chat.json"
    )
    assert "--image needs the chat template" in failure(*command, "--image", cat, "--raw")


def test_a_chat_on_a_terminal_is_shown_an_image(model, tmp_path):
    CAT.save(tmp_path / "cat.png")
    with Terminal("run", model.path, "-n", 1) as terminal:
        terminal.until(">>> ")
        assert "Error" in terminal.say(f"/image {tmp_path / 'none.png'}")
        terminal.say(f"/image {tmp_path / 'cat.png'}")
        assert f"prefill {len(model.chat_tokens(asking(CAT)))} tokens" in terminal.say(TEXT)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": user(PART), "max_tokens": 8}),
        ("/v1/messages", {"messages": user(BLOCK), "max_tokens": 8}),
        (
            "/v1/responses",
            {
                "input": [
                    {"role": "user", "content": [INPUT, {"type": "input_text", "text": TEXT}]}
                ],
                "max_output_tokens": 8,
            },
        ),
        ("/api/chat", {"messages": [{"role": "user", "content": TEXT, "images": [DATA]}]}),
        ("/api/generate", {"prompt": TEXT, "images": [DATA]}),
    ],
)
def test_each_api_gives_the_librarys_reply(model, server, route, body):
    cat, dog = (model.chat(asking(each), max_tokens=8, temperature=0).text for each in (CAT, DOG))
    greedy = (
        {"options": {"temperature": 0, "num_predict": 8}} if "api" in route else {"temperature": 0}
    )
    status, answer = server.ask("POST", route, {"model": "tiny", "stream": False} | body | greedy)
    assert status == 200
    assert json.dumps(cat) in json.dumps(answer) and cat != dog


def test_a_tools_result_may_hold_an_image(model, server):
    def counts(route, key, asked, result):
        bodies = ({key: [{"role": "user", "content": "Look"}, asked, result(p)]} for p in (0, 1))
        limit = {"max_output_tokens" if key == "input" else "max_tokens": 1, "cache_prompt": False}
        answers = [
            server.ask("POST", route, {"model": "tiny"} | body | limit)[1] for body in bodies
        ]
        return answers[1]["usage"]["input_tokens"] - answers[0]["usage"]["input_tokens"]

    rows = model.chat_tokens(asking(CAT)).count(340)
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a"}
    assert (
        counts("/v1/responses", "input", call, lambda n: result | {"output": [INPUT] * n}) >= rows
    )
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}],
    }
    block = {"type": "tool_result", "tool_use_id": "a"}
    assert (
        counts(
            "/v1/messages",
            "messages",
            use,
            lambda n: {"role": "user", "content": [block | {"content": [BLOCK] * n}]},
        )
        >= rows
    )


def test_the_server_and_a_batch_open_no_path_and_fetch_no_address(model, server, tmp_path):
    CAT.save(path := tmp_path / "cat.png")
    for source in (str(path), path.as_uri(), f"{server.url}/cat.png"):
        for part in (
            {"type": "image", "image": source},
            {"type": "image", "image": {"url": source}},
            {"type": "image_url", "image_url": {"url": source}},
        ):
            status, answer = server.ask("POST", "/v1/chat/completions", {"messages": user(part)})
            assert (status, "data: URL" in answer["error"]["message"]) == (400, True)
    bodies = [{"messages": each, "max_tokens": 1} for each in (asking(str(path)), user(PART))]
    rows = (
        json.dumps({"custom_id": n + 1, "url": "/v1/chat/completions", "body": b})
        for n, b in enumerate(bodies)
    )
    results = map(
        json.loads,
        output("batch", model.path, "-i", "-", "-o", "-", input="\n".join(rows)).splitlines(),
    )
    assert {row["custom_id"]: row["response"]["status_code"] for row in results} == {1: 400, 2: 200}


def test_openais_part_is_never_a_path_in_the_library_either(model, tmp_path):
    CAT.save(path := tmp_path / "cat.png")
    with pytest.raises(nopal.InputError, match="not a data: URL"):
        model.chat(user({"type": "image_url", "image_url": {"url": str(path)}}))


def test_ollamas_clients_are_told_that_it_sees(server):
    assert "vision" in server.ask("POST", "/api/show", {"model": "tiny"})[1]["capabilities"]


@pytest.mark.real_weights
def test_smolvlm_reads_a_word_and_answers_text_alone():
    from PIL import Image, ImageDraw, ImageFont

    sign = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(sign).text((40, 50), "NOPAL", "black", ImageFont.load_default(90))
    with nopal.load("smolvlm", image_tokens=64) as model:
        for messages, word in (
            (asking(sign, text="What word is this?"), "nopal"),
            ([{"role": "user", "content": "What is the capital of France?"}], "paris"),
        ):
            assert word in model.chat(messages, temperature=0, max_tokens=16).text.lower()
