"""How far nopal's and llama.cpp's logits are from the F16 model's, on llama.cpp's quantizations.

python benchmarks/quality.py smollm2-f16.gguf /usr/share/common-licenses/GPL-3
"""

import argparse
import ctypes
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

import nopal
from nopal.engine.native import kernel_sets

MIXES = ["Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0", "Q4_1", "IQ4_XS", "Q3_K_M", "Q2_K"]
LOW_BIT = ["IQ3_S", "IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ2_0", "TQ1_0"]
WINDOW = 512


def flat_importance(source: Path) -> ctypes.Array:
    """llama.cpp needs an importance matrix for most low-bit types. All columns count alike."""
    entry = llama_cpp.llama_model_imatrix_data
    columns = {t.name: int(t.shape[0]) for t in gguf.GGUFReader(source).tensors}
    entries = [entry(k.encode(), (ctypes.c_float * n)(*[1] * n), n) for k, n in columns.items()]
    return (entry * (len(entries) + 1))(*entries)  # an empty one ends the list


def quantize(source: Path, mix: str, out: Path) -> Path:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if mix in LOW_BIT:
        options.imatrix = flat_importance(source)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), options):
        raise SystemExit(f"llama.cpp could not quantize to {mix}")
    return out


def ours(path: Path, windows: list[list[int]]) -> Iterable[np.ndarray]:
    with nopal.load(path) as model:
        for ids in windows:
            yield model.session().eval(ids, all_logits=True)


def theirs(path: Path, windows: list[list[int]]) -> Iterable[np.ndarray]:
    peer = llama_cpp.Llama(str(path), n_ctx=WINDOW, logits_all=True, verbose=False)
    for ids in windows:
        peer.reset()
        peer.eval(ids)
        yield peer.scores[: len(ids)].copy()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(reference: list[np.ndarray], found: Iterable[np.ndarray]) -> float:
    pairs = zip(reference, map(log_softmax, found), strict=True)
    return float(np.concatenate([(np.exp(p) * (p - q)).sum(axis=-1) for p, q in pairs]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("f16", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--mixes", nargs="+", default=MIXES + LOW_BIT)
    args = parser.parse_args()
    ids = nopal.load_tokenizer(args.f16).encode(args.text.read_text())[: args.tokens]
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
    reference = [log_softmax(logits) for logits in ours(args.f16, windows)]
    print(f"llama.cpp on the F16 file: {mean_kl(reference, theirs(args.f16, windows)):.6f}\n")
    print("| File | llama.cpp |", " | ".join(kernel_sets()), "|")
    with tempfile.TemporaryDirectory() as folder:
        for mix in args.mixes:
            path = quantize(args.f16, mix, Path(folder) / "model.gguf")
            peer, cells = mean_kl(reference, theirs(path, windows)), []
            for isa in kernel_sets():
                os.environ["NOPAL_ISA"] = isa
                kl = mean_kl(reference, ours(path, windows))
                cells.append(f"{kl:.4f} ({kl / peer:.2f}x)")
            print(f"| {mix} | {peer:.4f} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
