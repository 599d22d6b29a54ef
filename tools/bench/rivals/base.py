"""What a rival is, and how one that takes arrays is given a cache file."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray
from slot_files import plane_extents

Array = NDArray[Any]
Content = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Rival:
    name: str
    compress: Callable[[bytes], bytes]
    decompress: Callable[[bytes], Content]
    sampled: bool = False  # too slow for more than every sixteenth MiB


def matrices(content: Array, element: str) -> Iterator[Array]:
    """Views of the rows, by token. The scales and the codes of q8_0 are apart."""
    for offset, tokens, row_bytes in plane_extents(content.data):
        rows = content[offset : offset + tokens * row_bytes].reshape(tokens, -1)
        if element == "q8_0":
            groups = rows.reshape(tokens, -1, 34)
            yield groups[:, :, :2].view(np.uint16)
            yield groups[:, :, 2:].view(np.int8)
        else:
            yield rows.view(np.uint16)


def array_rival(
    name: str,
    element: str,
    by_channel: bool,
    compress: Callable[[Array], bytes],
    decompress: Callable[[bytes, np.dtype[Any]], Array],
) -> Rival:
    """It gets each plane as a matrix of its own, and zstd gets the file with the rows blanked."""

    def compress_file(content: bytes) -> bytes:
        rest = np.frombuffer(content, np.uint8).copy()
        parts = []
        for matrix in matrices(rest, element):
            rows = matrix.reshape(len(matrix), -1)
            parts.append(compress(np.ascontiguousarray(rows.T if by_channel else rows)))
            matrix[...] = 0
        parts.insert(0, zstandard.compress(rest.data))
        return b"".join(len(part).to_bytes(4, "little") + part for part in parts)

    def decompress_file(frame: bytes) -> Content:
        stream = io.BytesIO(frame)

        def part() -> bytes:
            return stream.read(int.from_bytes(stream.read(4), "little"))

        content = np.frombuffer(bytearray(zstandard.decompress(part())), np.uint8)
        for matrix in matrices(content, element):
            values = decompress(part(), matrix.dtype)
            if by_channel:
                values = values.reshape(-1, len(matrix)).T
            matrix[...] = values.reshape(matrix.shape)
        return content.data

    return Rival(
        f"{name}, by {'channel' if by_channel else 'token'}", compress_file, decompress_file
    )
