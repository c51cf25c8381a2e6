"""A model's speed on random tokens, one at a time, and then what speculation gains on text."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from nopal.engine import Engine, top_k
from nopal.engine.bandwidth import read_rate
from nopal.engine.lora import Lora
from nopal.engine.lowering import Fused
from nopal.engine.reading import SIZES
from nopal.errors import ContextError, InputError, ModelError
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network
from nopal.host import peak_ram
from nopal.runtime.base import read_lora
from nopal.runtime.loading import load, open_file

STEP_SIZES = (2, 4, 8)
_OPEN_TEXT = "Explain to a child why the sea is salty."
_ENGINE_OPTIONS = ("threads", "context", "kv_type", "long_rope")


def measure(
    path: Path,
    options: Mapping[str, Any],
    lengths: Sequence[int],
    decode: int,
    rounds: int,
    profile: bool,
) -> dict[str, Any]:
    """`options` are those of `nopal.load`."""
    start = perf_counter()
    with open_file(path, options.get("overrides")) as file:
        hooks = hooks_for(file, options.get("arch"), options.get("plugins", ()))
        if (network := build_network(file, hooks)).encoder:
            raise InputError(f"{path.name} is an encoder, which does not decode")
        given = {name: options[name] for name in _ENGINE_OPTIONS if name in options}
        engine = Engine(network, prefix_cache=0, **given)
        engine.weights.finish()
        lora = read_lora(options["lora"], 1, file, hooks, engine)[0] if "lora" in options else None
    report: dict[str, Any] = {
        "model": str(path),
        "kernels": engine.isa,
        "threads": engine.threads,
        "load_seconds": perf_counter() - start,
    }
    try:
        if lengths[-1] + decode > engine.context:
            raise ContextError(lengths[-1] + decode, engine.context)
        ids = random.Random(0).choices(range(network.config.vocab), k=lengths[-1] + decode)
        report["step_costs"] = _step_costs(engine, lora, ids[0])
        choices = zip(SIZES, engine.logits.reader.choices, strict=True)
        report["reading"] = {size: {k: str(v) for k, v in by.items()} for size, by in choices}
        runs = [
            _run(engine, lora, ids[:n], ids[n : n + decode], rounds, profile)
            | {"peak_ram_bytes": peak_ram()}
            for n in lengths
        ]
    finally:
        engine.close()
    report["speculation"] = _speculation(path, options, 4 * decode)
    # Last, and with the model closed, so that its buffer is in nobody's peak.
    report["read_gb_per_second"] = read_rate(engine.threads) / 1e9
    for run in runs:
        run["share_of_read_rate"] = run["decode_gb_per_second"] / report["read_gb_per_second"]
    return report | {"runs": runs}


def _speculation(path: Path, options: Mapping[str, Any], tokens: int) -> dict[str, Any] | None:
    if options.get("draft", "auto") is None:
        return None
    with load(path, **options) as model:
        for engine in model._base.engines:
            engine.weights.finish()
        try:
            prompt = model.chat_tokens([{"role": "user", "content": _OPEN_TEXT}])
            stats = model.generate(prompt, max_tokens=tokens, temperature=0).stats
        except (ModelError, InputError):  # it has no chat format, or too short a context
            return None
    names = ("generated_tokens", "drafted_tokens", "accepted_tokens", "decode_rate")
    return {name: getattr(stats, name) for name in names}


def _step_costs(engine: Engine, lora: Lora | None, token: int) -> dict[int, float]:
    """Steps of a few tokens as multiples of one's, once the ways to read have been chosen."""

    def seconds(count: int) -> float:
        start = perf_counter()
        engine.evaluate(engine.sequence(lora), [token] * count, all_rows=True)
        return perf_counter() - start

    sizes = [size for size in STEP_SIZES if size <= engine.context]
    for count in (1, min(4, engine.context)):
        while engine.logits.reader.try_next(count):
            seconds(count)
    ratios = [{size: seconds(size) / one for size in sizes} for one in map(seconds, [1] * 3)]
    return {size: median(each[size] for each in ratios) for size in sizes}


def _run(
    engine: Engine,
    lora: Lora | None,
    prompt: list[int],
    rest: list[int],
    rounds: int,
    profile: bool,
) -> dict[str, Any]:
    def stages() -> dict[Fused, float]:
        seconds = defaultdict[Fused, float](float)
        engine.scheduler.step.profile = seconds if profile else None
        return seconds

    prefills, firsts, decodes = [], [], []
    for _ in range(rounds):
        sequence, prefill_stages, start = engine.sequence(lora), stages(), perf_counter()
        (logits,) = engine.evaluate(sequence, prompt)
        prefills.append(perf_counter() - start)
        top_k(logits, 1)
        firsts.append(perf_counter() - start)
        decode_stages, start = stages(), perf_counter()
        for token in rest:
            engine.evaluate(sequence, [token])
        decodes.append(perf_counter() - start)
        engine.scheduler.call(sequence.clear)
    rate = len(rest) / median(decodes)
    run: dict[str, Any] = {
        "context": len(prompt),
        "first_token_seconds": median(firsts),
        "prefill_tokens_per_second": len(prompt) / median(prefills),
        "decode_tokens_per_second": rate,
        "decode_gb_per_second": rate * engine.decode_bytes(len(prompt) + len(rest) // 2) / 1e9,
    }
    if profile:  # of the last round
        run["profile"] = {
            "prefill": _for_each_token(prefill_stages, prefills[-1], len(prompt)),
            "decode": _for_each_token(decode_stages, decodes[-1], len(rest)),
        }
    return run


def _for_each_token(stages: dict[Fused, float], total: float, tokens: int) -> dict[str, float]:
    named: defaultdict[str, float] = defaultdict(float)
    for stage, seconds in stages.items():
        named[stage.describe()] += seconds / tokens
    return {**named, "outside the stages": (total - sum(stages.values())) / tokens}
