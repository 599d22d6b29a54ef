"""format.md, "Predictors"."""

from typing import NamedTuple

import numpy as np

from .arrays import Floats, Integers, integers, wrap
from .conventions import Cursor, Packed
from .frames import Frame, read_frame
from .rules import Rule, require


class PlanePredictor(NamedTuple):
    frame: Frame
    means: Floats
    feature_scales: Floats
    sum_scales: Floats
    levels: Integers
    weights: list[Integers]  # for each tile, inputs x 16


def read_numbers(cursor: Cursor, count: int, rule: Rule) -> Floats:
    numbers = cursor.floats(count)
    require(bool(np.all(np.abs(numbers) <= 2**30)), rule)
    return numbers


class StoredWeights(NamedTuple):
    depths: list[int]  # for each output tile, its number of input tiles
    low: Packed
    high: Packed

    def numbers(self) -> Integers:
        low, high = (
            integers(np.frombuffer(part.unpack(), np.int8)) for part in (self.low, self.high)
        )
        return wrap(low + 256 * high, 16)

    def unpack(self) -> list[Integers]:
        """For each output tile, inputs x 16."""
        # Input i for output o is at 32 * floor(i / 2) + 2 * o + i mod 2.
        by_input = self.numbers().reshape(-1, 16, 2).transpose(0, 2, 1).reshape(-1, 16)
        return np.split(by_input, 16 * np.cumsum(self.depths, dtype=np.int64))[:-1]


class WeightReader:
    """Reads a predictor's weights. They stay packed until all are known to be within the limit."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.total = 0

    def read(self, depths: list[int]) -> StoredWeights:
        return self.read_count(256 * sum(depths))._replace(depths=depths)

    def read_count(self, count: int) -> StoredWeights:
        self.total += count
        require(self.total <= 2**28, Rule.LIMIT_WEIGHTS)
        low, high = (self.cursor.packed(count, Rule.WEIGHT_COUNT) for _ in range(2))
        require(low.size == high.size == count, Rule.WEIGHT_COUNT)
        return StoredWeights([], low, high)


def read_predictor(data: bytes, widths: list[int]) -> list[PlanePredictor]:
    cursor = Cursor(data)
    reader = WeightReader(cursor)
    planes, weights, tiles_before = [], [], 0
    for width in widths:
        frame = read_frame(cursor, width)
        means, feature_scales, sum_scales = (
            read_numbers(cursor, width, Rule.PREDICTOR_NUMBERS) for _ in range(3)
        )
        levels = cursor.integers("i1", width)
        planes.append(PlanePredictor(frame, means, feature_scales, sum_scales, levels, []))
        depths = []
        for _ in range(width // 16):
            depths.append(cursor.at_most(256, Rule.LIMIT_DEPTH))
            require(depths[-1] <= tiles_before, Rule.DEPTH)
            tiles_before += 1
        weights.append(reader.read(depths))
    cursor.end()
    for plane, stored in zip(planes, weights, strict=True):
        plane.weights.extend(stored.unpack())
    return planes
