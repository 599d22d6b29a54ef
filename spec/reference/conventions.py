"""format.md, "Conventions": hashes, and the types that structures are made of."""

import struct
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from .arrays import Floats, Integers, floats, integers
from .census import meet
from .rules import Rejected, Rule, require

MIB = 1 << 20
DIGESTS = 1 << 128


def h64(data: bytes, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(data, seed)


def h128(data: bytes, seed: int = 0) -> int:
    return xxhash.xxh3_128_intdigest(data, seed)


def checksum32(data: bytes, seed: int) -> int:
    return h64(data, seed) % 2**32


def v_bytes(number: int) -> bytes:
    """The shortest `v`, which is the one that is hashed."""
    out = bytearray()
    while number >= 128:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def digest_bytes(digest: int) -> bytes:
    return digest.to_bytes(16, "little")


class Place(NamedTuple):
    rows: int
    segment: int


ROOT = Place(0, 0)


def unzstd(stored: bytes, size: int) -> bytes:
    """Never holds more than one byte past `size`, whatever the frames claim."""
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(stored, read_across_frames=True)
        data: bytes = reader.read(size + 1)
        require(len(data) == size, Rule.PACKED_FRAMES)
        # The reader above does not mind a last frame that is cut short.
        while stored:
            frame = zstandard.ZstdDecompressor().decompressobj()
            frame.decompress(stored)
            require(frame.eof, Rule.PACKED_FRAMES)
            stored = frame.unused_data
    except zstandard.ZstdError as error:
        raise Rejected(Rule.PACKED_FRAMES) from error
    return data


class Packed(NamedTuple):
    size: int
    stored: bytes

    def unpack(self) -> bytes:
        meet("packed", "as it is" if len(self.stored) == self.size else "zstd")
        return self.stored if len(self.stored) == self.size else unzstd(self.stored, self.size)


class Cursor:
    """Reads one structure from its bytes."""

    def __init__(self, data: bytes, if_short: Rule = Rule.STRUCTURE_SHORT) -> None:
        self.data = data
        self.at = 0
        self.if_short = if_short

    def left(self) -> int:
        return len(self.data) - self.at

    def take(self, size: int) -> bytes:
        require(size <= self.left(), self.if_short)
        self.at += size
        return self.data[self.at - size : self.at]

    def rest(self) -> bytes:
        return self.take(self.left())

    def end(self) -> None:
        require(self.left() == 0, Rule.STRUCTURE_LONG)

    def u(self, bits: int) -> int:
        return int.from_bytes(self.take(bits // 8), "little")

    def v(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self.u(8)
            number |= (byte & 127) << shift
            if byte < 128:
                require(number < 2**64, Rule.V_OVERFLOW)
                return number
        raise Rejected(Rule.V_OVERFLOW)

    def at_most(self, most: int, rule: Rule) -> int:
        number = self.v()
        require(number <= most, rule)
        return number

    def between(self, least: int, most: int, rule: Rule) -> int:
        number = self.v()
        require(least <= number <= most, rule)
        return number

    def one_of(self, count: int) -> int:
        return self.at_most(count - 1, Rule.ENUMERATION)

    def flag(self) -> bool:
        return self.at_most(1, Rule.FLAG) == 1

    def sv(self) -> int:
        number = self.v()
        return number >> 1 ^ -(number & 1)

    def text(self, most: int, rule: Rule) -> bytes:
        return self.take(self.at_most(most, rule))

    def kl(self) -> float:
        value: float = struct.unpack("<f", self.take(4))[0]
        require(0 < value <= 2**30, Rule.KL_RANGE)
        return value

    def digest(self) -> int:
        return self.u(128)

    def place(self) -> Place:
        rows = self.at_most(512, Rule.PLACE_ROWS)
        return Place(rows, self.digest()) if rows else ROOT

    def packed(self, most: int, rule: Rule) -> Packed:
        size = self.at_most(most, rule)
        return Packed(size, self.take(self.at_most(size, Rule.PACKED_LARGER)))

    def integers(self, kind: str, count: int) -> Integers:
        """So many of numpy's `kind`, such as "i1" or "<u2"."""
        return integers(np.frombuffer(self.take(count * np.dtype(kind).itemsize), kind))

    def floats(self, count: int) -> Floats:
        return floats(np.frombuffer(self.take(4 * count), "<f4"))
