"""Pairs a second from ms-marco-MiniLM-L6-v2, beside ONNX Runtime in float32, in turns.

Each program gets a query and the paragraphs of a text file as strings, and gives their scores. ONNX
Runtime gets them sorted by length, at several batch sizes. Its model is exported from the same
checkpoint and fused by its own optimizer for transformers, in a temporary folder.

    pip install onnx onnxruntime torch transformers
    python benchmarks/rerank_rate.py /usr/share/common-licenses/GPL-3
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.transformers.optimizer import optimize_model

import nopal

REPO, QUERY = "cross-encoder/ms-marco-MiniLM-L6-v2", "May I charge for a copy of the program?"
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def sessions(threads: int) -> dict[str, onnxruntime.InferenceSession]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        REPO, attn_implementation="eager"
    )
    example = tokenizer([QUERY] * 2, ["Yes.", "Any price."], padding=True, return_tensors="pt")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        plain, fused = f"{folder}/plain.onnx", f"{folder}/fused.onnx"
        axes = {name: {0: "pairs", 1: "tokens"} for name in INPUTS}
        given = tuple(example[name] for name in INPUTS)
        torch.onnx.export(model, given, plain, input_names=INPUTS, dynamic_axes=axes, dynamo=False)
        sizes = model.config.num_attention_heads, model.config.hidden_size
        optimize_model(plain, "bert", *sizes, opt_level=0).save_model_to_file(fused)
        return {Path(p).stem: onnxruntime.InferenceSession(p, options) for p in (plain, fused)}


def onnx(session: onnxruntime.InferenceSession, batch: int, documents: list[str]) -> np.ndarray:
    logits, order = np.empty(len(documents)), np.argsort(list(map(len, documents)))
    for some in np.split(order, range(batch, len(order), batch)):
        texts = [documents[index] for index in some]
        given = tokenizer([QUERY] * len(some), texts, padding=True, return_tensors="np")
        logits[some] = session.run(None, {name: given[name] for name in INPUTS})[0][:, 0]
    return logits


def ours(documents: list[str]) -> np.ndarray:
    scores = model.rerank(QUERY, documents)
    return np.log(scores) - np.log1p(-scores)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("-r", "--rounds", type=int, default=5)
parser.add_argument("-t", "--threads", type=int)
args = parser.parse_args()

model = nopal.load(REPO, threads=args.threads)
tokenizer = transformers.AutoTokenizer.from_pretrained(REPO)
paragraphs = [" ".join(text.split()) for text in args.text.read_text().split("\n\n")]
documents = [text for text in paragraphs if 0 < len(text) < 1500]
programs: dict[str, Callable[[list[str]], np.ndarray]] = {
    f"ONNX Runtime, {name}, {batch} at a time": partial(onnx, session, batch)
    for name, session in sessions(model.threads).items()
    for batch in (1, 8)
} | {"nopal, Q8_0": ours}
rates, logits = {name: [] for name in programs}, {}
for _ in range(args.rounds):
    for name, rerank in programs.items():
        sleep(0.3)  # until the last one's workers stop spinning
        start = perf_counter()
        logits[name] = rerank(documents)
        rates[name].append(len(documents) / (perf_counter() - start))
tokens = sum(len(model.rerank_tokens(QUERY, text)) for text in documents)
print(f"{len(documents)} pairs of {tokens / len(documents):.0f} tokens on average")
for name in programs:
    error = np.abs(logits[name] - next(iter(logits.values()))).max()
    print(f"{name:34} {median(rates[name]):6.1f} pairs a second; worst logit off by {error:.3f}")
