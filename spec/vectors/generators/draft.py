"""Builds an archive part by part. Ids and digests are of what the reference decoder gives."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from reference import Archive, Decoder, Gguf, Rejected
from reference.arrays import Bytes
from reference.bases import Basis
from reference.blocks import ExactBlock, Method
from reference.content_hashes import block_id, first_link, row_sums
from reference.conventions import DIGESTS, ROOT, Place, h128
from reference.elements import F16, I32, ElementType, Shape
from reference.forward import Network
from reference.identity import Model
from reference.layouts import Arrangement, Array, Plane, RecordTable, Section, gaps
from reference.lossy_codes import decode_coefficients, lanes_of
from reference.modelled import Forecast
from reference.profiled import Features
from reference.records import RecordKind
from reference.segments import BlockEntry, Coding, Run, Segment
from reference.sessions import Chunk, Codec, Session, Span
from reference.slots import QUICK_FEATURE, WIDE_FEATURE
from reference.states import StateMethod
from reference.synthesis import synthesise
from tiny_model import model_bytes

from .container import Container
from .dice import Dice, Recipe, block_payload, exact_distances, invented_streams, lossy_references
from .layouts import lay_out, layout_bytes
from .profiles import Predictor, chunk_id, profile_payload
from .wire import Fields, counted, digest, f32, joined, packed, place, sv, text, u, v, vs

# How the reference can fail on a part that breaks a rule which it has been told to waive.
UNDECODABLE = (Rejected, ArithmeticError, LookupError, ValueError)


def shape(kind: ElementType = F16, channels: int = 16) -> Shape:
    return Shape(kind, channels // kind.values * kind.unit)


@cache
def gguf(name: str) -> Gguf:
    return Gguf([model_bytes(name)])


class Stored(NamedTuple):
    id: int
    segment: Segment
    shapes: Sequence[Shape]
    planes: list[Bytes]

    def after(self, rows: int | None = None) -> Place:
        return Place(self.segment.rows if rows is None else rows, self.id)


class Track(NamedTuple):
    """A section, and where its rows are stored."""

    section: Section
    spans: list[Span]


def track(stored: Stored, *spans: Span) -> Track:
    """By default, all the rows of that segment."""
    spans = spans or (Span(stored.after(), stored.segment.rows),)
    rows = sum(span.rows for span in spans)
    planes = [
        Plane(each, 0 if each.type.id < 2 else 1 + number % 2, Arrangement.BY_ROW)
        for number, each in enumerate(stored.shapes)
    ]
    return Track(Section(rows, 0, False, planes, [range(rows)]), list(spans))


class Uncommitted(Archive):
    def __init__(self, container: Container) -> None:
        self.container = container
        self.features = WIDE_FEATURE  # Even a draft that lacks the bit is decoded, to be made.
        self.segments = {}

    def payload(self, kind: RecordKind, key: int) -> bytes:
        return self.container.payloads[kind, key]


def segment_payload(segment: Segment, edits: Fields) -> bytes:
    fields = {
        "parent": place(segment.parent),
        "rows": v(segment.rows),
        "lead": u(64, segment.lead),
        "blocks": counted(v(block.planes) + digest(block.id) for block in segment.blocks),
        "anchors": v(0),
        "coding": v(segment.coding),
    }
    if segment.coding in (1, 3, 4, 6):
        fields |= {"profile": digest(segment.profile), "predictor": v(segment.predictor)}
    if segment.coding in (1, 3, 4, 5, 6):
        fields |= {"position": v(segment.position), "rotated": v(segment.rotated)}
    if run := segment.run:
        fields["run"] = v(run.layers) + u(64, run.identity) + digest(0) + vs(*run.tokens)
    if segment.coding in (2, 4):
        fields["base"] = place(segment.base)
    if segment.coding == 3:
        fields |= {"kl": f32(0.01), "source": v(0)}
    return joined(fields | {"end": b""}, edits)


class Draft(Container):
    def __init__(self, seed: str) -> None:
        super().__init__()
        self.chance = random.Random(seed)
        self.decoder = Decoder(Uncommitted(self), max_size=2**27)
        self.model_name: str | None = None

    def use_model(self, name: str) -> Network:
        self.model_name, self.decoder.model = name, gguf(name)
        return Network(gguf(name), b"")

    def add_once(self, kind: RecordKind, key: int, payload: bytes) -> int:
        if (kind, key) not in self.payloads:
            self.append(kind, key, payload)
        return key

    def bytes_chunk(self, content: bytes) -> Chunk:
        payload = vs(Method.PLAIN, 1) + packed(content)
        return Chunk(len(content), self.add_once(RecordKind.BLOCK, chunk_id(content), payload))

    def chunk(self, row: Shape, rows: int = 1, recipe: Recipe | None = None) -> Chunk:
        segment = Segment(ROOT, rows, 0, [], Coding.NOTHING)
        (payload,), planes = self.exact_blocks(segment, [row], [recipe or Recipe()], None, None)
        key = block_id([row], row_sums(planes, 0), None)
        return Chunk(rows * row.size, self.add_once(RecordKind.BLOCK, key, payload))

    def profile(self, *predictors: Predictor, **edits: bytes) -> int:
        for entry in predictors:
            for chunk in entry.chunks():
                self.bytes_chunk(chunk)
        payload = profile_payload(predictors, edits)
        return self.add_once(RecordKind.PROFILE, h128(payload), payload)

    def exact_blocks(
        self,
        segment: Segment,
        shapes: list[Shape],
        recipes: Sequence[Recipe],
        base: list[Bytes] | None,
        forecast: Forecast | None,
    ) -> tuple[list[bytes], list[Bytes]]:
        features = None
        if any(recipe.method == Method.PROFILED for recipe in recipes):
            predictor = self.decoder.predictor(segment, shapes)
            assert not isinstance(predictor, Basis)
            features = Features(predictor, segment.rows, segment.position, segment.rotated)
        payloads = []
        planes: list[Bytes] = []
        for recipe in recipes:
            distances = exact_distances(recipe.method, segment.rows, self.chance)
            streams = invented_streams(recipe, distances, self.chance)
            method = Method(recipe.method)
            self.features |= QUICK_FEATURE if method == Method.QUICK else 0
            dice = Dice(method.lanes, self.chance) if method.lanes else None
            block = ExactBlock(method, streams, dice, segment.rows)
            for each in shapes[len(planes) :][: recipe.planes or None]:
                plane_base = base[len(planes)] if base else None
                plane_base = forecast.base(planes) if forecast else plane_base
                planes.append(block.plane(each, plane_base, features))
            payloads.append(block_payload(recipe, streams, dice))
        return payloads, planes

    def lossy_block(
        self, segment: Segment, shapes: list[Shape], recipe: Recipe, base: list[Bytes] | None
    ) -> tuple[list[bytes], list[Bytes]]:
        basis = self.decoder.predictor(segment, shapes)
        assert isinstance(basis, Basis)
        most = recipe.ranges.get(12, (0, 127))[1]
        references = lossy_references(segment.rows, most, self.chance)
        streams = invented_streams(recipe, references, self.chance)
        dice = Dice(lanes_of(recipe.quick), self.chance)
        self.features |= QUICK_FEATURE if recipe.quick else 0
        coefficients = decode_coefficients(
            recipe.method, streams, dice, basis, segment.rows, recipe.quick
        )
        planes = synthesise(coefficients, basis, segment, shapes, base)
        return [block_payload(recipe, streams, dice)], planes

    def segment(
        self,
        shapes: Sequence[Shape] = (shape(),),
        rows: int = 2,
        *recipes: Recipe,
        parent: Place = ROOT,
        profile: int = 0,
        predictor: int = 0,
        position: int = 0,
        rotated: bool = False,
        lossy: bool = False,
        base: Stored | None = None,
        base_row: int = 0,
        run: Run | None = None,
        earlier: Stored | None = None,
        edits: Fields | None = None,
    ) -> Stored:
        """`earlier` has the rows before a modelled segment's."""
        shapes, recipes = list(shapes), recipes or (Recipe(),)
        coding = 3 + bool(base) if lossy else 5 * bool(run) + bool(profile) + 2 * bool(base)
        entries, left = [], len(shapes)
        for recipe in recipes:
            entries.append(BlockEntry(recipe.planes or left, 0))
            left -= entries[-1].planes
        lead = self.chance.getrandbits(64) | 1 if lossy else 0
        segment = Segment(parent, rows, lead, entries, Coding(coding), profile, predictor)
        segment = replace(segment, position=position, rotated=rotated, run=run)
        base_planes = None
        if base:
            segment.base = base.after(base_row + 1)
            base_planes = [plane[base_row : base_row + rows] for plane in base.planes]
        forecast = None
        if run and self.model_name and recipes[0].method == Method.NEAR_COPY:
            before = earlier.planes if earlier else [np.zeros((0, s.size), "u1") for s in shapes]
            forecast = Forecast(self.use_model(self.model_name), segment, run, shapes, before)
        if lossy:
            payloads, planes = self.lossy_block(segment, shapes, recipes[0], base_planes)
        else:
            payloads, planes = self.exact_blocks(segment, shapes, recipes, base_planes, forecast)
        return self.store(segment, shapes, planes, payloads, base, edits)

    def store(
        self,
        segment: Segment,
        shapes: Sequence[Shape],
        planes: list[Bytes],
        payloads: list[bytes],
        base: Stored | None = None,
        edits: Fields | None = None,
    ) -> Stored:
        """Gives the blocks their ids, and appends them and the segment."""
        link, first, entries = first_link(segment, base.segment if base else None), 0, []
        for entry, payload in zip(segment.blocks, payloads, strict=True):
            covered = slice(first, first + entry.planes)
            key = block_id(shapes[covered], row_sums(planes[covered], first), link)
            entries.append(BlockEntry(entry.planes, self.add_once(RecordKind.BLOCK, key, payload)))
            link, first = None if link is None else key, covered.stop
        segment = replace(segment, blocks=entries)
        payload = segment_payload(segment, edits or {})
        key = self.add_once(RecordKind.SEGMENT, h128(payload), payload)
        return Stored(key, segment, shapes, planes)

    def token_list(self, *tokens: int) -> Track:
        content = u(32, *tokens)
        recipe = Recipe(given={stream: content[stream::4] for stream in range(4)})
        return track(self.segment([shape(I32, 1)], len(tokens), recipe))

    def session(
        self,
        *tracks: Track,
        name: bytes = b"a",
        codec: Codec = Codec.EXACT,
        listed: bool = False,
        tables: Sequence[tuple[RecordTable, bytes]] = (),
        arrays: Sequence[tuple[ElementType, Sequence[Chunk]]] = (),
        array_size: int | None = None,
        more_bytes: int = 0,
        code: bytes = b"",
        edits: Fields | None = None,
        body: Fields | None = None,
    ) -> int:
        """If `listed`, the first track is the token list. Tables come with their runs."""
        sections = [each.section for each in tracks]
        detached = codec >= Codec.TOKENS
        parts = [Array(0, array_size or sum(c.size for c in cs), kind) for kind, cs in arrays]
        layout, size = lay_out(sections[detached:], [table for table, _ in tables], parts)
        size += more_bytes
        if detached:
            sections[0].planes[0].offset = size
            layout.sections.insert(0, sections[0])
        tokens = sections[0].rows if listed else None
        model = Model(gguf(self.model_name).fingerprint if self.model_name else 0, b"", b"", 0, 0)
        spans = [[] if codec == Codec.CODED_TOKENS else each.spans for each in tracks]
        chunks = [list(each) for _, each in arrays]
        session = Session(name, codec, size, tokens, 0, model, [], layout, spans, chunks, code)

        if codec >= Codec.TOKENS:
            ending = vs(F16.id, F16.id, 0) + (text(code) if code else b"")
        else:
            gap_size = min(sum(map(len, gaps(layout, size, tokens))), 2**26)
            ending = bytes(gap_size) if gap_size > 64 else self.chance.randbytes(gap_size)
            ending = session.skeleton = ending + b"".join(runs for _, runs in tables)
        with suppress(*UNDECODABLE):
            if size <= self.decoder.max_size:
                decode = self.decoder.tokens if codec >= Codec.TOKENS else self.decoder.file
                session.digest = decode(session)[1] % DIGESTS
        payload = session_payload(session, ending, edits or {}, body or {})
        return self.append(RecordKind.SESSION, h128(name), payload, name)


def chunk_bytes(chunk: Chunk) -> bytes:
    state = v(0) + chunk.state.fields() if chunk.state else b""
    is_lossy = chunk.state and chunk.state.method == StateMethod.LOSSY
    return (
        state + (f32(0.01) + digest(1) if is_lossy else b"") + v(chunk.size) + digest(chunk.block)
    )


def session_payload(session: Session, ending: bytes, edits: Fields, body_edits: Fields) -> bytes:
    body = {
        "layout": layout_bytes(session.layout),
        "spans": b"".join(place(s.place) + v(s.rows) for each in session.spans for s in each),
        "chunks": b"".join(chunk_bytes(chunk) for each in session.chunks for chunk in each),
        "surprisals": text(b""),
        "skeleton": ending,
        "end": b"",
    }
    fields = {
        "name": text(session.name),
        "format": text(b"ggsq" if session.codec >= Codec.MODEL else b"opaque"),
        "codec": v(session.codec),
        "lossy": f32(0.01) + digest(1) if session.codec == Codec.LOSSY else b"",
        "cut_short": v(0),
        "origin": v(1),
        "size": v(session.size),
        "tokens": v(0 if session.tokens is None else session.tokens + 1),
        "times": sv(1_700_000_000 * 10**9) + sv(1_700_000_000),
        "digest": digest(session.digest),
        "weights": digest(session.model.weights),
        "settings": text(b""),
        "model_name": text(b""),
        "rotation": v(0),
        "kv_heads": v(0),
        "labels": v(0),
        "body": packed(joined(body, body_edits)),
        "end": b"",
    }
    return joined(fields, edits)
