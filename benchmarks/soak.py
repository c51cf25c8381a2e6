"""Soak `nopal serve` on loopback with mixed requests, disconnects, stalls and adapters.

Every reply that finishes must equal its solo run in the library, log-probabilities included, and
the server's memory must stay flat. Flags after `--` go to the server. Linux only.
"""

import argparse
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nopal

Json = dict[str, Any]

WORDS = ("the", "tide", "harbour", "rose", "at", "noon", "and", "seven", "boats", "left", "café")
SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Vigo", "Oslo"]}, "boats": {"type": "integer"}},
    "required": ["port", "boats"],
}


@dataclass(frozen=True)
class Case:
    """`read` takes the events of a stream, or a list of the one body, to what `solo` should be."""

    path: str
    body: Json
    solo: Any
    read: Callable[[list[Json]], Any]
    status: int = 200


def prose(rng: random.Random) -> str:
    """One of a few openings, so that prefixes are shared, and then words of its own."""
    opening = random.Random(rng.randrange(4)).choices(WORDS, k=rng.choice([0, 20, 80]))
    return " ".join(opening + rng.choices(WORDS, k=rng.randint(1, 40)))


def sampling(rng: random.Random) -> Json:
    return {
        "max_tokens": rng.choice([1, 8, 24, 64]),
        "temperature": rng.choice([0, 0.8]),
        "repeat_penalty": rng.choice([1, 1.2]),
    }


def choices(events: list[Json]) -> list[tuple[str, list[float]]]:
    """The text and log-probabilities of each choice, whole or in chunks, of either route."""
    found: dict[int, tuple[str, list[float]]] = {}
    for choice in (choice for event in events for choice in event["choices"]):
        said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        listed = choice["logprobs"] or {"content": []}
        scores = listed.get("token_logprobs") or [e["logprob"] for e in listed.get("content", [])]
        text, earlier = found.get(choice["index"], ("", []))
        found[choice["index"]] = text + (said.get("content") or ""), earlier + scores
    return [found[index] for index in range(len(found))]


def summary(reply: nopal.Reply) -> tuple[str, list[float]]:
    return reply.text, [entry.logprob for entry in reply.logprobs or ()]


def chat(model: nopal.Model, rng: random.Random) -> Case:
    messages, options = [{"role": "user", "content": prose(rng)}], sampling(rng)
    if rng.random() < 0.3:
        options["response_format"] = {"type": "json_schema", "schema": SCHEMA}
    n, seed = rng.choice([1, 1, 3]), rng.randrange(1000)
    solo = [summary(model.chat(messages, seed=seed + i, logprobs=0, **options)) for i in range(n)]
    body = {"messages": messages, "n": n, "seed": seed, "logprobs": True, **options}
    return Case("chat/completions", body | {"stream": rng.random() < 0.5}, solo, choices)


def completion(model: nopal.Model, rng: random.Random) -> Case:
    prompts = [prose(rng) for _ in range(rng.randint(1, 3))]
    options = sampling(rng) | {"seed": rng.randrange(1000), "logprobs": 20}
    solo = [summary(model.generate(prompt, **options)) for prompt in prompts]
    body = {"prompt": prompts, "stream": rng.random() < 0.5, **options}
    return Case("completions", body, solo, choices)


def echo(model: nopal.Model, rng: random.Random) -> Case:
    ids = model.tokenizer.encode(prose(rng) + " rose")
    (score,) = model.score(ids[:1], [ids[1:]])
    body = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 0}
    return Case("completions", body, [None, *score.logprobs], lambda got: choices(got)[0][1])


def response(model: nopal.Model, rng: random.Random) -> Case:
    def read(events: list[Json]) -> str:
        output = events[-1].get("response", events[-1])["output"]
        return "".join(item["content"][0]["text"] for item in output if item["type"] == "message")

    text, options = prose(rng), sampling(rng) | {"seed": rng.randrange(1000)}
    solo = model.chat([{"role": "user", "content": text}], **options).text
    return Case("responses", {"input": text, "stream": rng.random() < 0.5, **options}, solo, read)


def embedding(model: nopal.Model, rng: random.Random) -> Case:
    texts = [prose(rng) for _ in range(rng.randint(1, 4))]
    solo = [model.embed(text).tolist() for text in texts]
    return Case(
        "embeddings",
        {"model": model.path.name, "input": texts},
        solo,
        lambda got: [e["embedding"] for e in got[0]["data"]],
    )


def refused(model: nopal.Model, rng: random.Random) -> Case:
    body = {"prompt": [prose(rng), [0] * (model.context + 1)]}
    return Case("completions", body, "prompt[1]", lambda got: got[0]["error"]["param"], 400)


KINDS = (chat, chat, chat, completion, echo, response, embedding, refused)


def solo_runs(args: argparse.Namespace, adapters: dict[str, str]) -> tuple[Path, list[Case]]:
    rng, cases = random.Random(args.seed), []
    with nopal.load(args.model, threads=args.threads, draft=None, prefix_cache=0) as base:
        models = {"": base} | {name: base.with_lora(path) for name, path in adapters.items()}
        for index in range(args.cases // len(models)):
            seed = rng.random()
            for name, model in models.items():  # the same prompts, whose prefixes must not mix
                cases.append(KINDS[index % len(KINDS)](model, random.Random(seed)))
                cases[-1].body["model"] = name
        return base.path, cases


def attempt(port: int, case: Case, rng: random.Random) -> str:
    """What became of one request."""
    data, fate = json.dumps(case.body).encode(), rng.random()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        sent = data[:-1] if fate < 0.03 else data
        connection.request("POST", f"/v1/{case.path}", sent, {"Content-Length": str(len(data))})
        if fate < 0.12:
            time.sleep(rng.random() / 4)
            return "left early"
        reply = connection.getresponse()
        if fate < 0.2:
            reply.read(rng.randint(1, 2000))
            return "left while reading"
        if fate < 0.23:
            time.sleep(2)
        text = reply.read().decode()
    events = [json.loads(e) for e in re.findall(r"(?m)^(?:data: )?(\{.*)$", text)]
    failed = reply.status != case.status or (reply.status == 200 and events[-1].get("error"))
    if failed or case.read(events) != case.solo:
        print(f"{case.path} {data.decode():.600}\n  gave {text[-600:]}\n  not {case.solo!r:.600}")
        return "DIFFERENT"
    return "equal"


def client(port: int, cases: list[Case], seed: int, end: float) -> Counter[str]:
    rng, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        outcomes[attempt(port, rng.choice(cases), rng)] += 1
    return outcomes


@contextmanager
def server(command: list[str], faults: list[str]) -> Iterator[tuple[int, int]]:
    """The port and the process id. The server must log nothing more, and exit cleanly."""
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (address := re.search(r":(\d+)/v1\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield int(address[1]), process.pid
        finally:
            process.terminate()
        if (status := process.wait(60)) or log.read_text()[address.end() :]:
            faults.append(f"the server exited with {status}, and logged:\n{log.read_text()}")


def load_of(port: int) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/health")
        health = json.load(connection.getresponse())
    return int(health["running"] + health["waiting"])


def resident_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--cases", type=int, default=96, help="different requests to draw from")
    parser.add_argument("--lora", action="append", default=[], metavar="PATH")
    parser.add_argument("--growth", type=float, default=32, metavar="MIB", help="allowed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-t", "--threads", type=int)
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:cut]), sys.argv[cut + 1 :]
    adapters = {f"adapter{index}": path for index, path in enumerate(args.lora)}
    path, cases = solo_runs(args, adapters)
    command = [sys.executable, "-m", "nopal", "serve", str(path), "--port", "0", "-q", *flags]
    command += [f"--lora={name}={adapter}" for name, adapter in adapters.items()]
    command += ["-t", str(args.threads)] if args.threads else []

    faults: list[str] = []
    memory, waits = [], []
    with server(command, faults) as (port, pid), ThreadPoolExecutor(args.clients) as pool:
        load_of(port)
        end = time.monotonic() + args.minutes * 60
        clients = [
            pool.submit(client, port, cases, args.seed + n, end) for n in range(args.clients)
        ]
        while (start := time.monotonic()) < end:
            load_of(port)
            waits.append(time.monotonic() - start)
            memory.append(resident_mib(pid))
            time.sleep(0.2)
        outcomes = sum((each.result() for each in clients), Counter[str]())
        time.sleep(1)
        if left := load_of(port):
            faults.append(f"{left} requests remain after their clients have gone")

    # The first half fills the caches.
    quarter = len(memory) // 4
    quarters = [statistics.median(memory[n * quarter : (n + 1) * quarter]) for n in range(4)]
    print("requests  " + ", ".join(f"{count} {fate}" for fate, count in outcomes.most_common()))
    print("memory    " + ", ".join(f"{mib:.0f}" for mib in quarters) + " MiB, by quarter")
    print(f"/health   {statistics.median(waits) * 1000:.0f} ms, at worst {max(waits) * 1000:.0f}")
    if outcomes["DIFFERENT"] or not outcomes["equal"]:
        faults.append("not every reply equals its solo run")
    if quarters[3] - quarters[2] > args.growth:
        faults.append("memory is still growing")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
