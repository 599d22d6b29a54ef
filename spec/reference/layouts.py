"""format.md, "Layouts": where in a file its rows, tables and arrays lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from .arrays import Bytes
from .census import meet
from .conventions import MIB, Cursor
from .elements import I32, TYPES, ElementType, Shape
from .rules import Rule, require


class Arrangement(IntEnum):
    BY_ROW = 0
    TRANSPOSED = 1
    BY_HEAD = 2


@dataclass
class Plane:
    shape: Shape
    role: int
    arrangement: Arrangement
    heads: int = 1
    stride: int = 0
    offset: int = 0


class Section(NamedTuple):
    rows: int
    first_position: int
    sliding: bool
    planes: list[Plane]
    runs: list[range]  # of cells

    @property
    def shapes(self) -> list[Shape]:
        return [plane.shape for plane in self.planes]


class RecordTable(NamedTuple):
    offset: int
    records: int
    words: int
    token_word: int


class Array(NamedTuple):
    offset: int
    size: int
    type: ElementType


class Layout(NamedTuple):
    sections: list[Section]
    tables: list[RecordTable]
    arrays: list[Array]


def read_type(cursor: Cursor) -> ElementType:
    return TYPES[cursor.one_of(len(TYPES))]


def read_offset(cursor: Cursor) -> int:
    return cursor.at_most(2**46, Rule.OFFSET)


def read_plane(cursor: Cursor) -> Plane:
    kind, size = read_type(cursor), cursor.at_most(MIB, Rule.LIMIT_ROW)
    require(size > 0 and size % kind.unit == 0, Rule.ROW_SIZE)
    plane = Plane(Shape(kind, size), cursor.one_of(3), Arrangement(cursor.one_of(3)))
    meet("type", kind.name)
    meet("role", plane.role)
    meet("arrangement", plane.arrangement.name.lower())
    if plane.arrangement == Arrangement.TRANSPOSED:
        require(not kind.quantised, Rule.TRANSPOSED_QUANTISED)
    if plane.arrangement == Arrangement.BY_HEAD:
        plane.heads, plane.stride = cursor.v(), cursor.v()
        require(plane.heads * plane.stride <= 2**46, Rule.STRIDE)
        cursor.at_most(2**32 - 1, Rule.LAYER)
        require(plane.heads > 0 and size // kind.unit % plane.heads == 0, Rule.HEAD_PARTS)
    return plane


def read_section(cursor: Cursor, runs_left: int) -> Section:
    rows = cursor.at_most(2**24, Rule.LIMIT_ROWS)
    first_position = cursor.at_most(2**31 - 1, Rule.SECTION_POSITION)
    sliding = cursor.flag()
    planes = [read_plane(cursor) for _ in range(cursor.at_most(2048, Rule.LIMIT_PLANES))]
    require(planes != [], Rule.SECTION_PLANES)
    for plane in planes:
        plane.offset = read_offset(cursor)
    runs = []
    for _ in range(cursor.at_most(runs_left, Rule.LIMIT_RUNS)):
        first = cursor.v()
        runs.append(range(first, first + cursor.v()))
    covered = 0
    for run in sorted(runs, key=lambda run: run.start):
        require(run.start == covered and run.stop > run.start, Rule.RUNS_COVER)
        covered = run.stop
    require(covered == rows, Rule.RUNS_COVER)
    meet("sliding", sliding)
    meet("cells", "none" if not runs else "in order" if len(runs) == 1 else "shuffled")
    return Section(rows, first_position, sliding, planes, runs)


def read_table(cursor: Cursor) -> RecordTable:
    offset, records = read_offset(cursor), cursor.at_most(2**24, Rule.LIMIT_RECORDS)
    table = RecordTable(offset, records, cursor.at_most(16, Rule.LIMIT_WORDS), cursor.v())
    require(table.token_word < table.words, Rule.TOKEN_WORD)
    return table


def read_array(cursor: Cursor) -> Array:
    array = Array(read_offset(cursor), cursor.v(), read_type(cursor))
    require(not array.type.quantised, Rule.ARRAY_QUANTISED)
    require(array.size % array.type.unit == 0, Rule.ARRAY_UNITS)
    return array


def read_layout(cursor: Cursor) -> Layout:
    sections: list[Section] = []
    for _ in range(cursor.at_most(1024, Rule.LIMIT_SECTIONS)):
        runs = sum(len(section.runs) for section in sections)
        sections.append(read_section(cursor, 2**20 - runs))
    tables = [read_table(cursor) for _ in range(cursor.at_most(2**16, Rule.LIMIT_PARTS))]
    arrays = [read_array(cursor) for _ in range(cursor.at_most(2**16, Rule.LIMIT_PARTS))]
    return Layout(sections, tables, arrays)


def is_detached(layout: Layout, size: int, tokens: int | None) -> bool:
    return tokens is not None and layout.sections[0].planes[0].offset == size


def extents(layout: Layout, detached: bool) -> Iterator[tuple[int, int]]:
    """The offset and size of everything that is no gap."""
    for section in layout.sections[detached:]:
        for plane in section.planes:
            part = section.rows * plane.shape.size // plane.heads
            if plane.heads == 1 or plane.stride == part:
                yield plane.offset, part * plane.heads
            else:
                yield from ((plane.offset + h * plane.stride, part) for h in range(plane.heads))
    yield from ((table.offset, 4 * table.records * table.words) for table in layout.tables)
    yield from ((array.offset, array.size) for array in layout.arrays)


def gaps(layout: Layout, size: int, tokens: int | None) -> list[range]:
    found, at = [], 0
    for offset, length in sorted(extents(layout, is_detached(layout, size, tokens))):
        if length:
            require(offset + length <= size, Rule.PART_OUTSIDE)
            require(offset >= at, Rule.PARTS_OVERLAP)
            found.append(range(at, offset))
            at = offset + length
    return [gap for gap in [*found, range(at, size)] if gap]


def is_token_list(section: Section, tokens: int) -> bool:
    plane = section.planes[0]
    return (
        (section.rows, section.first_position, section.sliding) == (tokens, 0, False)
        and section.shapes == [Shape(I32, 4)]
        and (plane.role, plane.arrangement) == (0, Arrangement.BY_ROW)
        and len(section.runs) <= 1
    )


def check_layout(layout: Layout, size: int, tokens: int | None) -> None:
    if tokens is not None:
        has_list = bool(layout.sections) and is_token_list(layout.sections[0], tokens)
        require(has_list, Rule.TOKEN_LIST)
    detached = is_detached(layout, size, tokens)
    meet("token list", "none" if tokens is None else "detached" if detached else "in the file")
    for count, _ in enumerate(extents(layout, detached), 1 + detached):
        require(count <= 2**16, Rule.LIMIT_PARTS)
    gaps(layout, size, tokens)


def scatter(file: Bytes, section: Section, plane: Plane, rows: Bytes) -> None:
    """Puts a plane's rows where they lie in the file."""
    size, unit = plane.shape.size, plane.shape.type.unit
    cells = rows.copy()
    cells[[cell for run in section.runs for cell in run]] = rows
    if plane.arrangement == Arrangement.TRANSPOSED:
        cells = cells.reshape(section.rows, size // unit, unit).transpose(1, 0, 2)
        file[plane.offset : plane.offset + cells.size] = cells.ravel()
        return
    part = size // plane.heads
    for h in range(plane.heads):
        start = plane.offset + h * plane.stride
        file[start : start + section.rows * part] = cells[:, h * part : (h + 1) * part].ravel()
