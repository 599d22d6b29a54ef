"""format.md, "Rebuilding": the index, and the last commit, from the records alone."""

from contextlib import suppress
from typing import NamedTuple

from .census import meet
from .conventions import Cursor, h64, v_bytes
from .freed_space import FreedSpace, read_freed_space
from .index import Index, Table
from .records import RecordKind, search
from .rules import Rejected
from .slots import FIRST_RECORD, FREED_FEATURE, Commit, read_commit

TABLES: dict[int, Table] = {
    RecordKind.BLOCK: Table.BLOCKS,
    RecordKind.SEGMENT: Table.SEGMENTS,
    RecordKind.SESSION: Table.SESSIONS,
    RecordKind.USE: Table.USES,
    RecordKind.PROFILE: Table.PROFILES,
    RecordKind.FREE: Table.FREED,
    RecordKind.NOTE: Table.NOTES,
}


class Rebuilt(NamedTuple):
    entries: Index  # a session's value lacks its name
    records_lost: bool
    doubtful_before: int  # a session at a lower offset may have been replaced


def last_commit(file: bytes) -> Commit | None:
    found = None
    for record in search(file):
        sound = len(record.unchecked) == 40 and h64(record.unchecked) == record.checksum
        if record.kind == RecordKind.COMMIT and sound:
            commit = read_commit(Cursor(record.payload()))
            found = commit if commit.end == record.end else found
    return found


def last_freed_space(file: bytes) -> FreedSpace:
    found = FreedSpace()
    for record in search(file):
        if record.kind == RecordKind.FREE:
            with suppress(Rejected):
                found = read_freed_space(record)
    return found


def rebuild(file: bytes, commit: Commit) -> Rebuilt:
    index: Index = {}
    freed = last_freed_space(file) if commit.features & FREED_FEATURE else FreedSpace()
    removals, expected, unreadable = freed.removals, FIRST_RECORD, 0
    for record in search(file):
        if freed.contains(record.offset):
            continue
        if record.offset != freed.skip(expected):
            unreadable = record.offset
        expected = record.end
        meet("record", record.kind)
        if record.kind == RecordKind.REMOVAL:
            removals += 1
            index.pop((Table.SESSIONS, record.key), None)
            index.pop((Table.USES, record.key), None)
        elif record.kind in TABLES:
            index[TABLES[record.kind], record.key] = v_bytes(record.offset)
    if expected != len(file):
        unreadable = len(file)
    sessions = sum(table == Table.SESSIONS for table, _ in index)
    lost = (sessions, removals) != (commit.sessions, commit.removals)
    return Rebuilt(index, lost, unreadable if removals < commit.removals else 0)
