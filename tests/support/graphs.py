"""Run hand-built graphs on the C executor, with any rows as their input."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T

from nopal.engine import Engine
from nopal.files import ModelFile
from nopal.graph.config import Config
from nopal.hooks.network import Network

# The bytes of a block that are f16 scales. All its other bytes are valid with any value.
SCALES = {
    T.Q4_0: [0],
    T.Q4_1: [0, 2],
    T.Q5_0: [0],
    T.Q5_1: [0, 2],
    T.Q8_0: [0],
    T.IQ4_NL: [0],
    T.MXFP4: [],
    T.Q2_K: [80, 82],
    T.Q3_K: [108],
    T.Q4_K: [0, 2],
    T.Q5_K: [0, 2],
    T.Q6_K: [208],
    T.IQ4_XS: [0],
}
FLOATS = [T.F32, T.F16, T.BF16]


def random_matrix(rng, kind, rows, columns, fill=None, scales=SCALES):
    """A tensor's bytes and type. `fill` sets every byte but the f16 scales."""
    if kind in FLOATS:
        return gguf.quants.quantize(rng.standard_normal((rows, columns), np.float32), kind), kind
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows * columns // values, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    if kind == T.MXFP4:
        blocks[:, 0] = rng.integers(118, 124, len(blocks))  # its scale is a power of two
    for at in scales[kind]:
        deltas = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = deltas.view(np.uint8)
    return blocks.reshape(rows, -1), kind


def tensors_of(folder, **contents):
    """Write arrays, or pairs of bytes and type, and return them as Tensors by name."""
    path = folder / f"{len(list(folder.iterdir()))}.gguf"
    writer = gguf.GGUFWriter(path, "test")
    for name, content in contents.items():
        data, kind = content if isinstance(content, tuple) else (np.float32(content), T.F32)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return ModelFile(path).tensors


def engine_for(output, tokens, **options):
    sizes = dict.fromkeys(("layers", "hidden", "ffn", "heads", "kv_heads", "head_size"), 1)
    config = Config(vocab=tokens, context=tokens, norm_eps=0.0, **sizes)
    return Engine(Network(config, output, {}), **{"threads": 2, **options})


def run(output, tokens, **options):
    """The output's rows for ids 0 to tokens - 1, which must not depend on how they are batched."""
    engine = engine_for(output, tokens, **options)
    ids = list(range(tokens))
    (together,) = engine.evaluate(engine.sequence(outputs=[output]), ids, all_rows=True)
    if engine.logits.layout.causal:
        sequence, cut = engine.sequence(), max(0, tokens - 3)
        if cut:
            np.testing.assert_array_equal(
                engine.evaluate(sequence, ids[:cut])[0][0], together[cut - 1]
            )
        for token in ids[cut:]:
            np.testing.assert_array_equal(engine.evaluate(sequence, [token])[0][0], together[token])
    engine.close()
    return together
