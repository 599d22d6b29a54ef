"""format.md, "Content hashes"."""

import struct
from collections.abc import Sequence

from .arrays import Bytes
from .conventions import DIGESTS, digest_bytes, h128, v_bytes
from .elements import Shape
from .segments import Coding, Segment


def row_sums(planes: Sequence[Bytes], first_plane: int) -> list[int]:
    return [
        sum(h128(row.tobytes(), index) for index, row in enumerate(rows, first_plane)) % DIGESTS
        for rows in zip(*planes, strict=True)
    ]


def block_id(shapes: Sequence[Shape], sums: list[int], link: int | None) -> int:
    parts = [v_bytes(len(shapes))]
    parts += [v_bytes(shape.type.id) + v_bytes(shape.size) for shape in shapes]
    parts += map(digest_bytes, sums if link is None else [*sums, link])
    return h128(b"".join(parts))


def first_link(segment: Segment, base: Segment | None) -> int | None:
    """None if the segment's blocks are no chain."""
    if segment.coding == Coding.NOTHING:
        return None
    parts = []
    if segment.profile or segment.run:
        parts.append(v_bytes(Coding.LOSSY if segment.lossy else segment.coding))
        if segment.profile:
            parts += [digest_bytes(segment.profile), v_bytes(segment.predictor)]
        parts += [v_bytes(segment.position), v_bytes(segment.rotated)]
    if run := segment.run:
        parts += [v_bytes(run.layers), struct.pack("<Q", run.identity)]
        parts += [digest_bytes(run.earlier_terms), *map(v_bytes, run.tokens)]
    if base:
        parts += [v_bytes(segment.base.rows), *(digest_bytes(block.id) for block in base.blocks)]
    return h128(b"".join(parts))


def lossy_sums(segment: Segment) -> list[int]:
    """What stands for the sums of a lossy segment's rows in a session's digest."""
    return [row << 64 | segment.lead for row in range(segment.rows)]


def row_term(section: int, row: int, total: int) -> int:
    return total * (h128(struct.pack("<II", section, row)) | 1)


def chunk_term(block: int, offset: int) -> int:
    return h128(digest_bytes(block), offset)
