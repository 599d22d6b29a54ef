"""format.md, "Segments"."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from .conventions import ROOT, Cursor, Place
from .rules import Rule, require


class Coding(IntEnum):
    NOTHING = 0
    PROFILE = 1
    BASE = 2
    LOSSY = 3
    REFINEMENT = 4
    RUN = 5
    RUN_AND_PROFILE = 6


class BlockEntry(NamedTuple):
    planes: int
    id: int


class Run(NamedTuple):
    layers: int
    identity: int
    earlier_terms: int
    tokens: list[int]


@dataclass
class Segment:
    parent: Place
    rows: int
    lead: int
    blocks: list[BlockEntry]
    coding: Coding
    profile: int = 0
    predictor: int = 0
    position: int = 0
    rotated: bool = False
    run: Run | None = None
    base: Place = ROOT

    @property
    def lossy(self) -> bool:
        return self.coding in (Coding.LOSSY, Coding.REFINEMENT)


def read_run(cursor: Cursor, rows: int) -> Run:
    return Run(
        layers=cursor.between(1, 1024, Rule.RUN_LAYERS),
        identity=cursor.u(64),
        earlier_terms=cursor.digest(),
        tokens=[cursor.at_most(2**31 - 1, Rule.RUN_TOKEN) for _ in range(rows)],
    )


def skip_source(cursor: Cursor, segment: Segment) -> None:
    cursor.kl()
    hashed = cursor.at_most(segment.rows, Rule.SOURCE_ROWS)
    for _ in {(segment.position + row) // 16 for row in range(hashed)}:
        cursor.digest()


def read_segment(payload: bytes) -> Segment:
    cursor = Cursor(payload)
    parent, rows, lead = cursor.place(), cursor.between(1, 512, Rule.SEGMENT_ROWS), cursor.u(64)
    blocks = [
        BlockEntry(cursor.v(), cursor.digest())
        for _ in range(cursor.at_most(2048, Rule.LIMIT_BLOCKS))
    ]
    require(all(block.planes > 0 for block in blocks), Rule.BLOCK_PLANES)
    for _ in range(cursor.at_most(2 * rows, Rule.ANCHOR_COUNT)):
        cursor.at_most(rows - 1, Rule.ANCHOR_ROW)
        cursor.u(64)
    segment = Segment(parent, rows, lead, blocks, Coding(cursor.one_of(len(Coding))))
    if segment.coding in (1, 3, 4, 6):
        segment.profile, segment.predictor = cursor.digest(), cursor.v()
        require(segment.profile != 0, Rule.PROFILE_ZERO)
    if segment.coding in (1, 3, 4, 5, 6):
        segment.position = cursor.at_most(2**32 - 1, Rule.SEGMENT_POSITION)
        segment.rotated = cursor.flag()
    if segment.coding in (5, 6):
        segment.run = read_run(cursor, rows)
    if segment.coding in (2, 4):
        segment.base = cursor.place()
        require(segment.base != ROOT, Rule.BASE_ROOT)
    if segment.coding == 3:
        skip_source(cursor, segment)
    cursor.end()
    return segment
