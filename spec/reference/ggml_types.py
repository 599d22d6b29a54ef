"""model.md, "Models": ggml's types. Each function takes blocks x bytes to blocks x values."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import Bytes, Floats, Integers, floats, from_bits, integers, tame, wrap
from .census import meet
from .elements import halves

IQ4 = integers([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


def fields(data: Bytes, bits: int, run: int) -> Integers:
    """In each run of so many bytes: the lowest field of every byte, then the next, and so on."""
    runs = integers(data).reshape(len(data), -1, 1, run)
    return (runs >> np.arange(0, 8, bits)[:, None] & (1 << bits) - 1).reshape(len(data), -1)


def by_group(d: Bytes, wholes: Integers) -> Floats:
    """For each of a block's 256 values, the block's f16 times its group's whole number."""
    return np.repeat(halves(d) * floats(wholes), 256 // wholes.shape[1], 1)


def weights(s: Floats, code: Integers, o: Floats | None = None) -> Floats:
    return s * floats(code) + (np.float32(0) if o is None else o)


def fifths(b: Bytes) -> Integers:
    return fields(b[:, -16:], 4, 16) | fields(b[:, -20:-16], 1, 1) << 4


def q2_k(b: Bytes) -> Floats:
    s, o = (
        by_group(b[:, 80:82], integers(b[:, :16] & 15)),
        by_group(b[:, 82:], integers(b[:, :16] >> 4)),
    )
    return weights(s, fields(b[:, 16:80], 2, 32), -o)


def q3_k(b: Bytes) -> Floats:
    wholes = (fields(b[:, 96:104], 4, 8) | fields(b[:, 104:108], 2, 4) << 4) - 32
    code = (fields(b[:, 32:96], 2, 32) | fields(b[:, :32], 1, 32) << 2) - 4
    return weights(by_group(b[:, 108:], wholes), code)


def q4_or_q5_k(b: Bytes) -> Floats:
    x, y, z = integers(b[:, 4:8]), integers(b[:, 8:12]), integers(b[:, 12:16])
    scales = np.concatenate([x & 63, z & 15 | x >> 6 << 4], 1)
    minima = np.concatenate([y & 63, z >> 4 | y >> 6 << 4], 1)
    code = fields(b[:, -128:], 4, 32)
    if b.shape[1] == 176:
        code |= fields(b[:, 16:48], 1, 32) << 4
    return weights(by_group(b[:, :2], scales), code, -by_group(b[:, 2:4], minima))


def q6_k(b: Bytes) -> Floats:
    code = (fields(b[:, :128], 4, 64) | fields(b[:, 128:192], 2, 32) << 4) - 32
    return weights(by_group(b[:, 208:], wrap(integers(b[:, 192:208]), 8)), code)


def iq4_xs(b: Bytes) -> Floats:
    wholes = (fields(b[:, 4:8], 4, 1) | fields(b[:, 2:4], 2, 1) << 4) - 32
    return weights(by_group(b[:, :2], wholes), IQ4[fields(b[:, 8:], 4, 16)])


class WeightType(NamedTuple):
    name: str
    values: int  # in a block
    size: int
    read: Callable[[Bytes], Floats]


def scaled(code: Callable[[Bytes], Integers], minimum: bool = False) -> Callable[[Bytes], Floats]:
    """A block of 32 that begins with its scale, and then any minimum."""
    return lambda b: weights(halves(b[:, :2]), code(b), halves(b[:, 2:4]) if minimum else None)


def nibbles(b: Bytes) -> Integers:
    return fields(b[:, -16:], 4, 16)


WEIGHT_TYPES = {
    0: WeightType("F32", 1, 4, lambda b: floats(b.view("<f4"))),
    1: WeightType("F16", 1, 2, halves),
    30: WeightType("BF16", 1, 2, lambda b: from_bits(integers(b.view("<u2")) << 16)),
    2: WeightType("Q4_0", 32, 18, scaled(lambda b: nibbles(b) - 8)),
    3: WeightType("Q4_1", 32, 20, scaled(nibbles, minimum=True)),
    6: WeightType("Q5_0", 32, 22, scaled(lambda b: fifths(b) - 16)),
    7: WeightType("Q5_1", 32, 24, scaled(fifths, minimum=True)),
    8: WeightType("Q8_0", 32, 34, scaled(lambda b: wrap(integers(b[:, 2:]), 8))),
    20: WeightType("IQ4_NL", 32, 18, scaled(lambda b: IQ4[nibbles(b)])),
    10: WeightType("Q2_K", 256, 84, q2_k),
    11: WeightType("Q3_K", 256, 110, q3_k),
    12: WeightType("Q4_K", 256, 144, q4_or_q5_k),
    13: WeightType("Q5_K", 256, 176, q4_or_q5_k),
    14: WeightType("Q6_K", 256, 210, q6_k),
    23: WeightType("IQ4_XS", 256, 136, iq4_xs),
}


def read_weights(kind: WeightType, data: memoryview) -> Floats:
    meet("weight", kind.name)
    return tame(kind.read(np.frombuffer(data, np.uint8).reshape(-1, kind.size)))
