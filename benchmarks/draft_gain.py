"""What speculation gains on a real model, and that it changes no token.

draft_gain.py HuggingFaceTB/SmolLM2-1.7B-Instruct [--draft smollm2] [--min edit:2.5 open:0.97]
"""

import argparse
import inspect
import statistics
import sys
import textwrap
from pathlib import Path

import nopal

LICENCE = " ".join(Path("/usr/share/common-licenses/Apache-2.0").read_text().split())
TERMS = LICENCE[LICENCE.index("4. Redistribution") :][:1100]
CODE = inspect.getsource(textwrap.indent)
JOBS = {
    "edit": f"Rename `prefix` to `lead` in this function. Give the whole function.\n\n{CODE}",
    "quote": f"{TERMS}\n\nList the conditions for redistribution, quoting the text.",
    "open": "Explain to a child why the sea is salty.",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a model to draft with; the default is nopal's own")
    parser.add_argument("-r", "--rounds", type=int, default=12)
    parser.add_argument("--min", nargs="*", default=[], metavar="JOB:GAIN", help="fail below these")
    args = parser.parse_args()
    plain = nopal.load(args.model, draft=None)
    drafting = nopal.load(args.model, **({"draft": args.draft} if args.draft else {}))
    for model in (models := (plain, drafting)):  # a first reply also brings its weights into memory
        model.generate("One, two,", max_tokens=16, temperature=0)
    gains = {}
    for job, text in JOBS.items():
        ratios = []
        for seed in range(args.rounds):  # each has other words, so that none can replay the last
            messages = [{"role": "user", "content": f"Task {seed}. {text}"}]
            options = {"max_tokens": 128, "seed": seed, "temperature": 0.3 * (seed % 3)}
            turn = -1 if seed % 2 else 1  # so that neither always goes first
            slow, fast = [model.chat(messages, **options) for model in models[::turn]][::turn]
            assert slow.tokens == fast.tokens, f"{job}: speculation changed the reply"
            ratios.append(slow.stats.decode_seconds / fast.stats.decode_seconds)
        gains[job] = statistics.median(ratios)
    print(*(f"{job} {gain:.2f}x" for job, gain in gains.items()))
    sys.exit(
        any(gains[job] < float(least) for job, least in (limit.split(":") for limit in args.min))
    )
