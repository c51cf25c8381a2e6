"""Size, seconds and KL divergence from F16 of nopal's quantizer and llama.cpp's.

python benchmarks/quantize.py smollm2-f16.gguf /usr/share/common-licenses/GPL-3

Both use the same threads, and their files are run by nopal. The seconds end once the file is
on the disk.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import llama_cpp
from quality import WINDOW, log_softmax, mean_kl, ours

import nopal
from nopal.convert.folder import K_MIXES
from nopal.convert.pipeline import convert_gguf
from nopal.engine.system import default_threads


def by_llama_cpp(source: Path, out: Path, mix: str, threads: int) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}"), threads
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), options):
        raise SystemExit(f"llama.cpp could not quantize to {mix}")
    with out.open("rb") as file:
        os.fsync(file.fileno())


def by_nopal(source: Path, out: Path, mix: str, threads: int) -> None:
    convert_gguf(source, out, mix, threads=threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("f16", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--mixes", nargs="+", default=K_MIXES)
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    ids = nopal.load_tokenizer(args.f16).encode(args.text.read_text())[: args.tokens]
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
    reference = [log_softmax(logits) for logits in ours(args.f16, windows)]
    print("| Type | Quantizer | Bytes | Seconds | Mean KL |\n|---|---|---|---|---|")
    for mix in args.mixes:
        for name, quantize in (("llama.cpp", by_llama_cpp), ("nopal", by_nopal)):
            with tempfile.TemporaryDirectory() as folder:
                path, start = Path(folder) / "model.gguf", time.perf_counter()
                quantize(args.f16, path, mix, args.threads)
                seconds, size = time.perf_counter() - start, path.stat().st_size
                kl = mean_kl(reference, ours(path, windows))
            print(f"| {mix} | {name} | {size:,} | {seconds:.1f} | {kl:.5f} |", flush=True)


if __name__ == "__main__":
    main()
