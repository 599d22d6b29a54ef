"""format.md, "Freed space"."""

from typing import NamedTuple

from .conventions import Cursor
from .records import Record
from .rules import Rule, require
from .slots import FIRST_RECORD


class FreedSpace(NamedTuple):
    removals: int = 0
    ranges: tuple[range, ...] = ()

    def contains(self, offset: int) -> bool:
        return any(offset in freed for freed in self.ranges)

    def skip(self, offset: int) -> int:
        """Returns the first offset from there on that is not freed."""
        for freed in self.ranges:
            if offset in freed:
                offset = freed.stop
        return offset


def read_freed_space(record: Record) -> FreedSpace:
    cursor = Cursor(record.payload())
    removals, end, ranges = cursor.v(), FIRST_RECORD, []
    for _ in range(cursor.v()):
        begin = end + cursor.v()
        end = begin + cursor.v()
        require(end <= record.offset, Rule.FREED_RANGE)
        ranges.append(range(begin, end))
    cursor.end()
    return FreedSpace(removals, tuple(ranges))
