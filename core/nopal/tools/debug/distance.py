"""How far apart two results are."""

import numpy as np

from nopal.graph.values import Floats


def distance(ours: Floats, theirs: Floats) -> float:
    """The worst token's error, relative to the size of its row. NaN is infinitely far."""
    with np.errstate(all="ignore"):
        exact = theirs.astype(np.float64)
        errors = np.linalg.norm(ours - exact, axis=-1)
        sizes = np.linalg.norm(exact, axis=-1)
        # A row of zeros, such as the padding token's, is measured against the usual size.
        relative = errors / np.maximum(sizes, 1e-3 * np.median(sizes) + 1e-30)
    return float(np.nan_to_num(relative, nan=np.inf, posinf=np.inf).max())
