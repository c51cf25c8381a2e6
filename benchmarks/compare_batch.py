"""Many requests at once: nopal's threads against llama.cpp's batched decoding, on one GGUF.

Each request has its own prompt of 16 ids and generates 48. The figure is generated tokens a second,
from first call to last reply. llama.cpp gets a bare loop with argmax, with flash attention on
and off.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

PROMPT, REPLY = 16, 48
ENGINES = ("nopal", "peer-flash", "peer-plain")


def ours(path: str, prompts: list[list[int]], threads: int) -> float:
    import nopal

    model = nopal.load(path, threads=threads)
    model.generate([300, 301], max_tokens=2)

    def reply(index: int) -> int:
        return len(
            model.generate(prompts[index], max_tokens=REPLY, temperature=1, seed=index).tokens
        )

    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(reply, range(len(prompts)))) / (time.perf_counter() - start)


def peer(path: str, prompts: list[list[int]], threads: int, flash: bool) -> float:
    import llama_cpp as L

    model = L.llama_model_load_from_file(path.encode(), L.llama_model_default_params())
    params, count = L.llama_context_default_params(), len(prompts)
    params.n_seq_max, params.n_ctx, params.flash_attn_type = count, 256 * count, int(flash)
    params.n_threads = params.n_threads_batch = threads
    context, batch = (
        L.llama_init_from_model(model, params),
        L.llama_batch_init(PROMPT * count, 0, 1),
    )
    vocab = L.llama_vocab_n_tokens(L.llama_model_get_vocab(model))

    def step(rows: list[list[int]], position: int) -> list[list[int]]:
        batch.n_tokens, last = 0, []
        for sequence, ids in enumerate(rows):
            for offset, token in enumerate(ids):
                i = batch.n_tokens
                batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, position + offset, 1
                batch.seq_id[i][0], batch.logits[i] = sequence, offset == len(ids) - 1
                batch.n_tokens += 1
            last.append(batch.n_tokens - 1)
        assert L.llama_decode(context, batch) == 0
        logits = (np.ctypeslib.as_array(L.llama_get_logits_ith(context, i), (vocab,)) for i in last)
        return [[int(row.argmax())] for row in logits]

    step([[300, 301]], 0)
    L.llama_memory_clear(L.llama_get_memory(context), True)
    start = time.perf_counter()
    rows = step(prompts, 0)
    for position in range(PROMPT, PROMPT + REPLY - 1):
        rows = step(rows, position)
    return count * REPLY / (time.perf_counter() - start)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("-b", "--requests", type=int, default=16)
parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
parser.add_argument("-r", "--rounds", type=int, default=3)
parser.add_argument("--min", type=float, default=0, help="fail below this ratio")
parser.add_argument("--engine", choices=ENGINES, help="measure this one alone")
args = parser.parse_args()

if args.engine:
    prompts = [random.Random(i).choices(range(300, 30000), k=PROMPT) for i in range(args.requests)]
    given = (args.model, prompts, args.threads)
    print(ours(*given) if args.engine == "nopal" else peer(*given, args.engine == "peer-flash"))
    sys.exit()

rates: dict[str, list[float]] = {engine: [] for engine in ENGINES}
for _ in range(args.rounds):
    for engine in ENGINES:
        command = [sys.executable, *sys.argv, "--engine", engine]
        log = None if engine == "nopal" else subprocess.DEVNULL
        rates[engine].append(float(subprocess.check_output(command, stderr=log)))
mine, *theirs = (statistics.median(rates[engine]) for engine in ENGINES)
ratio = mine / max(theirs)
print(
    f"{args.requests} requests: nopal {mine:.1f}, llama.cpp {max(theirs):.1f} tok/s, {ratio:.2f}x"
)
sys.exit(ratio < args.min)
