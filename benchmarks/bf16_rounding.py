"""What BF16 dot instructions would cost in quality: they round each product's input to BF16.

It gives a BF16 file's mean KL divergence from the F16 file, as it runs and with that rounding.

    python benchmarks/bf16_rounding.py f16.gguf bf16.gguf /usr/share/common-licenses/GPL-3
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
from quality import WINDOW, log_softmax, mean_kl, ours

import nopal
from nopal.graph import ops


def rounded(x: np.ndarray) -> np.ndarray:
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


f16, bf16, text = map(Path, sys.argv[1:])
windows = [nopal.load_tokenizer(f16).encode(text.read_text())[:WINDOW]]
reference = [log_softmax(np.float64(logits)) for logits in ours(f16, windows)]
today, linear = mean_kl(reference, map(np.float64, ours(bf16, windows))), ops.linear
with patch.object(
    ops, "linear", lambda x, *rest, **named: linear(ops.custom(rounded, x), *rest, **named)
):
    dotted = mean_kl(reference, map(np.float64, ours(bf16, windows)))
print(f"f32 arithmetic {today:.2e}; BF16 inputs {dotted:.2e}, {dotted / today:.0f} times that")
