"""format.md, "Profiled blocks": places, the transform and turning. Arrays are rows x channels."""

from typing import NamedTuple

import numpy as np

from .arrays import Floats, Integers, floats, hex_float, wrap
from .conventions import Cursor
from .elements import ElementType
from .rules import Rule, require


def transform(values: Floats, size: int) -> Floats:
    h, out = 1, values
    while h < size:
        pairs = out.reshape(-1, 2, h)
        a, b = pairs[:, 0], pairs[:, 1]
        out, h = np.stack([a + b, a - b], 1), 2 * h
    logarithm = size.bit_length() - 1
    scale = np.float32(2.0 ** -(logarithm // 2))
    if logarithm % 2:
        scale *= hex_float("0x1.6a09e6p-1")
    return out.reshape(values.shape) * scale


def cosine_and_sine(phase: Integers) -> tuple[Floats, Floats]:
    quadrant = ((phase + 2**29) % 2**32) >> 30
    x = floats(wrap(phase - (quadrant << 30), 32)) * hex_float("0x1.921fb6p-30")
    y = x * x
    s = x * (1 - y / 6 * (1 - y / 20 * (1 - y / 42)))
    c = 1 - y / 2 * (1 - y / 12 * (1 - y / 30 * (1 - y / 56)))
    c, s = np.where(quadrant & 1, -s, c), np.where(quadrant & 1, c, s)
    return np.where(quadrant & 2, -c, c), np.where(quadrant & 2, -s, s)


class Frame(NamedTuple):
    """How a predictor or a basis sees one plane, with the order and turns of all its periods."""

    period: int
    size: int
    channels: Integers  # of each place
    turns: Integers  # of each pair of places

    def is_transformed(self, kind: ElementType, rotated: bool) -> bool:
        return kind.quantised and rotated and self.size > 1

    def turn(self, values: Floats, places: slice, positions: Integers, back: bool) -> Floats:
        if not self.turns.any():
            return values
        turns = self.turns[places.start // 2 : places.stop // 2]
        c, s = cosine_and_sine(positions[:, None] * turns % 2**32)
        s = -s if back else s
        u, v = values[:, 0::2], values[:, 1::2]
        return np.stack([u * c + v * -s, v * c + u * s], -1).reshape(values.shape)

    def transform(self, values: Floats) -> Floats:
        """Of whole periods of places. It works on them in their stored order."""
        channels = self.channels[: values.shape[1]]
        return transform(values[:, np.argsort(channels)], self.size)[:, channels]

    def natural(
        self, values: Floats, places: slice, positions: Integers, transformed: bool
    ) -> Floats:
        return self.turn(self.transform(values) if transformed else values, places, positions, True)

    def stored(
        self, values: Floats, places: slice, positions: Integers, transformed: bool
    ) -> Floats:
        """Each value keeps its place."""
        values = self.turn(values, places, positions, False)
        return self.transform(values) if transformed else values


def read_frame(cursor: Cursor, width: int) -> Frame:
    require(width > 0, Rule.WIDTH_ZERO)
    period = cursor.at_most(1024, Rule.LIMIT_PERIOD)
    require(period > 0 and period % 16 == 0 and width % period == 0, Rule.PERIOD)
    size = cursor.v()
    require(size.bit_count() == 1 and period % size == 0, Rule.TRANSFORM_SIZE)
    order = cursor.integers("<u2", period)
    require(sorted(order) == list(range(period)), Rule.ORDER)
    turns = cursor.integers("<u4", period // 2)
    channels = (np.arange(0, width, period)[:, None] + order).ravel()
    return Frame(period, size, channels, np.tile(turns, width // period))
