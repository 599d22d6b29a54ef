"""format.md, "Element types", "Quantised planes" and "FP8 planes": bytes to numbers, and back.

Rows come as arrays of bytes, with a row along the last axis.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Bytes, Floats, Integers, bits_of, floats, from_bits, integers, tame, wrap


class ElementType(NamedTuple):
    id: int
    name: str
    unit: int
    leftover: int = 0  # how many of a unit's first bytes are not range-coded
    code_bits: int = 0

    @property
    def quantised(self) -> bool:
        return self.code_bits > 0

    @property
    def fp8(self) -> bool:
        return self.id in (11, 12)

    @property
    def middle(self) -> int:
        return {4: 8, 5: 16, 8: 0}[self.code_bits]

    @property
    def values(self) -> int:
        """In a unit."""
        return 32 if self.quantised else 1


TYPES: tuple[ElementType, ...] = (
    ElementType(0, "bytes", 1),
    ElementType(1, "i32", 4),
    ElementType(2, "f32", 4, 2),
    ElementType(3, "f16", 2),
    ElementType(4, "bf16", 2),
    ElementType(5, "q8_0", 34, 2, 8),
    ElementType(6, "q4_0", 18, 2, 4),
    ElementType(7, "q4_1", 20, 4, 4),
    ElementType(8, "q5_0", 22, 2, 5),
    ElementType(9, "q5_1", 24, 4, 5),
    ElementType(10, "iq4_nl", 18, 2, 4),
    ElementType(11, "f8_e4m3", 1),
    ElementType(12, "f8_e5m2", 1),
)
BYTES, I32, F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, F8_E4M3, F8_E5M2 = TYPES
# What the lossy and model codecs can round to.
STORABLE = (F32, F16, BF16, Q8_0)


class Shape(NamedTuple):
    """Of a plane's row."""

    type: ElementType
    size: int

    @property
    def units(self) -> int:
        return self.size // self.type.unit

    @property
    def channels(self) -> int:
        return self.units * self.type.values

    @property
    def leftover(self) -> int:
        return self.units * self.type.leftover

    @property
    def predictable(self) -> bool:
        return self.type not in (BYTES, I32) and self.channels % 16 == 0


def split(rows: Bytes, size: int) -> Bytes:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // size, size)


def join(units: Bytes) -> Bytes:
    return units.reshape(*units.shape[:-2], units.shape[-2] * units.shape[-1])


def halves(data: Bytes) -> Floats:
    """Bytes read as f16."""
    return floats(np.ascontiguousarray(data).view("<f2"))


def leftovers(kind: ElementType, rows: Bytes) -> Bytes:
    return join(split(rows, kind.unit)[..., : kind.leftover])


def scales(kind: ElementType, leftover: Bytes) -> tuple[Floats, Floats]:
    """Each channel's `d` and `o`."""
    numbers = halves(split(leftover, kind.leftover))
    numbers = np.where(np.isfinite(numbers), numbers, np.float32(0))
    d = numbers[..., 0]
    o = numbers[..., 1] + np.float32(kind.middle) * d if kind.leftover == 4 else np.zeros_like(d)
    return np.repeat(d, 32, -1), np.repeat(o, 32, -1)


def codes(kind: ElementType, rows: Bytes) -> Integers:
    groups = split(rows, kind.unit)
    if kind == Q8_0:
        return wrap(integers(join(groups[..., 2:])), 8)
    numbers = np.concatenate([groups[..., -16:] & 15, groups[..., -16:] >> 4], -1)
    if kind.code_bits == 5:
        numbers |= np.unpackbits(groups[..., -20:-16], -1, bitorder="little") << 4
    return integers(join(numbers)) - kind.middle


def codes_of(patterns: Integers) -> Integers:
    return np.where(patterns < 0x8000, patterns, 0x7FFF - patterns)


def assemble(kind: ElementType, leftover: Bytes, patterns: Integers) -> Bytes:
    """The rows that have these leftover bytes and patterns."""
    if kind.quantised:
        stored = (codes_of(patterns) + kind.middle) % 2**kind.code_bits
        numbers = split(stored.astype(np.uint8), 32)
        coded = numbers
        if kind != Q8_0:
            coded = (numbers[..., :16] & 15 | numbers[..., 16:] << 4).astype(np.uint8)
        if kind.code_bits == 5:
            fifths = np.packbits(numbers >> 4, -1, bitorder="little")
            coded = np.concatenate([fifths, coded], -1)
    elif kind.fp8:
        coded = split((patterns >> 8 & 0x80 | patterns & 0x7F).astype(np.uint8), 1)
    else:
        coded = split(np.ascontiguousarray(patterns, "<u2").view(np.uint8), 2)
    if kind.leftover:
        coded = np.concatenate([split(leftover, kind.leftover), coded], -1)
    return join(coded)


def fp8_values(kind: ElementType, rows: Bytes) -> Floats:
    """A byte that is not finite counts as 0."""
    bits = integers(rows)
    if kind == F8_E5M2:
        numbers = floats((bits << 8).astype("<u2").view("<f2"))
        return floats(np.where(np.isfinite(numbers), numbers, 0))
    exponent, mantissa = bits >> 3 & 15, bits & 7
    sizes = np.where(exponent == 0, mantissa * 2.0**-9, (1 + mantissa / 8) * 2.0 ** (exponent - 7))
    return floats(np.where(bits & 0x7F == 0x7F, 0, np.where(bits < 0x80, sizes, -sizes)))


def uncut(kind: ElementType, rows: Bytes) -> Floats:
    if kind.fp8:
        return fp8_values(kind, rows)
    if kind.quantised:
        d, o = scales(kind, leftovers(kind, rows))
        return d * floats(codes(kind, rows)) + o
    patterns = join(split(rows, kind.unit)[..., -2:])
    if kind == F16:
        return halves(patterns)
    return from_bits(integers(np.ascontiguousarray(patterns).view("<u2")) << 16)


def decoded_values(kind: ElementType, leftover: Bytes, patterns: Integers) -> Floats:
    """A code counts as it was decoded, even if not all its bits are stored."""
    if not kind.quantised:
        return uncut(kind, assemble(kind, leftover, patterns))
    d, o = scales(kind, leftover)
    return d * floats(codes_of(patterns)) + o


def values(kind: ElementType, leftover: Bytes, patterns: Integers) -> Floats:
    """What a predicted block predicts from."""
    numbers = decoded_values(kind, leftover, patterns)
    return from_bits(bits_of(numbers) & 0xFFFF0000) if kind.quantised else numbers


def full_values(kind: ElementType, rows: Bytes) -> Floats:
    return tame(uncut(kind, rows))


def whole_values(kind: ElementType, rows: Bytes) -> Floats:
    """Step 8 of "Synthesis": full values, but an f32 counts in full."""
    if kind == F32:
        return tame(floats(np.ascontiguousarray(rows).view("<f4")))
    return full_values(kind, rows)


def to_f16(numbers: Floats) -> Bytes:
    return np.ascontiguousarray(np.clip(numbers, -65504, 65504), "<f2").view(np.uint8)


def inverse(d: Floats) -> Floats:
    return floats(np.where(d == 0, 0, np.float32(1) / d))


def store(kind: ElementType, numbers: Floats) -> Bytes:
    """Step 9 of "Synthesis", for rows x channels."""
    if kind == F32:
        return np.ascontiguousarray(numbers, "<f4").view(np.uint8)
    if kind == F16:
        return to_f16(numbers)
    if kind == BF16:
        bits = bits_of(numbers)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(np.uint8)
    groups = numbers.reshape(len(numbers), -1, 32)
    d = to_f16(floats(np.abs(groups).max(-1, keepdims=True) / np.float32(127)))
    rounded = np.rint(np.clip(groups * inverse(halves(d)), -127, 127))
    return join(np.concatenate([d, rounded.astype(np.int8).view(np.uint8)], -1))
