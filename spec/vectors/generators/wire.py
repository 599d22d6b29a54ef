"""Writes the format's types, whether or not the values are allowed."""

import struct
from collections.abc import Iterable

import zstandard
from reference.conventions import Place, digest_bytes, v_bytes

# A structure, as its named fields in order. An invalid vector replaces one of them.
Fields = dict[str, bytes]

v = v_bytes
digest = digest_bytes


def joined(fields: Fields, edits: Fields) -> bytes:
    if unknown := edits.keys() - fields.keys():
        raise KeyError(unknown)
    return b"".join((fields | edits).values())


def vs(*numbers: int) -> bytes:
    return b"".join(map(v, numbers))


def sv(number: int) -> bytes:
    return v(number << 1 ^ number >> 63)


def u(bits: int, *numbers: int) -> bytes:
    return b"".join((number % 2**bits).to_bytes(bits // 8, "little") for number in numbers)


def f32(*numbers: float) -> bytes:
    return struct.pack(f"<{len(numbers)}f", *numbers)


def text(data: bytes) -> bytes:
    return v(len(data)) + data


def counted(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return v(len(listed)) + b"".join(listed)


def place(where: Place) -> bytes:
    return v(where.rows) + (digest(where.segment) if where.rows else b"")


def zstd(data: bytes) -> bytes:
    frame: bytes = zstandard.ZstdCompressor(level=9).compress(data)
    return frame


def packed(data: bytes) -> bytes:
    return v(len(data)) + text(min(data, zstd(data), key=len))
