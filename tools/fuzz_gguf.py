"""Fuzz the GGUF reader and the loader: python tools/fuzz_gguf.py FOLDER --minutes 20

Each run damages a tiny valid model, in its metadata, its tensor table or its bytes. Then it
loads the model, tokenizes, renders a chat prompt and evaluates it. A fault is any outcome but
finite logits or a NopalError that blames the file. One file for each kind of fault is kept in
FOLDER, and after a crash the culprit is FOLDER/current.gguf.
"""

import argparse
import faulthandler
import math
import random
import resource
import struct
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

import nopal
from nopal.testing import TinyModel, tiny_model

SLOW_SECONDS = 2  # of CPU time
GROWTH_BYTES = 200 << 20
TEXT = "Hello world, é 🦙 <|end|>[INST]\n\n 123"
MESSAGES = [{"role": role, "content": TEXT} for role in ("system", "user", "assistant", "user")]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m['role'] + '\n' + m.content | trim }}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WHOLES = [-(2**63), -1, 0, 1, 2, 3, 7, 16, 31, 32, 33, 64, 255, 511, 512, 513, 1024, 4096]
WHOLES += [2**n + d for n in (16, 20, 24, 31, 32, 63) for d in (-1, 0, 1)] + [2**64 - 1]
REALS = [0.0, -1.0, 1.0, 1.0001, 0.5, 4.0, 1e-45, 1e-19, 5e-324, 1e20, 3e38, 1e308]
REALS += [math.inf, -math.inf, math.nan]
WORDS = ["", " ", "\0", "\x1b[2J", "▁", "a b", "<0xZZ>", "<0x41>", "<s>", "</s>", "{arch}", "{{"]
WORDS += ["llama", "phi3", "gpt2", "yarn", "linear", "longrope", "none", "tekken", "llama-bpe"]
WORDS += ["smollm", "gpt-4o", "[INST]", "<|end|>", "<|eot_id|>", "é" * 2000, "\udcff", TEMPLATE]
ROPE = ["freq_base", "dimension_count", "scale_linear", "scaling.type", "scaling.factor"]
ROPE += ["scaling.attn_factor", "scaling.original_context_length", "scaling.yarn_beta_fast"]
ROPE += ["scaling.yarn_beta_slow", "scaling.yarn_log_multiplier"]
TOKENIZER = ["pre", "merges", "add_bos_token", "add_eos_token", "add_space_prefix"]
TOKENIZER += ["eot_token_id", "eom_token_id", "unknown_token_id"]
OPTIONAL_KEYS = [
    *("general.alignment", "general.name", "split.count", "split.no", "tokenizer.chat_template"),
    *("{arch}.vocab_size", "{arch}.expert_count", "{arch}.attention.sliding_window"),
    *(f"{{arch}}.rope.{key}" for key in ROPE),
    *(f"tokenizer.ggml.{key}" for key in TOKENIZER),
]
OPTIONAL_TENSORS = ["rope_freqs.weight", "rope_factors_long.weight", "blk.0.attn_q.bias"]


@dataclass(frozen=True)
class Entry:
    """A row of the tensor table, and its data. `shift` makes the offset wrong."""

    name: str
    shape: tuple[int, ...]
    type: int
    data: bytes
    shift: int = 0


def seeds() -> list[TinyModel]:
    """Between them, these reach each built-in plugin, tokenizer and kind of RoPE."""
    chatml: dict[str, Any] = {"control_tokens": ["<|im_start|>", "<|im_end|>"], "layers": 1}
    llama = tiny_model("llama", metadata={"tokenizer.chat_template": TEMPLATE}, **chatml)
    llama.metadata |= {"{arch}.rope.scaling.type": "yarn", "{arch}.rope.scaling.factor": 4.0}
    mistral = tiny_model("llama", control_tokens=["[INST]", "[/INST]"], tied=True)
    phi = tiny_model("phi3", control_tokens=["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"])
    phi.fuse("blk.{layer}.attn_qkv.weight", *(f"blk.{{layer}}.attn_{x}.weight" for x in "qkv"))
    phi.add("rope_factors_long.weight", 8)
    phi.add("rope_factors_short.weight", 8)
    phi.metadata["{arch}.rope.scaling.original_context_length"] = 16
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]
    tokens = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
    tokens += [*map(chr, visible), "He", "ll", "Hell"]
    bpe: dict[str, Any] = {
        "model": "gpt2",
        "pre": "llama-bpe",
        "merges": ["H e", "l l", "He ll"],
        "tokens": tokens,
    }
    bpe |= {"token_type": [3] * 4 + [1] * 259, "bos_token_id": 0, "eos_token_id": 1}
    keys = {f"tokenizer.ggml.{key}": value for key, value in bpe.items()}
    llama3 = tiny_model("llama", layers=1, hidden=256, ffn=256, head_size=16, metadata=keys)
    llama3.add("rope_freqs.weight", 8)
    return [llama, mistral, phi, llama3]


def text(value: str) -> bytes:
    data = value.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def encode(value: Any) -> tuple[int, bytes]:
    """A metadata value's type code and bytes. A mixed list is written as it is, wrongly."""
    if isinstance(value, list):
        items = [encode(item) for item in value]
        head = struct.pack("<IQ", items[0][0] if items else 8, len(items))
        return 9, head + b"".join(data for _, data in items)
    if isinstance(value, str):
        return 8, text(value)
    if isinstance(value, bool):
        return 7, bytes([value])
    if isinstance(value, float):
        return 12, struct.pack("<d", value)
    return 11 if value < 0 else 10, struct.pack("<Q", value % 2**64)


def serialize(metadata: dict[str, Any], entries: list[Entry], arch: str) -> tuple[bytes, bytes]:
    header = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(metadata))]
    for key, value in metadata.items():
        kind, data = encode(value)
        header += [text(key.replace("{arch}", arch)), struct.pack("<I", kind), data]
    body = bytearray()
    for entry in entries:
        rank, extents = len(entry.shape), [extent % 2**64 for extent in entry.shape[::-1]]
        offset = (len(body) + entry.shift) % 2**64
        header += [
            text(entry.name),
            struct.pack(f"<I{rank}QIQ", rank, *extents, entry.type, offset),
        ]
        body += entry.data + bytes(-len(entry.data) % 32)
    joined = b"".join(header)
    return joined + bytes(-len(joined) % 32), bytes(body)


class Mutator:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.models = [
            (m.metadata, [Entry(k, v.shape, 0, v.tobytes()) for k, v in m.tensors.items()])
            for m in seeds()
        ]

    def file(self) -> bytes:
        r = self.random
        original, table = r.choice(self.models)
        if r.random() < 0.1:
            original, table = self.odd_model()
        metadata, entries = dict(original), list(table)
        changes = r.choices(
            ("key", "tensor", "bytes"), (6, 3, 2), k=r.choice((0, 1, 1, 1, 2, 3, 6))
        )
        for _ in range(changes.count("key")):
            key = r.choice(r.choice((OPTIONAL_KEYS, list(original))))
            metadata[key] = self.value(metadata.get(key))
            if r.random() < 0.1:
                del metadata[key]
        for _ in range(changes.count("tensor")):
            index = r.randrange(len(entries))
            entries[index : index + 1] = self.entries(entries[index])
        header, body = serialize(metadata, entries, original["general.architecture"])
        data = bytearray(header + body)
        for _ in range(changes.count("bytes")):
            at = r.randrange(r.choice((24, 600, len(header), len(header), len(data) + 1)))
            patch = r.choice((r.randbytes(1), encode(r.choice(WHOLES))[1], b""))
            data[at : at + r.choice((len(patch),) * 6 + (0, 1, len(data)))] = patch
        return bytes(data)

    def odd_model(self) -> tuple[dict[str, Any], list[Entry]]:
        """Consistent but unusual dimensions, which get past the checks and reach C."""
        r, kv_heads = self.random, self.random.choice((1, 2, 3))
        model = tiny_model(
            "llama",
            layers=1,
            hidden=r.choice((1, 2, 15, 33, 96)),
            ffn=r.choice((1, 17, 32, 257)),
            heads=kv_heads * r.choice((1, 2, 5, 33)),
            kv_heads=kv_heads,
            head_size=r.choice((2, 3, 6, 18, 80, 130, 512)),
        )
        return model.metadata, [Entry(k, v.shape, 0, v.tobytes()) for k, v in model.tensors.items()]

    def value(self, old: Any) -> Any:
        r = self.random
        if r.random() < 0.15 or old is None:
            old = r.choice((0, 0, 0, 0.0, 0.0, "", "", True, [], [0], [""], [[0.0]]))
        if isinstance(old, list):
            new, at = list(old), r.randrange(r.choice((min(8, len(old)), len(old))) or 1)
            for _ in range(r.choice((1, 1, 20))):
                new[at : at + 1] = [r.choice((self.value(old[0]), r.choice(old)))] if old else []
                at = r.randrange(len(old) or 1)
            return r.choice((new, new, new, new, old[:at], old[::-1], old[at : at + 1] * len(old)))
        if isinstance(old, str):
            start, stop = sorted(r.choices(range(len(old) + 1), k=2))
            spliced = old[:start] + r.choice((*WORDS, old[start:stop] * 2)) + old[stop:]
            return r.choice((r.choice(WORDS), spliced))
        if isinstance(old, bool):
            return r.random() < 0.5
        if isinstance(old, float):
            return r.choice(REALS)
        return r.choice((r.choice(WHOLES), r.choice(WHOLES), r.randrange(8), old + 1, old // 2))

    def entries(self, old: Entry) -> list[Entry]:
        r = self.random
        kind = r.choice(list(GGMLQuantizationType))
        values, size = GGML_QUANT_SIZES[kind]
        size *= len(old.data) // 4 // values
        noise = r.choice((r.randbytes(size), bytes(size), b"\x11" * size))
        at = 4 * r.randrange(len(old.data) // 4 or 1)
        spoiled = old.data[:at] + struct.pack("<f", r.choice(REALS[:11] + REALS[12:]))
        shapes = [old.shape[::-1], old.shape[1:], (1, *old.shape), (*old.shape, 1)]
        shapes.append(tuple(r.choice((x, x, x - 1, r.choice(WHOLES))) for x in old.shape))
        choices: tuple[list[Entry], ...] = (
            [],
            [old, old],
            [old, replace(old, name=r.choice(OPTIONAL_TENSORS))],
            [replace(old, name=r.choice(WORDS + OPTIONAL_TENSORS))],
            [replace(old, shape=r.choice(shapes))],
            [replace(old, shift=r.choice(WHOLES))],
            [replace(old, type=r.randrange(64))],
            [replace(old, data=spoiled + old.data[at + 4 :])],
            *[[replace(old, type=kind, data=noise)]] * 4,
        )
        return r.choice(choices)


def exercise(path: Path) -> str:
    """Use the file as a program would, and say how far it got."""
    reached = "refused"
    try:
        with nopal.load(path, threads=1) as model:
            reached = "loaded"
            ids = model.tokenizer.encode(TEXT, special=True)
            model.tokenizer.decode([*ids, 0, 1, 2, 3])
            with suppress(nopal.ModelError, nopal.InputError):
                ids = model.chat_tokens(MESSAGES)
            assert np.isfinite(model.session().eval(ids[:70])).all()
            model.generate(ids[:3], max_tokens=2, seed=0)
            return "ran"
    except (nopal.ModelError, nopal.InputError):
        pass
    except nopal.PluginError as error:
        if error.__cause__ is not None:  # a hook crashed, rather than no plugin claiming the file
            raise error.__cause__ from None
    if reached == "refused":
        with suppress(nopal.ModelError, nopal.InputError):
            tokenizer = nopal.load_tokenizer(path)
            tokenizer.decode(tokenizer.encode(TEXT))
    return reached


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10


def attempt(path: Path) -> tuple[str, str]:
    """The outcome, and the details if it is a fault."""
    began, peak = time.process_time(), peak_bytes()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", nopal.NopalWarning)
            outcome = exercise(path)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is not an Exception
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
        return kind, traceback.format_exc()
    if (seconds := time.process_time() - began) > SLOW_SECONDS:
        return "slow", f"{seconds:.1f} s"
    if (growth := peak_bytes() - peak) > GROWTH_BYTES:
        return "large", f"{growth >> 20} MiB"
    return outcome, ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--runs", type=int, default=sys.maxsize, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    faulthandler.enable()
    path, mutator = options.folder / "current.gguf", Mutator(options.seed)
    for model in seeds():
        assert exercise(model.write(path)) == "ran"
    began, outcomes, faults = time.monotonic(), Counter[str](), 0
    while outcomes.total() < options.runs and time.monotonic() - began < 60 * options.minutes:
        path.write_bytes(mutator.file())
        faulthandler.dump_traceback_later(300, exit=True)
        outcome, details = attempt(path)
        if details and outcome not in outcomes:
            faults += 1
            print(path.replace(path.with_stem(outcome)), details, sep="\n", flush=True)
        outcomes[outcome] += 1
    minutes, cpu = (time.monotonic() - began) / 60, time.process_time() / 60
    print(f"{outcomes.total()} runs in {minutes:.1f} minutes ({cpu:.1f} of CPU): {dict(outcomes)}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
