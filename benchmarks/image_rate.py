"""Seconds from an image to the first token, beside llama.cpp, on the same two files.

image_rate.py MODEL.gguf MMPROJ.gguf [--size 1024 768]

The peer runs with flash attention on and off, and its better time counts.
"""

import argparse
import ctypes
import os
from collections.abc import Callable
from statistics import median
from time import perf_counter

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

import nopal

CORES = len(os.sched_getaffinity(0))
Look = Callable[[Image.Image], int]  # gives the prompt's tokens


def ours(args: argparse.Namespace) -> Look:
    model = nopal.load(args.model, mmproj=args.mmproj, context=4096)

    def look(image: Image.Image) -> int:
        content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
        return model.chat([{"role": "user", "content": content}], max_tokens=1).stats.prompt_tokens

    return look


def peer(args: argparse.Namespace, flash: bool) -> Look:
    threads = {"n_threads": CORES, "n_threads_batch": CORES}
    model = llama_cpp.Llama(args.model, n_ctx=4096, flash_attn=flash, verbose=False, **threads)
    settings = mtmd.mtmd_context_params_default()
    settings.n_threads, settings.flash_attn_type, settings.warmup = CORES, int(flash), False
    tower = mtmd.mtmd_init_from_file(os.fsencode(args.mmproj), model.model, settings)
    prompt = mtmd.mtmd_default_marker() + b"What?"

    def look(image: Image.Image) -> int:
        data = image.tobytes()
        pixels = (ctypes.c_uint8 * len(data)).from_buffer_copy(data)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(*image.size, pixels))
        text = mtmd.mtmd_input_text(prompt, len(prompt), True, True)
        chunks, end = mtmd.mtmd_input_chunks_init(), ctypes.byref(llama_cpp.llama_pos())
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
        if mtmd.mtmd_tokenize(tower, chunks, ctypes.byref(text), bitmaps, 1) or (
            mtmd.mtmd_helper_eval_chunks(tower, model.ctx, chunks, 0, 0, 512, True, end)
        ):
            raise SystemExit("llama.cpp failed")
        return int(mtmd.mtmd_helper_get_n_tokens(chunks))

    return look


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("mmproj")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768))
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    rng, (width, height) = np.random.default_rng(0), args.size
    engines = {"nopal": ours(args), "flash": peer(args, True), "plain": peer(args, False)}
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(args.rounds):  # a new image each time, so that no cache helps
        image = Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
        for name, look in engines.items():
            start = perf_counter()
            tokens = look(image)
            times[name].append(perf_counter() - start)
            print(f"{name}: {tokens} tokens, {times[name][-1]:.2f} s", flush=True)
    mine, *theirs = map(median, times.values())
    print(f"nopal {mine:.2f} s, llama.cpp {min(theirs):.2f} s: {min(theirs) / mine:.2f}x")
