"""A GGUF model's metadata and tensors, and its fingerprint (interchange.md, "Fingerprints")."""

import math
import struct
from typing import NamedTuple

from .arrays import Floats
from .conventions import DIGESTS, MIB, Cursor, digest_bytes, h128
from .ggml_types import WEIGHT_TYPES, read_weights
from .rules import Rejected, Rule, require

Value = int | float | str | None  # None stands for an array, which the pass never needs
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
NOT_HASHED = ("general.", "tokenizer.", "split.", "quantize.")


class Tensor(NamedTuple):
    shape: list[int]  # the input is the last axis
    type: int
    data: memoryview  # and whatever follows it


def read_string(cursor: Cursor) -> str:
    return cursor.take(cursor.u(64)).decode(errors="replace")


def read_value(cursor: Cursor, kind: int) -> Value:
    if kind == STRING:
        return read_string(cursor)
    if kind == ARRAY:
        inner = cursor.u(32)
        for _ in range(cursor.u(64)):
            read_value(cursor, inner)
        return None
    require(kind in NUMBERS, Rule.MODEL_UNSUPPORTED)
    code = "<" + NUMBERS[kind]
    number: int | float = struct.unpack(code, cursor.take(struct.calcsize(code)))[0]
    return number


class Gguf:
    def __init__(self, files: list[bytes]) -> None:
        self.metadata: dict[str, Value] = {}
        self.tensors: dict[str, Tensor] = {}
        self.fingerprint = sum(map(self.add_file, files)) % DIGESTS

    def add_file(self, file: bytes) -> int:
        """Returns the file's fingerprint."""
        cursor = Cursor(file, Rule.MODEL_UNSUPPORTED)
        require(cursor.take(4) == b"GGUF" and cursor.u(32) in (2, 3), Rule.MODEL_UNSUPPORTED)
        tensor_count, entry_count = cursor.u(64), cursor.u(64)
        fingerprint, alignment = 0, 32
        for _ in range(entry_count):
            start, key = cursor.at, read_string(cursor)
            value = self.metadata[key] = read_value(cursor, cursor.u(32))
            if key == "general.architecture" or not key.startswith(NOT_HASHED):
                fingerprint += h128(file[start : cursor.at])
            if key == "general.alignment" and isinstance(value, int) and value > 0:
                alignment = value
        entries = []
        for _ in range(tensor_count):
            start, name = cursor.at, read_string(cursor)
            shape = [cursor.u(64) for _ in range(cursor.u(32))][::-1]
            entries.append((name, shape, cursor.u(32), cursor.u(64)))
            fingerprint += h128(file[start : cursor.at], 1)
        data = file[cursor.at + -cursor.at % alignment :]
        for name, shape, kind, offset in entries:
            self.tensors[name] = Tensor(shape, kind, memoryview(data)[offset:])
        hashes = (h128(data[at : at + MIB]) for at in range(0, len(data), MIB))
        return fingerprint + h128(b"".join(map(digest_bytes, hashes)))

    def tensor(self, name: str, *shape: int) -> Floats:
        tensor = self.tensors.get(name)
        if tensor is None or tensor.shape != list(shape) or tensor.type not in WEIGHT_TYPES:
            raise Rejected(Rule.MODEL_UNSUPPORTED)
        kind = WEIGHT_TYPES[tensor.type]
        size = math.prod(shape) // kind.values * kind.size
        require(shape[-1] % kind.values == 0 and size <= len(tensor.data), Rule.MODEL_UNSUPPORTED)
        return read_weights(kind, tensor.data[:size]).reshape(shape)
