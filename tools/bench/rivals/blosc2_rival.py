import functools

import blosc2
import numpy as np

from rivals.base import Array, Rival, array_rival


def compress(matrix: Array, delta: bool) -> bytes:
    filters = [blosc2.Filter.SHUFFLE, *([blosc2.Filter.BYTEDELTA] if delta else [])]
    frame = blosc2.compress2(
        matrix,
        codec=blosc2.Codec.ZSTD,
        clevel=5,
        typesize=matrix.itemsize,
        filters=filters,
        filters_meta=[0, matrix.itemsize][: len(filters)],
        nthreads=1,
    )
    return bytes(frame)


def rivals(element: str) -> list[Rival]:
    return [
        array_rival(
            "blosc2 byte delta" if delta else "blosc2 shuffle",
            element,
            by_channel,
            functools.partial(compress, delta=delta),
            lambda frame, kind: np.frombuffer(blosc2.decompress2(frame, nthreads=1), kind),
        )
        for delta in (False, True)
        for by_channel in (False, True)
    ]
