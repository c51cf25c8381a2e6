"""The share of its decode rate that a llama file keeps under a random adapter on every layer.

python benchmarks/lora_rate.py model.gguf
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import gguf
import numpy as np

import nopal
from nopal.files import ModelFile

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("--rank", type=int, default=16)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder, ModelFile(args.model) as file:
    path, rng = Path(folder) / "adapter.gguf", np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, file.architecture)
    writer.add_string("general.type", "adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", args.rank)
    for name, tensor in file.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2:
            halves = {"a": (args.rank, tensor.shape[1]), "b": (tensor.shape[0], args.rank)}
            for half, shape in halves.items():
                writer.add_tensor(f"{name}.lora_{half}", np.float32(rng.normal(0, 0.01, shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    base = nopal.load(args.model)
    sessions = base.session(), base.with_lora(path).session()


def seconds(session: nopal.Session, token: int) -> float:
    start = perf_counter()
    session.eval([token])
    return perf_counter() - start


shares = [seconds(sessions[0], token) / seconds(sessions[1], token) for token in range(300, 380)]
print(f"rank {args.rank}: {median(shares[10:]):.1%} of the decode rate")
