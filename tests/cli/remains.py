"""Looks for what an archive's file still holds, whether or not any session or index leads to it."""

import contextlib
from pathlib import Path

import numpy as np
from reference.blocks import open_block
from reference.elements import I32, Shape
from reference.records import RecordKind, search
from reference.rules import Rejected
from reference.segments import read_segment

TOKEN, MOST_ROWS = Shape(I32, 4), 512


def token_runs(file):
    """Yields the content of every block that can be read as tokens, even if no segment has it."""
    records, counts = list(search(file)), {}
    for record in records:
        if record.kind == RecordKind.SEGMENT:
            segment = read_segment(record.unchecked)
            counts |= {block.id: [segment.rows] for block in segment.blocks}
    for record in records:
        if record.kind != RecordKind.BLOCK or len(record.unchecked) > 2 * MOST_ROWS:
            continue
        for rows in counts.get(record.key, range(1, MOST_ROWS + 1)):
            with contextlib.suppress(Rejected):
                block = open_block(record.unchecked, [TOKEN], rows)
                content = bytes(block.plane(TOKEN, None, None))
                block.end()
                yield content


def has_word(archive, word):
    """Tells whether the word, or a tiny model's tokens of it, is in the archive or beside it."""
    tokens = np.array([byte + 3 for byte in word.encode()], "<i4").tobytes()
    paths = [*Path().glob(f"{archive}*"), *Path().glob(f"{archive}.*/*")]
    contents = [path.read_bytes() for path in paths if path.is_file()]
    contents += token_runs(Path(archive).read_bytes())
    return any(word.encode() in content or tokens in content for content in contents)
