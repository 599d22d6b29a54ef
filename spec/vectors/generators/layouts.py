"""Places planes, tables and arrays in a file, and writes layouts."""

from collections.abc import Sequence

from reference.layouts import Arrangement, Array, Layout, Plane, RecordTable, Section

from .wire import counted, v, vs

GAP = 2  # bytes before each section, table and array


def lay_out(
    sections: Sequence[Section], tables: Sequence[RecordTable], arrays: Sequence[Array]
) -> tuple[Layout, int]:
    """Each part goes after the one before, moved by the offset that it has. Gives the size too."""
    layout, at = Layout(list(sections), [], []), 0
    for section in sections:
        at += GAP
        for plane in section.planes:
            plane.offset += at
            part = section.rows * plane.shape.size // max(plane.heads, 1)
            at = plane.offset + max(plane.heads - 1, 0) * plane.stride + part
    for table in tables:
        layout.tables.append(table._replace(offset=at + GAP + table.offset))
        at = layout.tables[-1].offset + 4 * table.records * table.words
    for array in arrays:
        layout.arrays.append(array._replace(offset=at + GAP + array.offset))
        at = layout.arrays[-1].offset + array.size
    return layout, at


def plane_bytes(plane: Plane) -> bytes:
    fields = vs(plane.shape.type.id, plane.shape.size, plane.role, plane.arrangement)
    by_head = plane.arrangement == Arrangement.BY_HEAD
    return fields + (vs(plane.heads, plane.stride, 0) if by_head else b"")


def section_bytes(section: Section) -> bytes:
    return (
        vs(section.rows, section.first_position, section.sliding)
        + counted(map(plane_bytes, section.planes))
        + b"".join(v(plane.offset) for plane in section.planes)
        + counted(vs(run.start, len(run)) for run in section.runs)
    )


def layout_bytes(layout: Layout) -> bytes:
    return (
        counted(map(section_bytes, layout.sections))
        + counted(vs(*table) for table in layout.tables)
        + counted(vs(array.offset, array.size, array.type.id) for array in layout.arrays)
    )
