"""Plain f16 slot files of any size, for the rows that no model has time to compute."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float16]


def read_planes(path: Path) -> list[Rows]:
    """The K planes and then the V planes of a one-section f16 slot that `capture` wrote."""
    content = np.memmap(path, np.uint8, "r")
    version, tokens = struct.unpack_from("<II", content.data, 4)
    offset = 12 + 4 * tokens + 8 + 12 * tokens + 4
    (layers,) = struct.unpack_from("<I", content.data, offset)
    offset += 4 if version < 4 else 12
    planes = []
    for _ in range(2 * layers):
        (row_bytes,) = struct.unpack_from("<Q", content.data, offset + 4)
        rows = content[offset + 12 : offset + 12 + tokens * row_bytes]
        planes.append(rows.view(np.float16).reshape(tokens, -1))
        offset += 12 + tokens * row_bytes
    return planes


def write_slot(
    path: Path, tokens: NDArray[np.int32], layers: int, plane: Callable[[int], Rows]
) -> None:
    count = len(tokens)
    cells = np.stack([np.arange(count), np.ones(count), np.zeros(count)], axis=1).astype("<i4")
    with path.open("wb") as file:
        file.write(struct.pack("<4sII", b"qsgg", 2, count) + tokens.astype("<i4").tobytes())
        file.write(struct.pack("<II", 1, count) + cells.tobytes() + struct.pack("<II", 0, layers))
        for index in range(2 * layers):
            rows = plane(index)
            file.write(struct.pack("<iQ", 1, 2 * rows.shape[1]) + rows.tobytes())


def write_noise_slot(path: Path, count: int, layers: int, width: int, seed: int) -> None:
    """Gaussian rows. The files of one seed are prefixes of one another."""

    def plane(index: int) -> Rows:
        rng = np.random.default_rng([seed, index])
        return rng.standard_normal((count, width), np.float32).astype(np.float16)

    write_slot(path, np.random.default_rng(seed).integers(0, 250, count, np.int32), layers, plane)
