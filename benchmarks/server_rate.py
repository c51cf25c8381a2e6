"""Compare the decode rate of streaming through `nopal serve` with that of the library.

Both sides make the same greedy reply, and are timed from its first piece to its last.
"""

import argparse
import http.client
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from json import dumps

import nopal

PROMPT = " ".join(map(str, range(1, 20)))  # a model goes on counting, and emits no end token


def seconds(pieces: Iterable[object]) -> tuple[int, float]:
    times = [time.perf_counter() for _ in pieces]
    return len(times), times[-1] - times[0]


def through_library(model: nopal.Model, tokens: int) -> tuple[int, float]:
    return seconds(model.generate(PROMPT, max_tokens=tokens, temperature=0, stream=True))


def through_server(port: int, tokens: int) -> tuple[int, float]:
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "stream": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(response.read().decode())
        return seconds(line for line in response if b'"finish_reason":null' in line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2")
    parser.add_argument("-n", "--tokens", type=int, default=256)
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with nopal.load(args.model, threads=args.threads) as model:
        command = [sys.executable, "-c", "from nopal.cli import main; main()", "serve"]
        command += [str(model.path), "--port", "0", "-t", str(model.threads)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr is not None
                if not (address := re.search(r":(\d+)/v1", line := server.stderr.readline())):
                    sys.exit(line)
                rates = []
                for _ in range(args.rounds + 1):  # the first only warms both up
                    count, direct = through_library(model, args.tokens)
                    served_count, served = through_server(int(address[1]), args.tokens)
                    if count != served_count or count < 2:
                        sys.exit(f"cannot compare replies of {count} and {served_count} pieces")
                    rates.append(((count - 1) / direct, (count - 1) / served, direct / served))
            finally:
                server.terminate()
    library, streamed, ratios = zip(*rates[1:], strict=True)
    print(f"library  {statistics.median(library):7.1f} tokens/s")
    print(f"server   {statistics.median(streamed):7.1f} tokens/s")
    print(f"ratio    {statistics.median(ratios):7.1%}  ({min(ratios):.1%} to {max(ratios):.1%})")


if __name__ == "__main__":
    main()
