"""format.md, "Records"."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from .conventions import MIB, Cursor, checksum32, h64
from .rules import Rejected, Rule, require
from .slots import FIRST_RECORD

HEADER_SIZE = 33


class RecordKind(IntEnum):
    BLOCK = 1
    SEGMENT = 2
    SESSION = 3
    REMOVAL = 4
    USE = 5
    INDEX = 6
    COMMIT = 7
    PROFILE = 8
    FREE = 9
    NOTE = 10


class Record(NamedTuple):
    offset: int
    kind: int
    key: int
    checksum: int
    unchecked: bytes

    @property
    def end(self) -> int:
        return self.offset + HEADER_SIZE + len(self.unchecked)

    def payload(self) -> bytes:
        require(h64(self.unchecked) == self.checksum, Rule.RECORD_PAYLOAD_CHECKSUM)
        return self.unchecked


def read_record(file: bytes, offset: int) -> Record:
    """`file` stops at the commit's end."""
    require(FIRST_RECORD <= offset <= len(file) - HEADER_SIZE, Rule.RECORD_BOUNDS)
    start = offset + HEADER_SIZE
    header = Cursor(file[offset:start])
    kind, size, key, checksum = header.u(8), header.u(32), header.digest(), header.u(64)
    require(header.u(32) == checksum32(header.data[:29], offset), Rule.RECORD_HEADER_CHECKSUM)
    require(kind in list(RecordKind), Rule.RECORD_KIND)
    require(size <= 40 * MIB, Rule.LIMIT_PAYLOAD)
    require(start + size <= len(file), Rule.RECORD_BOUNDS)
    return Record(offset, kind, key, checksum, file[start : start + size])


def search(file: bytes) -> Iterator[Record]:
    """Every record with a sound header; where there is none, it searches on byte by byte."""
    offset = FIRST_RECORD
    while offset < len(file):
        try:
            record = read_record(file, offset)
        except Rejected:
            offset += 1
        else:
            yield record
            offset = record.end
