import builtins
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

_Path: TypeAlias = str | os.PathLike[str]
_Bytes: TypeAlias = NDArray[np.uint8]
_Tokens: TypeAlias = NDArray[np.int32]
_Entry: TypeAlias = tuple[str, str, str, int | None, int, str, str, dict[str, str]]
_New: TypeAlias = tuple[bytes, _Path | None, list[_Bytes], _Tokens | None, dict[str, str], bool]
# These are the fields of a dataclass in _reports.py.
_Fields: TypeAlias = tuple[Any, ...]
_Matrix: TypeAlias = tuple[_Bytes, str, int, int]
_Rope: TypeAlias = tuple[int, int, list[float]]

version: str
least_lossy_tokens: int

class Model:
    @staticmethod
    def of(path: _Path, /) -> Model: ...
    @staticmethod
    def with_id(id: str, name: str, /) -> Model: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def name(self) -> str: ...

class Store:
    @overload
    def __init__(self, path: _Path, threads: int, /) -> None: ...
    @overload
    def __init__(
        self, name: str, size: int, fetch: Callable[[int, int], bytes], threads: int, /
    ) -> None: ...
    def list(self) -> Sequence[_Entry]: ...
    def find(self, name: bytes, /) -> _Entry | None: ...
    def add(
        self,
        entries: Sequence[_New],
        model: Model | None,
        replace: bool,
        codec: str,
        quality: str,
        level: int,
        profile: _Path | None,
        /,
    ) -> Sequence[tuple[_Entry, int, str]]: ...
    def remove(self, names: Sequence[bytes], /) -> None: ...
    def longest_prefix(
        self, tokens: _Tokens, model: Model | None, exact_only: bool, /
    ) -> tuple[str, int, bool] | None: ...
    def tokens(self, name: bytes, model: Model | None, /) -> _Tokens: ...
    def read(
        self,
        name: bytes,
        layers: Sequence[int] | None,
        first: int,
        end: int,
        model: Model | None,
        /,
    ) -> tuple[Sequence[tuple[int, _Tokens, _Matrix, _Matrix]], str]: ...
    def read_states(
        self, name: bytes, model: Model | None, /
    ) -> tuple[Sequence[tuple[str, str, Sequence[int], _Bytes]], dict[str, str]]: ...
    def unpack(self, name: bytes, path: _Path, model: Model | None, /) -> None: ...
    def find_prefix(
        self, tokens: _Tokens, model: Model | None, trust: int, /
    ) -> tuple[str, int, bool] | None: ...
    def note_use(self, name: bytes, /) -> None: ...
    def take_warnings(self) -> Sequence[str]: ...
    def local_path(self) -> _Path: ...
    def verify(self, model: Model | None, /) -> builtins.list[str]: ...
    def check(self, names: Sequence[bytes], model: Model | None, quick: bool, /) -> _Fields: ...
    def inspect(self) -> _Fields: ...
    def label(
        self,
        names: Sequence[bytes],
        model: Model | None,
        labels: dict[str, str],
        origin: str | None,
        rotated: bool | None,
        kv_heads: int,
        /,
    ) -> Sequence[_Entry]: ...
    def compact(
        self,
        names: Sequence[bytes],
        max_bytes: int | None,
        pins: Sequence[bytes],
        dry_run: bool,
        codec: str | None,
        quality: str | None,
        level: int | None,
        profile: _Path | None,
        model: Model | None,
        in_place: bool,
        /,
    ) -> _Fields: ...
    def copy(
        self, path: _Path, names: Sequence[bytes], model: Model | None, overwrite: bool, /
    ) -> _Fields: ...
    def copy_into(
        self, path: _Path, names: Sequence[bytes], model: Model | None, replace: bool, /
    ) -> _Fields: ...
    def repair(
        self, path: _Path, names: Sequence[bytes], model: Model | None, overwrite: bool, /
    ) -> _Fields: ...
    def convert(
        self,
        name: bytes,
        path: _Path,
        format: str | None,
        prefix: int | None,
        streams: int | None,
        transpose_v: bool | None,
        like: _Path | None,
        model: Model | None,
        rotated: bool | None,
        kv_heads: int,
        /,
    ) -> None: ...

class ChunkCodec:
    def __init__(self, level: int, threads: int, /) -> None: ...
    def encode(
        self,
        name: str,
        groups: Sequence[tuple[str, int, int, int]],
        chunk: _Bytes,
        coded: _Bytes,
        /,
    ) -> int: ...
    def decode(self, names: Sequence[str], coded: _Bytes, chunk: _Bytes, /) -> None: ...
    def encode_profiled(
        self,
        name: str,
        profile: ChunkProfile,
        level: int,
        kl: float,
        group: tuple[str, int, int, int],
        chunk: _Bytes,
        coded: _Bytes,
        /,
    ) -> int | None: ...
    def decode_profiled(
        self,
        name: str,
        profile: ChunkProfile,
        group: tuple[str, int, int, int],
        coded: _Bytes,
        chunk: _Bytes,
        /,
    ) -> None: ...

class ChunkProfile:
    def __init__(self, path: os.PathLike[str], /) -> None: ...
    @property
    def id(self) -> str: ...
    def prepare(self, is_lossy: bool, level: int, /) -> None: ...

kl_of_qualities: dict[str, float]

def chunk_needs(name: str, coded: _Bytes, /) -> tuple[str, float] | None: ...
def digest(data: _Bytes, /) -> str: ...
def ropes_of(model: Model, /) -> tuple[str, bool, str, list[_Rope]]: ...
def train_on_sessions(
    store: Store,
    output: _Path,
    names: Sequence[str],
    model: Model | None,
    ropes: Sequence[_Rope],
    /,
) -> None: ...
def train_on_text(
    output: _Path,
    model: Model,
    ropes: Sequence[_Rope],
    runner: Any,
    passages: Sequence[Sequence[int]],
    lossy: bool,
    threads: int,
    /,
) -> None: ...
