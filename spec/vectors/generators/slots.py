"""Small cache files for the writer to pack (interchange.md)."""

import json
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from reference.arrays import Bytes, Floats, floats, integers
from reference.elements import F16, STORABLE, ElementType, assemble, fp8_values, store
from tiny_model import draw

from .wire import u

GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8}
GGML_TYPES |= {"iq4_nl": 20, "bf16": 30, "f8_e4m3": 43}


def noise(seed: str, rows: int, width: int) -> Floats:
    """Those of one seed and width are prefixes of one another."""
    return floats(draw(seed, rows * width * 3, 2001).reshape(rows, width, 3).sum(2) / 1000 - 3)


def numbers(seed: str, rows: int, width: int) -> Floats:
    """Each row is near one of a few, so that prediction pays."""
    common = noise(f"{seed} common", 3, width)[draw("which", rows, 3)]
    return floats(common + noise(seed, rows, width) / 256)


def rows_of(kind: ElementType, values: Floats) -> Bytes:
    if kind in STORABLE:
        return store(kind, values)
    if kind.fp8:
        listed = fp8_values(kind, np.arange(256, dtype=np.uint8))
        return np.asarray(np.abs(values[..., None] - listed).argmin(-1), np.uint8)
    groups = len(values), values.shape[1] // 32
    d = 4 / kind.middle
    scales = np.tile(np.array([d, -4][: kind.leftover // 2], "<f2"), groups).view(np.uint8)
    codes = integers(np.floor(values / d))
    return assemble(kind, scales, np.where(codes < 0, 0x7FFF - codes, codes))


class Attention(NamedTuple):
    positions: Sequence[int]  # of the cells
    seed: str = "a"
    kind: ElementType = F16
    width: int = 32
    layers: int = 1
    transposed: bool = False
    disturbed: bool = False  # as by another batch size

    def planes(self) -> list[Bytes]:
        found = []
        for plane in range(2 * self.layers):
            values = numbers(f"{self.seed} {plane}", max(self.positions) + 1, self.width)
            if self.disturbed:
                values *= 1 + noise("disturbance", *values.shape) / 2000
            found.append(rows_of(self.kind, values[list(self.positions)]))
        return found

    def section(self) -> bytes:
        parts = [u(32, 1, len(self.positions))]
        parts += [u(32, position, 1, 0) for position in self.positions]
        parts.append(u(32, self.transposed, self.layers))
        for number, rows in enumerate(self.planes()):
            parts.append(u(32, GGML_TYPES[self.kind.name]))
            if self.transposed and number >= self.layers:
                units = rows.reshape(len(rows), self.width, -1).transpose(1, 0, 2)
                parts += [u(32, self.kind.unit, self.width), units.tobytes()]
            else:
                parts += [u(64, rows.shape[1]), rows.tobytes()]
        return b"".join(parts)


def recurrent(position: int) -> bytes:
    states = [numbers("conv", 1, 48), numbers("state", 3, 128)]
    records = (u(32, 0) + u(64, state.nbytes) + state.tobytes() for state in states)
    return u(32, 1, position, 0, 0, 1) + b"".join(records)


def tokens(count: int, seed: str = "a") -> list[int]:
    return [3 + int(token) for token in draw(f"{seed} tokens", count, 250)]


def slot(*sections: Attention, after: bytes = b"", context: bool = False) -> bytes:
    """A `ggsq`, or for a whole context a `ggsn`."""
    listed = tokens(max(sections[0].positions) + 1, sections[0].seed)
    header = (b"nsgg" + u(32, 9) if context else b"qsgg" + u(32, 2)) + u(32, len(listed), *listed)
    if context:
        header += u(32, 5) + b"llama"
    return header + b"".join(section.section() for section in sections) + after


def safetensors(count: int, kind: ElementType = F16) -> bytes:
    """K and V of two heads, with no tokens."""
    header, data = {}, b""
    for name in ("layers.0.keys", "layers.0.values"):
        tensor = rows_of(kind, numbers(name, count, 32)).reshape(count, 2, -1).transpose(1, 0, 2)
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {
            "dtype": kind.name.upper(),
            "shape": (2, count, 16),
            "data_offsets": offsets,
        }
        data += tensor.tobytes()
    described = json.dumps(header).encode()
    return struct.pack("<Q", len(described)) + described + data
