"""Judges whether two engines' rows for the same tokens are those of one model.

tools/engine/row_agreement.h does the same for llama.cpp, with the same limits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ._arrays import Array


@dataclass(frozen=True, order=True)
class Limits:
    """The relative RMS errors of the planes, and the angle in radians, that rounding explains."""

    mean: float
    worst: float
    angle: float


# The keys say how coarsely the weights or the rows on either side were rounded.
LIMITS = {
    "float": Limits(0.04, 0.15, 0.02),
    "8 bits": Limits(0.08, 0.25, 0.02),
    "coarse": Limits(0.3, 0.7, 0.06),
}
# The lossy codec leaves large errors in the pairs that the model does not read.
MOST_LOSSY_ANGLE = 0.15
# The lossy codec keeps this many first rows exact. No tolerance would do for the others, as it
# keeps nothing of a head that hardly matters.
SINK_ROWS = 4


def row_errors(rows: Array, truth: Array) -> Array:
    """Returns the relative error of each token's row. The tokens are the last axis but one."""
    others = tuple(axis for axis in range(truth.ndim) if axis != truth.ndim - 2)
    squares = np.square(rows - truth).sum(others) / (np.square(truth).sum(others) + 1e-30)
    return np.asarray(np.sqrt(squares))


def relative_errors(planes: Sequence[Array], truths: Sequence[Array]) -> Array:
    """Returns the relative RMS error of each plane."""
    errors = [
        np.linalg.norm(plane.astype(float) - truth) / max(float(np.linalg.norm(truth)), 1e-30)
        for plane, truth in zip(planes, truths, strict=True)
    ]
    return np.array(errors)


def rope_angle(keys: Array, truth: Array, pairs: int) -> float:
    """Returns the RMS angle by which the pairs of channels in `keys` are turned from the truth.

    Rounding averages out of that, and another RoPE does not. Equal keys show no angle under either
    pairing, so the model's own need not be known.
    """

    def angle(x: slice, y: slice) -> float:
        ours, theirs = (a.astype(float) for a in (keys, truth))
        products = (ours[..., x] + 1j * ours[..., y]) * (theirs[..., x] - 1j * theirs[..., y])
        return float(np.sqrt(np.mean(np.angle(products.sum(axis=(0, 1))) ** 2)))

    return max(
        angle(slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)),
        angle(slice(0, pairs), slice(pairs, 2 * pairs)),
    )
