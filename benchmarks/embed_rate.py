"""Texts a second from all-MiniLM-L6-v2, beside llama.cpp and ONNX Runtime, in turns.

Each program gets the sentences of a text file as strings, and gives their mean-pooled vectors. ONNX
Runtime gets them sorted by length, 32 at a time, on both its float32 and its int8 model.

    pip install llama-cpp-python onnxruntime
    python benchmarks/embed_rate.py /usr/share/common-licenses/GPL-3
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import llama_cpp
import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download

import nopal

Embed = Callable[[list[str]], np.ndarray]


def onnx(file: str, threads: int) -> Embed:
    repo, options = "Xenova/all-MiniLM-L6-v2", onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(repo, f"onnx/{file}"), options)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)

    def embed(texts: list[str]) -> np.ndarray:
        vectors, order = np.empty((len(texts), 384)), np.argsort(list(map(len, texts)))
        for some in np.split(order, range(32, len(order), 32)):
            encoded = tokenizer.encode_batch([texts[i] for i in some])
            ids, mask = (
                np.array([e.ids for e in encoded]),
                np.array([e.attention_mask for e in encoded]),
            )
            given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[some] = np.einsum("btw,bt->bw", session.run(None, given)[0], np.float32(mask))
        return vectors

    return embed


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("-r", "--rounds", type=int, default=5)
args = parser.parse_args()

sentences = re.split(r"(?<=[.;:]) ", " ".join(args.text.read_text().split()))
model = nopal.load("sentence-transformers/all-MiniLM-L6-v2")
texts = [text for text in sentences if len(model.tokenizer.encode(text)) <= model.context]
cores = {"n_threads": model.threads, "n_threads_batch": model.threads}
peer = llama_cpp.Llama(str(model.path), embedding=True, n_ctx=512, verbose=False, **cores)
programs: dict[str, Embed] = {
    "ONNX Runtime, float32": onnx("model.onnx", model.threads),
    "ONNX Runtime, int8": onnx("model_quantized.onnx", model.threads),
    "llama.cpp, Q8_0": lambda texts: np.array(peer.embed(texts)),
    "nopal, Q8_0": model.embed,
}
rates, vectors = {name: [] for name in programs}, {}
for _ in range(args.rounds):
    for name, embed in programs.items():
        sleep(0.3)  # until the last one's workers stop spinning
        start = perf_counter()
        found = embed(texts)
        rates[name].append(len(texts) / (perf_counter() - start))
        vectors[name] = found / np.linalg.norm(found, axis=1, keepdims=True)
tokens = sum(len(model.tokenizer.encode(text)) for text in texts)
print(f"{len(texts)} texts of {tokens / len(texts):.0f} tokens on average")
for name in programs:
    cosine = (vectors[name] * vectors["ONNX Runtime, float32"]).sum(1).min()
    print(f"{name:22} {median(rates[name]):6.0f} texts a second; worst cosine {cosine:.4f}")
