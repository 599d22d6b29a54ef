"""format.md, "Profiled blocks"."""

import numpy as np

from . import streams as stream
from .arrays import (
    Bytes,
    Floats,
    Integers,
    bits_of,
    floats,
    from_bits,
    integers,
    power_of_two,
    tame,
    wrap,
)
from .census import meet
from .elements import BF16, F16, ElementType, Shape, assemble, decoded_values, full_values, scales
from .prediction import add_half_step, restate
from .predictors import PlanePredictor
from .range_coder import RangeCoder, precision
from .rules import Rule, require
from .streams import Streams


def slot_rows(rows: int) -> list[int]:
    n = -(-rows // 4)
    return [row for first in range(n) for row in range(first, 4 * n, n) if row < rows]


def read_reference_slots(streams: Streams, rows: int) -> Integers:
    """Slots x 2. Those of the first batch are not used."""
    references = np.zeros((rows, 2), np.int64)
    distances = streams.wide(stream.DISTANCE, 2 * max(rows - 4, 0)).reshape(-1, 2)
    for slot in range(4, rows):
        references[slot] = slot - distances[slot - 4]
        earlier = (references[slot] >= 0) & (references[slot] < slot - slot % 4)
        require(bool(earlier.all()), Rule.REFERENCE_SLOT)
    return references


class Features:
    """The features of a segment's planes, by slot and place, as far as they are decoded."""

    def __init__(
        self, planes: list[PlanePredictor], rows: int, position: int, rotated: bool
    ) -> None:
        self.planes = planes
        self.rows = slot_rows(rows)
        self.positions = position + integers(self.rows)
        self.rotated = rotated
        self.table = np.zeros((rows, sum(len(plane.means) for plane in planes)), np.int64)
        self.finished = 0  # planes
        self.first = 0  # the table's column for place 0 of the next plane

    @property
    def plane(self) -> PlanePredictor:
        return self.planes[self.finished]

    def put(self, places: slice, natural: Floats) -> None:
        scaled = (natural - self.plane.means[places]) * self.plane.feature_scales[places]
        columns = slice(self.first + places.start, self.first + places.stop)
        self.table[:, columns] = np.rint(np.clip(scaled, -32767, 32767))

    def guess(self, strip: slice) -> Floats:
        guesses = []
        for start in range(strip.start, strip.stop, 16):
            places, weights = slice(start, start + 16), self.plane.weights[start // 16]
            inputs = self.table[:, self.first + start - len(weights) : self.first + start]
            total = floats(wrap(inputs @ weights, 32))
            guesses.append(total * self.plane.sum_scales[places] + self.plane.means[places])
            self.put(places, guesses[-1])
        return np.concatenate(guesses, 1)

    def next_plane(self) -> None:
        self.first += len(self.plane.means)
        self.finished += 1

    def add_plane(self, kind: ElementType, rows: Bytes) -> None:
        """One from a block of another method."""
        frame = self.plane.frame
        places = slice(0, len(frame.channels))
        full = full_values(kind, rows[self.rows])[:, frame.channels]
        transformed = frame.is_transformed(kind, self.rotated)
        self.put(places, frame.natural(full, places, self.positions, transformed))
        self.next_plane()


def profiled_plane(
    streams: Streams, coder: RangeCoder, shape: Shape, references: Integers, features: Features
) -> Bytes:
    kind, slots = shape.type, len(references)
    predictor, frame = features.plane, features.plane.frame
    transformed = frame.is_transformed(kind, features.rotated)
    meet("profiled plane", "transformed" if transformed else "not transformed")
    meet("profiled plane", "turned" if frame.turns.any() else "not turned")

    leftover = streams.interleaved(2, slots * shape.leftover).reshape(slots, shape.leftover)
    leftover = leftover[features.rows]
    shift = floats(streams.signed(stream.MEAN, shape.channels))
    change = streams.signed(stream.CHANNEL_LEVEL, shape.channels)
    slot_level = streams.signed(stream.ROW_LEVEL, slots)
    require(bool(np.all((slot_level >= -64) & (slot_level <= 32))), Rule.SLOT_LEVEL)
    weight_1 = floats(streams.signed(stream.PREVIOUS_WEIGHT, slots) / 16)[:, None]
    weight_2 = floats(streams.signed(stream.REFERENCE_WEIGHT, slots) / 16)[:, None]
    place_level = predictor.levels.max() if transformed else predictor.levels
    levels = np.clip(place_level + change, -128, 127) + slot_level[:, None]
    shifts = shift * power_of_two((predictor.levels >> 2) - 2)

    patterns = np.zeros((slots, shape.channels), np.int64)
    strip_size = frame.period if transformed else 16
    for start in range(0, shape.channels, strip_size):
        strip = slice(start, start + strip_size)
        channels = frame.channels[strip]
        first = features.guess(strip) + shifts[strip]
        natural = np.zeros_like(first)
        for slot in range(0, slots, 4):
            batch = slice(slot, slot + 4)
            positions = features.positions[batch]
            p, level = first[batch], levels[batch, strip]
            if slot > 0:
                surprises = natural[references[batch]] - first[references[batch]]
                p = (p + weight_1[batch] * surprises[:, 0]) + weight_2[batch] * surprises[:, 1]
            p = frame.stored(p, strip, positions, transformed)
            if kind.quantised:
                d, o = scales(kind, leftover[batch])
                p, level = restate(p, level, d[:, channels], o[:, channels])
            elif kind.fp8:
                p = add_half_step(kind, p)
            elif kind in (F16, BF16):
                p = from_bits(bits_of(p) + 2 ** (22 - precision(kind).m))
            patterns[batch, channels] = coder.row(kind, p.ravel(), level.ravel()).reshape(p.shape)
            full = decoded_values(kind, leftover[batch], patterns[batch])
            full = full if kind.quantised else tame(full)
            natural[batch] = frame.natural(full[:, channels], strip, positions, transformed)
        features.put(strip, natural)
    features.next_plane()
    return assemble(kind, leftover, patterns)[np.argsort(features.rows)]
