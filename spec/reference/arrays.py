"""The arrays that the decoder works with, and binary32 taken apart."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


def floats(values: ArrayLike) -> Floats:
    return np.asarray(values).astype(np.float32)


def integers(values: ArrayLike) -> Integers:
    return np.asarray(values).astype(np.int64)


def hex_float(text: str) -> np.float32:
    return np.float32(float.fromhex(text))


def bits_of(values: Floats) -> Integers:
    return integers(np.ascontiguousarray(values).view(np.uint32))


def from_bits(bits: Integers) -> Floats:
    return bits.astype(np.uint32).view(np.float32)


def exponent_field(values: Floats) -> Integers:
    return bits_of(values) >> 23 & 255


def power_of_two(exponents: ArrayLike) -> Floats:
    return floats(np.ldexp(1.0, integers(exponents)))


def tame(values: Floats) -> Floats:
    """Each value if it is below 2^30 in size, and else 0."""
    return floats(np.where(np.abs(values) < 2**30, values, 0))


def wrap(values: Integers, bits: int) -> Integers:
    """Cut to a signed number of so many bits."""
    half = 1 << bits - 1
    return (values + half) % (2 * half) - half
