"""Breaches of "Segments" and "Content hashes"."""

from dataclasses import replace

from reference.blocks import Method
from reference.conventions import Place
from reference.elements import BYTES, I32, Q4_0
from reference.records import RecordKind
from reference.segments import BlockEntry, Coding, Run
from reference.sessions import Span

from ..dice import Recipe
from ..draft import Draft, shape, track
from ..profiles import basis, predictor
from ..wire import counted, digest, u, v, vs
from .cases import LOSSY, ZEROS, Case, Cases, hold, lossy
from .container import rekeyed

NEAR_COPY = Recipe(Method.NEAR_COPY)


def edited(**edits: bytes) -> Case:
    return lambda d: hold(d, d.segment(edits=edits))


def with_profile(**edits: bytes) -> Case:
    return lambda d: hold(d, d.segment(profile=d.profile(predictor([16])), edits=edits))


def anchors(*rows: int) -> bytes:
    return counted(v(row) + u(64, 1) for row in rows)


def with_blocks(*planes: int) -> Case:
    """For a section of two planes."""

    def make(d: Draft) -> None:
        stored = d.segment([shape(), shape()], 2, Recipe(planes=planes[0]))
        entries = [BlockEntry(count, stored.segment.blocks[0].id) for count in planes]
        blocks = counted(v(entry.planes) + digest(entry.id) for entry in entries)
        payloads = [d.payloads[RecordKind.BLOCK, entries[0].id]]
        edits = {"blocks": blocks}
        hold(d, d.store(stored.segment, stored.shapes, stored.planes, payloads, None, edits))

    return make


def many_rows(d: Draft) -> None:
    stored = d.segment([shape(BYTES, 1)], 513, Recipe(ranges=ZEROS))
    d.session(track(stored, Span(stored.after(1), 1)))


def profile_key(d: Draft) -> None:
    hold(d, d.segment(profile=rekeyed(d, RecordKind.PROFILE, d.profile(predictor([16])))))


def base_too_short(d: Draft) -> None:
    hold(d, d.segment([shape()], 2, base=d.segment(), base_row=1))


def lossy_in_two_blocks(d: Draft) -> None:
    shapes, profile = [shape(), shape()], d.profile(basis([16, 16]))
    whole = d.segment(shapes, 2, Recipe(1, ranges=LOSSY), profile=profile, lossy=True)
    payload = d.payloads[RecordKind.BLOCK, whole.segment.blocks[0].id]
    halves = replace(whole.segment, blocks=[BlockEntry(1, 0)] * 2)
    hold(d, d.store(halves, shapes, whole.planes, [payload] * 2))


def lossy_with_predictor(d: Draft) -> None:
    profile = d.profile(basis([16]), predictor([16]))
    good = d.segment([shape()], 2, Recipe(1, ranges=LOSSY), profile=profile, lossy=True)
    payload = d.payloads[RecordKind.BLOCK, good.segment.blocks[0].id]
    hold(d, d.store(replace(good.segment, predictor=1), good.shapes, good.planes, [payload]))


def wrong_id(d: Draft) -> None:
    stored = d.segment()
    key = stored.segment.blocks[0].id
    hold(d, stored)
    payload = d.payloads[RecordKind.BLOCK, key]
    d.append(RecordKind.BLOCK, key, payload[:-1] + bytes([payload[-1] ^ 1]))


def unlinked(d: Draft) -> None:
    """A chain's block has the id that it would have in no chain."""
    plain = d.segment()
    edits = {"blocks": counted([v(1) + digest(plain.segment.blocks[0].id)])}
    hold(d, d.segment(profile=d.profile(predictor([16])), edits=edits))


CASES: Cases = {
    "place_rows": lambda d: hold(d, d.segment(parent=Place(513, 1))),
    "segment_rows-more": many_rows,
    "segment_rows-zero": edited(rows=v(0)),
    "block_planes": with_blocks(2, 0),
    "blocks_cover": with_blocks(1),
    "anchor_count": edited(anchors=anchors(0, 0, 0, 1, 1)),
    "anchor_row": edited(anchors=anchors(2)),
    "enumeration-coding": edited(coding=v(7)),
    "structure_long-segment": edited(end=b"\0"),
    "flag-rotated": with_profile(rotated=v(2)),
    "profile_zero": with_profile(profile=digest(0)),
    "profile_key": profile_key,
    "predictor_index": lambda d: hold(
        d, d.segment(profile=d.profile(predictor([16])), predictor=1)
    ),
    "segment_position": lambda d: hold(
        d, d.segment(profile=d.profile(predictor([16])), position=2**32)
    ),
    "profile_predictable": lambda d: hold(
        d, d.segment([shape(I32, 16)], profile=d.profile(predictor([16])))
    ),
    "profile_widths": lambda d: hold(d, d.segment(profile=d.profile(predictor([32])))),
    "base_root": edited(coding=vs(Coding.BASE, 0)),
    "base_rows": base_too_short,
    "base_of_base": lambda d: hold(
        d, d.segment([shape()], 2, NEAR_COPY, base=d.segment(base=d.segment()))
    ),
    "base_modelled": lambda d: hold(
        d, d.segment([shape()] * 2, base=d.segment([shape()] * 2, run=Run(1, 0, 0, [1, 2])))
    ),
    "base_lossy-exact_base": lambda d: hold(d, lossy(d, base=d.segment())),
    "base_lossy-lossy_base": lambda d: hold(d, d.segment([shape()], 2, NEAR_COPY, base=lossy(d))),
    "source_rows": lambda d: hold(d, lossy(d, edits={"source": v(3) + digest(1)})),
    "lossy_blocks": lossy_in_two_blocks,
    "lossy_types": lambda d: hold(
        d,
        d.segment(
            [shape(Q4_0, 32)],
            2,
            Recipe(1, ranges=LOSSY),
            profile=d.profile(basis([32])),
            lossy=True,
        ),
    ),
    "lossy_predictor": lossy_with_predictor,
    "exact_predictor": lambda d: hold(d, d.segment(profile=d.profile(basis([16])))),
    "block_id-link": unlinked,
    "block_id-content": wrong_id,
    "limit_blocks": edited(blocks=v(2049)),
}
