"""format.md, "Skeletons": the bytes that are neither rows nor arrays."""

import struct
from collections.abc import Iterator

from .census import meet
from .conventions import Cursor
from .layouts import RecordTable, gaps
from .rules import Rule
from .sessions import Session


def read_records(cursor: Cursor, table: RecordTable, tokens: list[int]) -> list[bytes]:
    meet("token word", table.token_word != 0)
    records: list[bytes] = []
    words = [0] * table.words
    while len(records) < table.records:
        length = cursor.between(1, table.records - len(records), Rule.TABLE_RUNS)
        steps = [cursor.sv() for _ in words]
        for _ in range(length):
            words = [(word + step) % 2**32 for word, step in zip(words, steps, strict=True)]
            written = list(words)
            if table.token_word and words[0] < len(tokens):
                written[table.token_word] ^= tokens[words[0]] % 2**32
            records.append(struct.pack(f"<{table.words}I", *written))
    return records


def read_skeleton(session: Session, tokens: list[int]) -> Iterator[tuple[int, bytes]]:
    """Each gap, and each batch of a table's records, after its offset in the file."""
    cursor = Cursor(session.skeleton)
    for gap in gaps(session.layout, session.size, session.tokens):
        yield gap.start, cursor.take(len(gap))
    for table in session.layout.tables:
        records = read_records(cursor, table, tokens)
        for first in range(0, table.records, 4096):
            meet("batch of records", "later" if first else "first")
            yield table.offset + 4 * table.words * first, b"".join(records[first : first + 4096])
    cursor.end()
