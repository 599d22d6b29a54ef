"""Breaches of "Layouts" and "Skeletons"."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reference.conventions import MIB
from reference.elements import BYTES, F8_E4M3, F8_E5M2, F16, I32, Q8_0, Shape
from reference.layouts import Arrangement, Plane, RecordTable, Section
from reference.sessions import Chunk

from ..dice import Recipe
from ..draft import Draft, Track, shape, track
from ..wire import sv, v, vs
from .cases import ZEROS, Case, Cases, hold

BYTE = shape(BYTES, 1)


def with_section(**changes: Any) -> Case:
    def make(d: Draft) -> None:
        section, spans = track(d.segment())
        d.session(Track(section._replace(**changes), spans))

    return make


def with_plane(stored: Shape = BYTE, /, **changes: Any) -> Case:
    def make(d: Draft) -> None:
        rows = track(d.segment([stored]))
        rows.section.planes[0] = replace(rows.section.planes[0], **changes)
        d.session(rows)

    return make


def no_rows(shapes: Sequence[Shape]) -> Track:
    planes = [Plane(each, 0, Arrangement.BY_ROW) for each in shapes]
    return Track(Section(0, 0, False, planes, []), [])


def with_table(records: int, words: int, token_word: int, runs: bytes) -> Case:
    return lambda d: d.session(tables=[(RecordTable(0, records, words, token_word), runs)])


def overlap(d: Draft) -> None:
    rows = track(d.segment([BYTE, BYTE]))
    rows.section.planes[1].offset = -1
    d.session(rows)


def with_token_list(**changes: Any) -> Case:
    def make(d: Draft) -> None:
        section, spans = d.token_list(1, 2)
        d.session(Track(section._replace(**changes), spans), listed=True)

    return make


def claimed_section(rows: int, runs: bytes) -> Case:
    """It only claims so many rows or runs."""
    layout = v(1) + vs(rows, 0, 0) + vs(1, BYTES.id, 1, 0, 0) + v(0) + runs + vs(0, 0)
    return lambda d: d.session(more_bytes=4, edits={"size": v(rows)}, body={"layout": layout})


def by_head(heads: int, stride: int, layer: int) -> Case:
    """A plane of no rows, which cannot lie outside the file."""
    plane = vs(BYTES.id, heads, 0, Arrangement.BY_HEAD, heads, stride, layer)
    layout = v(1) + vs(0, 0, 0) + v(1) + plane + vs(0, 0) + vs(0, 0)
    return lambda d: d.session(more_bytes=4, body={"layout": layout})


def many_heads(d: Draft) -> None:
    heads = 2**16 + 1
    rows = track(d.segment([shape(BYTES, heads)], 1, Recipe(ranges=ZEROS)))
    plane = rows.section.planes[0]
    plane.arrangement, plane.heads, plane.stride = Arrangement.BY_HEAD, heads, 2
    d.session(rows)


CASES: Cases = {
    "enumeration-type": lambda d: d.session(no_rows([Shape(BYTES._replace(id=13), 1)])),
    "feature_missing-plane": lambda d: hold(d, d.segment([shape(F8_E4M3)])),
    "feature_missing-array": lambda d: d.session(arrays=[(F8_E5M2, [d.chunk(shape(F8_E5M2))])]),
    "enumeration-role": with_plane(role=3),
    "enumeration-arrangement": with_plane(arrangement=3),
    "flag-sliding": with_section(sliding=2),
    "section_position": with_section(first_position=2**31),
    "section_planes": lambda d: d.session(no_rows([])),
    "runs_cover-twice": with_section(runs=[range(1), range(1)]),
    "runs_cover-fewer": with_section(runs=[range(1)]),
    "runs_cover-empty_run": with_section(runs=[range(0), range(2)]),
    "row_size-unit": lambda d: d.session(no_rows([Shape(F16, 3)])),
    "row_size-zero": lambda d: d.session(no_rows([Shape(F16, 0)])),
    "transposed_quantised": with_plane(shape(Q8_0, 32), arrangement=Arrangement.TRANSPOSED),
    "head_parts": with_plane(shape(F16, 3), arrangement=Arrangement.BY_HEAD, heads=2, stride=6),
    "stride": by_head(3, 2**46 // 3 + 1, 0),
    "layer": by_head(1, 0, 2**32),
    "offset": lambda d: d.session(more_bytes=4, body={"layout": vs(0, 1, 2**46 + 1, 0, 1, 0, 0)}),
    "array_quantised": lambda d: d.session(arrays=[(Q8_0, [d.chunk(shape(Q8_0, 32))])]),
    "array_units": lambda d: d.session(arrays=[(I32, [Chunk(6, d.chunk(shape(I32, 1)).block)])]),
    "token_word": with_table(1, 2, 2, v(1) + sv(1) * 2),
    "part_outside": lambda d: d.session(track(d.segment()), more_bytes=-1),
    "parts_overlap": overlap,
    "token_list-sliding": with_token_list(sliding=True),
    "token_list-rows": lambda d: d.session(d.token_list(1, 2), listed=True, edits={"tokens": v(2)}),
    "table_runs-more": with_table(2, 1, 0, v(3) + sv(1)),
    "table_runs-empty": with_table(2, 1, 0, v(0) + sv(1) + v(2) + sv(1)),
    "limit_rows": claimed_section(2**24 + 1, vs(1, 0, 2**24 + 1)),
    "limit_runs": claimed_section(2**20 + 1, v(2**20 + 1) + vs(0, 1) * (2**20 + 1)),
    "limit_records": lambda d: d.session(
        edits={"size": v(4 * (2**24 + 1))},
        body={"layout": vs(0, 1, 0, 2**24 + 1, 1, 0, 0), "skeleton": v(2**24 + 1) + sv(0)},
    ),
    "limit_words": with_table(1, 17, 0, v(1) + sv(1) * 17),
    "limit_row": lambda d: hold(d, d.segment([shape(BYTES, MIB + 1)], 1, Recipe(ranges=ZEROS))),
    "limit_sections": lambda d: d.session(*(no_rows([BYTE]) for _ in range(1025))),
    "limit_planes": lambda d: d.session(no_rows([BYTE] * 2049)),
    "limit_parts": many_heads,
}
