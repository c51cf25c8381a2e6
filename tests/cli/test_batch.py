import json
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from commands import PATIENCE, Terminal, failure, invoke, output, parrot_file
from nopal.cli import inputs
from nopal.cli.batch.weights import fingerprint
from nopal.convert.atomic import appending
from scripted import user

CHAT = "/v1/chat/completions"
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n \t\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
}


def request(id, url=CHAT, **body):
    body = body or {"messages": user(f"{id} é\u2028世"), "max_tokens": 4, "seed": 1}
    row = {"custom_id": id, "method": "POST", "url": url, "body": {"model": "any"} | body}
    return json.dumps(row, ensure_ascii=False) + "\n"


def rows(text):
    return list(map(json.loads, text.splitlines()))


def gist(results):
    """Each row's id, custom_id, error and choices: all but times and random ids."""
    return sorted(
        (row["id"], row["custom_id"], row["error"] or row["response"]["body"]["choices"])
        for row in results
    )


class Job:
    def __init__(self, folder, model):
        self.source, self.out = folder / "in é.jsonl", folder / "out.jsonl"
        self.command = ["batch", model, "-i", self.source, "-o", self.out, "-t", "1"]

    def run(self, data=None, status=0):
        if data is not None:
            self.source.write_bytes(data.encode() if isinstance(data, str) else data)
        done = invoke(*self.command)
        assert (done.exit_code, done.stdout) == (status, ""), done.stderr
        return rows(self.out.read_text())


@pytest.fixture
def job(tmp_path, path):
    return Job(tmp_path, path)


def test_each_row_equals_the_librarys_call_with_its_own_options(job, model):
    chats = {f"c{n}": {"max_tokens": 3 + n, "seed": n, "temperature": n / 8} for n in range(20)}
    text = "".join(request(id, messages=user(id), **options) for id, options in chats.items())
    text += request("t", "/v1/completions", prompt="Hello", max_tokens=5, seed=2)
    text += request("e", "/v1/embeddings", input="Hello")
    results = job.run(text)
    assert {(r["response"]["status_code"], r["error"]) for r in results} == {(200, None)}
    bodies = {row["custom_id"]: row["response"]["body"] for row in results}
    assert len(bodies) == len({row["id"] for row in results}) == len(results) == 22
    for id, options in chats.items():
        assert (
            bodies[id]["choices"][0]["message"]["content"] == model.chat(user(id), **options).text
        )
    assert bodies["t"]["choices"][0]["text"] == model.generate("Hello", max_tokens=5, seed=2).text
    assert (np.float32(bodies["e"]["data"][0]["embedding"]) == model.embed("Hello")).all()


def test_rows_share_a_prefix_unless_the_cache_is_off(path):
    text = "".join(request(id, messages=user("x" * 300 + id), max_tokens=1) for id in "ab")

    def cached(size):
        command = ("batch", path, "-i", "-", "-o", "-", "--parallel", 1, "--prefix-cache", size)
        usage = rows(output(*command, input=text))[1]["response"]["body"]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached("64MiB") > 200
    assert cached("0") == 0


def test_a_bad_row_gets_an_error_row_once_and_the_rest_go_on(job, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BYTES", 1 << 20)
    bad = [
        (None, "request 2 is not valid JSON", b"{oops\n"),
        (None, "request 3 is not valid JSON", b"{oops\n"),
        (None, "request 4 must be a JSON object", b"[1]\n"),
        (None, "request 5 must be a JSON object", b'{"custom_id": {}}\n'),
        (None, "request 6 repeats the custom_id 'first'", request("first").encode()),
        (None, "nested too deeply", b"[" * 100_000 + b"\n"),
        (None, "larger than the limit", request("x" * (2 << 20)).encode()),
        ("latin", "not UTF-8", request("latin").encode("latin-1", "ignore")),
        ("get", "must be POST", request("get").replace("POST", "GET").encode()),
        ("bare", "no url and no body", b'{"custom_id": "bare"}\n'),
        ("\ud800", "no url", b'{"custom_id": "\\ud800"}\n'),
        ("url", "url must be one of", request("url", "/v1/images").encode()),
        ("top", "top_p", request("top", messages=user("a"), top_p=7).encode()),
        ("long", "context holds", request("long", messages=user("x" * 2000)).encode()),
    ]
    data = b"".join([request("first").encode(), *(line for *_, line in bad), request(7).encode()])
    results = job.run(data)
    assert len(results) == len(bad) + 2
    assert {row["custom_id"] for row in results if row["error"] is None} == {"first", 7}
    for id, cause, _ in bad:
        (row,) = (r for r in results if r["custom_id"] == id and cause in r["error"]["message"])
    assert row["response"]["status_code"] == 400
    assert row["error"]["code"] == "context_length_exceeded"
    assert invoke(*job.command).stderr.endswith(f"2 answered, {len(bad)} failed\n")
    assert sorted(map(json.dumps, job.run())) == sorted(map(json.dumps, results))


def test_no_depth_of_nesting_ends_the_job(job):
    depths = range(sys.getrecursionlimit() - 150, sys.getrecursionlimit())
    lines = (request(str(n), messages="@").replace('"@"', "[" * n + "]" * n) for n in depths)
    assert [bool(row["error"]) for row in job.run("".join(lines), 1)] == [True] * 150


@pytest.mark.parametrize("form", SAVED_AS)
def test_how_the_file_was_saved_changes_nothing(job, path, form):
    text = request("a") + "oops\n" + request("é")
    clean = rows(output("batch", path, "-i", "-", "-o", "-", "-t", 1, input=text))
    assert [row["error"] for row in clean].count(None) == 2
    assert gist(job.run(SAVED_AS[form](text))) == gist(clean)


def test_an_output_that_ends_anywhere_is_finished(job):
    whole = gist(job.run(request("a") + "oops\n" + request("é")))
    data = job.out.read_bytes()
    first = data.index(b"\n")
    for end in (0, 1, first - 1, first, first + 1, data.index("é".encode()) + 1, len(data) - 1):
        job.out.write_bytes(data[:end])
        assert gist(job.run()) == whole
        lines = data[: data.rfind(b"\n", 0, end) + 1].splitlines(keepends=True)
        kept = b"".join(line for line in lines if b'"error": null' in line)
        assert job.out.read_bytes().startswith(kept)


@pytest.mark.posix
@pytest.mark.parametrize(("stop", "status"), [(9, -9), (signal.SIGINT, 130)])
def test_a_stopped_job_is_finished_by_the_same_command(tmp_path, stop, status):
    job = Job(tmp_path, parrot_file(tmp_path / "m.gguf", "la", forever=True, context=1 << 20))
    quick = "".join(request(str(n)) for n in range(30))
    job.source.write_text(request("slow", messages=user("a")) + quick)
    with Terminal(*job.command) as screen:
        screen.until("30/31")  # the endless row holds up no other
        screen.process.send_signal(stop)
        assert screen.process.wait(PATIENCE) == status
    before = job.out.read_bytes()
    assert output(*job.command, "-c", 64) == ""
    assert job.out.read_bytes().startswith(before)
    results = rows(job.out.read_text())
    assert sorted(row["custom_id"] for row in results) == sorted([*map(str, range(30)), "slow"])
    assert {row["error"] for row in results} == {None}


def test_a_file_that_is_not_this_jobs_output_is_left_alone(job, tmp_path):
    job.run(request("a"))
    before = job.out.read_bytes()
    other = parrot_file(tmp_path / "other.gguf", "la")
    assert "from another model" in failure("batch", other, *job.command[2:])
    job.source.write_text(request("a", messages=user("changed")))
    assert "custom_id 'a' from another request" in failure(*job.command)
    with appending(job.out):
        assert "another job is writing" in failure(*job.command)
    assert job.out.read_bytes() == before
    theirs = {"id": "batch_req_" + "a" * 32, "custom_id": "a", "error": {"code": "expired"}}
    foreign = ("my notes", '{"my": "settings"}', "{draft: 1}", '{"id": 4', "\0\0", "{\n}")
    for text in (*foreign, request("a"), request("a")[:-9], json.dumps(theirs)):
        job.out.write_text(text)
        assert "line 1 is not a result" in failure(*job.command)
        assert job.out.read_text() == text
    assert "is the input" in failure(*job.command, "-o", job.source)
    assert "cannot write" in failure(*job.command, "-o", tmp_path)
    assert "cannot read" in failure(*job.command, "-i", tmp_path / "absent", "-o", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_memory_does_not_grow_with_the_file(job):
    def peak(count):
        job.out.unlink(missing_ok=True)
        job.source.write_text("".join(f'{{"custom_id": "{n:05000}"}}\n' for n in range(count)))
        tracemalloc.start()
        try:
            failure(*job.command)
            failure(*job.command)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(1000) - peak(50) < 5000 * 1000 / 4


def test_no_web_framework_is_needed(job):
    job.source.write_text(request("a"))
    absent = "dict.fromkeys(['starlette', 'uvicorn', 'llguidance'])"
    code = f"import sys; sys.modules |= {absent}; from nopal.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, *job.command], check=True, timeout=PATIENCE)
    assert [row["error"] for row in rows(job.out.read_text())] == [None]


def test_other_weights_under_the_same_name_are_refused(tmp_path, path):
    (copy := tmp_path / "m.gguf").write_bytes(data := path.read_bytes())
    job = Job(tmp_path, copy)
    before = job.run(request("a"))
    copy.write_bytes(data[:-1000] + bytes([data[-1000] ^ 1]) + data[-999:])
    for text in (request("a") + request("b"), request("b")):
        job.source.write_text(text)
        assert "its weights or its adapter differ" in failure(*job.command)
    assert rows(job.out.read_text()) == before


def test_an_adapter_is_known_by_its_contents(tmp_path, path):
    def of(weights, config="{}"):
        (tmp_path / "adapter_model.safetensors").write_text(weights)
        (tmp_path / "adapter_config.json").write_text(config)
        return fingerprint(path, tmp_path)

    assert len({fingerprint(path, None), of("a"), of("b"), of("a", '{"r": 2}'), of("a")}) == 4


@pytest.mark.posix
def test_an_output_of_the_first_release_is_finished(job, tmp_path, path):
    """This row is as 0.1.0 wrote it, less most of its body."""
    (link := tmp_path / "m.gguf").symlink_to(path)
    job.command[1] = link
    old = (
        '{"id": "batch_req_028e64bdd4dbe5dd0f731d4671a7efe5", "custom_id": "a", "response": '
        '{"status_code": 200, "request_id": "req_028e64bdd4dbe5dd0f731d4671a7efe5", "body": {}}, '
        '"error": null}\n'
    )
    job.out.write_text(old)
    assert [row["custom_id"] for row in job.run(request("a") + request("b"))] == ["a", "b"]
    assert job.out.read_text().startswith(old)


@pytest.mark.posix
def test_a_failed_row_runs_again_once_it_is_mended(job, tmp_path):
    job.out.symlink_to(real := tmp_path / "real.jsonl")
    bad = request("b", messages=user("a"), max_tokens="many") + "oops\n"
    assert len(job.run(bad, status=1)) == 2
    (good,) = (row for row in job.run(request("a") + bad) if row["error"] is None)
    real.chmod(0o600)
    results = job.run(request("a") + request("b") + request("c"))
    assert sorted((r["custom_id"], r["error"]) for r in results) == [(id, None) for id in "abc"]
    assert (results[0], job.out.is_symlink(), real.stat().st_mode & 0o777) == (good, True, 0o600)


def test_a_row_that_failed_for_an_option_runs_again(job):
    job.source.write_text(request("a"))
    assert "every request failed; the last: " in failure(*job.command, "-c", 8)
    assert [row["error"] for row in job.run()] == [None]


@pytest.mark.parametrize("form", sorted(SAVED_AS.keys() - {"joined files"}))
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_taken_as_lines_are(job, form, indent):
    lines = request("a") + request("é", messages=user("x" * 99_000)) + request("b") + "7\n"
    clean = gist(row | {"custom_id": str(row["custom_id"])} for row in job.run(lines))
    job.out.unlink()
    array = json.dumps([*map(json.loads, lines.split("\n")[:-1])], indent=indent)
    results = job.run(SAVED_AS[form](array + "\n"))
    assert gist(row | {"custom_id": str(row["custom_id"])} for row in results) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[{}, {", "request 2 is not valid"),
        ("[{} {}]", "Expecting ','"),
        ("[{}]\n[]", "more after"),
    ],
)
def test_a_broken_array_is_refused_whole(job, text, cause):
    job.source.write_text(text)
    assert cause in failure(*job.command)
    assert not job.out.exists()


def test_a_whole_number_may_be_written_with_a_point(job):
    (row,) = job.run(request(4.0, messages=user("a"), max_tokens=4.0, n=2.0, seed=1.0, top_k=9.0))
    assert (repr(row["custom_id"]), len(row["response"]["body"]["choices"])) == ("4", 2)


def test_a_row_with_no_content_is_refused(job):
    empty = (None, "", " \n", [], [{"type": "text", "text": ""}])
    text = "".join(request(n, messages=user(content)) for n, content in enumerate(empty))
    text += request("p", "/v1/completions", prompt="") + request("r", "/v1/responses", input=" ")
    text += request("e", "/v1/embeddings", input=["a", ""])
    assert ["has no content" in row["error"]["message"] for row in job.run(text, 1)] == [True] * 8


def test_a_row_can_keep_its_cache_apart(path):
    extras = [{"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}]
    extras += [{"cache_prompt": False}, {}, {"cache_prompt": False}]
    body = {"messages": user("x" * 300), "max_tokens": 1}
    text = "".join(request(n, **body, **extra) for n, extra in enumerate(extras))
    results = rows(output("batch", path, "-i", "-", "-o", "-", "--parallel", 1, input=text))
    details = (row["response"]["body"]["usage"]["prompt_tokens_details"] for row in results)
    assert [n for n, each in enumerate(details) if each["cached_tokens"]] == [2]
