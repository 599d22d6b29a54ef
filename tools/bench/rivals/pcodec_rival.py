import functools
from typing import Any

import numpy as np
from pcodec import ChunkConfig, PagingSpec, standalone

from rivals.base import Array, Rival, array_rival


def compress(matrix: Array, chunk_for_each_row: bool) -> bytes:
    # It has no bf16, but it orders the bits of one just as it does those of an f16.
    values = matrix.view(np.float16) if matrix.dtype == np.uint16 else matrix.astype(np.int16)
    paging = PagingSpec.equal_pages_up_to(matrix.shape[1] if chunk_for_each_row else 1 << 18)
    return bytes(standalone.simple_compress(values.ravel(), ChunkConfig(paging_spec=paging)))


def decompress(frame: bytes, kind: np.dtype[Any]) -> Array:
    values: Array = standalone.simple_decompress(frame)
    return values.view(kind) if kind == np.uint16 else values.astype(kind)


def rivals(element: str) -> list[Rival]:
    return [
        array_rival(
            "pcodec, a chunk each" if apart else "pcodec",
            element,
            by_channel,
            functools.partial(compress, chunk_for_each_row=apart),
            decompress,
        )
        for by_channel, apart in ((False, False), (True, False), (True, True))
    ]
