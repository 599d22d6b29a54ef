"""An archive, local or behind fsspec."""

import builtins
import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import (
    DTYPES,
    STATE_DTYPES,
    Array,
    Bytes,
    Layer,
    StoredLayer,
    TensorFile,
    as_layer,
    as_numpy,
    as_tokens,
    file_of,
    has_only_rows,
)
from ._errors import ArgumentTypeError, InvalidArgumentError, UnsupportedError
from ._model import native_or_none
from ._remote import open_remote
from ._reports import Added, Prefix, Session
from ._rope import Rope, radians_in
from ._upkeep import CodecName, Path, Quality, Upkeep, encoded, whole

TRUSTS = ("computed", "imported", "lossy", "any")
LAST_POSITION = 2**32 - 1


@dataclass(frozen=True)
class NewSession:
    """`source` is a file's path, its bytes, or a list or dict of each layer's K and V."""

    name: str
    source: Any
    tokens: Any = None
    labels: Mapping[str, str] = field(default_factory=dict)
    continues_lossy: bool = False  # it was computed on from a lossy session


@dataclass(frozen=True)
class Cache:
    """`tokens` are the ids at the positions that were asked for, if the session has any."""

    tokens: NDArray[np.int32] | None
    layers: dict[int, StoredLayer]


class Coding(TypedDict, total=False):
    """The keywords of everything that adds sessions."""

    replace: bool  # needed if a name is taken by other bytes
    codec: CodecName
    quality: Quality
    level: int  # from 1, the fastest, to 9; by default 6, or 9 for "model"
    profile: Path | None  # the archive keeps it, and goes on using it for that model


def layers_of(source: Any) -> dict[int, Layer]:
    if isinstance(source, Cache):
        source = source.layers
    if not isinstance(source, Iterable):
        raise InvalidArgumentError(f"a {type(source).__name__} is no path, bytes or list of layers")
    pairs = source.items() if isinstance(source, Mapping) else enumerate(source)
    return {int(index): as_layer(layer, index) for index, layer in pairs}


def pieces_of(source: Any) -> list[Bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return [np.frombuffer(source, np.uint8)]
    if isinstance(source, TensorFile):
        return file_of(layers_of(source.layers), source.states, source.metadata)
    layers = layers_of(source)
    for layer in layers.values() if isinstance(source, Cache) else ():
        # `read` gives every layer positions, and only those that begin late are windows.
        layer.positions = layer.positions if layer.positions[:1].any() else None
    return file_of(layers)


def row_of(layer: Layer, row: int, mask: NDArray[np.bool_]) -> Layer:
    """One sequence of a padded batch. A sliding window holds only the batch's last columns."""
    columns = layer.keys.shape[2]
    cells = np.flatnonzero(mask[len(mask) - columns :])
    is_run = cells.size > 0 and cells[-1] - cells[0] + 1 == cells.size
    taken = slice(cells[0], cells[-1] + 1) if is_run else cells
    is_window = columns < len(mask) or layer.positions is not None
    positions = (
        np.arange(mask.sum() - cells.size, mask.sum(), dtype=np.int32) if is_window else None
    )
    values = None if layer.values is None else layer.values[row][:, taken]
    return Layer(layer.keys[row][:, taken], values, positions)


def is_hdf5_name(path: Path) -> bool:
    return os.fsdecode(path).lower().endswith((".h5", ".hdf5"))


def range_of(tokens: slice | range | None) -> tuple[int, int]:
    if tokens is None:
        return 0, LAST_POSITION
    if not isinstance(tokens, slice | range) or tokens.step not in (None, 1):
        raise InvalidArgumentError("`tokens` is a slice or a range of positions, with no step")
    return tokens.start or 0, LAST_POSITION if tokens.stop is None else tokens.stop


class Archive(Upkeep):
    """Made by `kvtrie.open`. Each call sees the last commit, and lets other threads run."""

    # These are the arguments of `open`, with which a pickled archive is opened again.
    _reopening: tuple[str, int, Mapping[str, Any] | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._opened is None or self._reopening is None:
            raise InvalidArgumentError(f"{self._name} is closed, and so cannot be pickled")
        return _reopen, self._reopening

    def close(self) -> None:
        self._opened = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kvtrie.Archive {self._name!r}>"

    def __contains__(self, name: str) -> bool:
        return self._store.find(encoded(name)) is not None

    def __iter__(self) -> Iterator[Session]:
        return iter(self.list())

    def _find(self, name: str) -> Session:
        if (fields := self._store.find(encoded(name))) is None:
            raise InvalidArgumentError(f"{self._name} has no session {name!r}")
        return Session(*fields)

    def _states(self, name: str, model: Any) -> tuple[dict[str, Array], dict[str, str]]:
        """Returns the states of a safetensors file by their names, and its metadata."""
        tensors, metadata = self._store.read_states(encoded(name), native_or_none(model))
        states = {
            key: data.view(STATE_DTYPES[dtype]).reshape(shape) if dtype in STATE_DTYPES else data
            for key, dtype, shape, data in tensors
        }
        return states, metadata

    def _is_plain(self, name: str, model: Any) -> bool:
        """Returns whether a safetensors file has nothing that a conversion would leave out."""
        if any(self._states(name, model)):
            return False
        # Only the file's own header lists the tensors that are neither rows nor states.
        with tempfile.TemporaryDirectory(prefix="kvtrie-") as folder:
            path = os.path.join(folder, "cache.safetensors")
            self._store.unpack(encoded(name), path, native_or_none(model))
            return has_only_rows(path)

    def list(self) -> builtins.list[Session]:
        with self._warning() as store:
            return [Session(*fields) for fields in store.list()]

    def add(
        self,
        name: str,
        source: Any,
        *,
        tokens: Any = None,
        labels: Mapping[str, str] | None = None,
        continues_lossy: bool = False,
        model: Any = None,
        **coding: Unpack[Coding],
    ) -> Added:
        """Adds one session; see NewSession."""
        return self.add_many(
            [NewSession(name, source, tokens, labels or {}, continues_lossy)], model=model, **coding
        )[0]

    def add_many(
        self, sessions: Iterable[NewSession], *, model: Any = None, **coding: Unpack[Coding]
    ) -> builtins.list[Added]:
        """Adds all in one commit, or none. Arrays are read in place, and must not change."""
        if unknown := coding.keys() - Coding.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        if "quality" in coding and coding.get("codec") != "lossy":
            raise InvalidArgumentError('quality is for codec="lossy", which is never the default')
        entries = []
        for new in sessions:
            path = new.source if isinstance(new.source, str | os.PathLike) else None
            pieces = pieces_of(new.source) if path is None else []
            tokens = None if new.tokens is None else as_tokens(new.tokens)
            labels = {str(key): str(value) for key, value in new.labels.items()}
            entries.append((encoded(new.name), path, pieces, tokens, labels, new.continues_lossy))
        codec = coding.get("codec", "exact")
        with self._warning() as store:
            results = store.add(
                entries,
                native_or_none(model),
                coding.get("replace", False),
                codec,
                coding.get("quality", "high"),
                coding.get("level", 9 if codec == "model" else 6),
                coding.get("profile"),
            )
        for fields, _, warning in results:
            if warning:
                warnings.warn(f"{fields[0]!r} {warning}", stacklevel=2)
            if fields[2] != codec:
                warnings.warn(
                    f"{fields[0]!r} is stored exactly: it cannot take the codec {codec}",
                    stacklevel=2,
                )
        return [Added(*fields, shared) for fields, shared, _ in results]

    def add_batch(
        self,
        names: Sequence[str],
        layers: Any,
        *,
        tokens: Any,
        mask: Any = None,
        labels: Sequence[Mapping[str, str]] | None = None,
        continues_lossy: bool = False,
        model: Any = None,
        **coding: Unpack[Coding],
    ) -> builtins.list[Added]:
        """Splits K and V of batch x heads x tokens x channels into a session for each name.

        `mask` is 0 at padding, which must have taken no position in the model.
        """
        ids, batch = as_numpy(tokens), layers_of(layers)
        kept = np.ones(ids.shape, bool) if mask is None else as_numpy(mask).astype(bool)
        shapes = {layer.keys.shape for layer in batch.values()}
        fits = (
            ids.ndim == 2
            and kept.shape == ids.shape
            and len(ids) == len(names) == len(labels or names)
        )
        if (
            not fits
            or {(len(s), s[0]) for s in shapes} != {(4, len(ids))}
            or max(s[2] for s in shapes) > ids.shape[1]
        ):
            raise InvalidArgumentError(
                f"{len(names)} names, tokens of {ids.shape}, a mask of {kept.shape} and"
                f" keys of {sorted(shapes)} are not of one batch"
            )
        short = [
            i
            for i, layer in batch.items()
            if layer.keys.shape[2] < ids.shape[1] and layer.positions is None
        ]
        if len(short) == len(batch):
            raise InvalidArgumentError(
                f"the cache holds fewer tokens than the batch's {ids.shape[1]}"
            )
        sessions = [
            NewSession(
                name,
                {index: row_of(layer, row, kept[row]) for index, layer in batch.items()},
                ids[row][kept[row]],
                labels[row] if labels else {},
                continues_lossy,
            )
            for row, name in enumerate(names)
        ]
        return self.add_many(sessions, model=model, **coding)

    def remove(self, *names: str) -> None:
        """Removes the sessions and their sidecars in one commit. `compact` frees the space."""
        self._store.remove([encoded(name) for name in names])

    def longest_prefix(
        self, tokens: Any, *, model: Any = None, exact: bool = False
    ) -> Prefix | None:
        """The session of that model that can be continued from the most of these tokens.

        With no model, it is one of those that have none recorded. `exact` passes over lossy ones.
        """
        with self._warning() as store:
            found = store.longest_prefix(as_tokens(tokens), native_or_none(model), exact)
        return Prefix(*found) if found else None

    def find_prefix(
        self,
        tokens: Any,
        *,
        model: Any = None,
        trust: Literal["computed", "imported", "lossy", "any"] = "imported",
    ) -> Prefix | None:
        """As `longest_prefix`, under a level of trust. It passes over damaged rows."""
        if trust not in TRUSTS:
            raise InvalidArgumentError(f"trust is one of {', '.join(TRUSTS)}, not {trust!r}")
        with self._warning() as store:
            found = store.find_prefix(as_tokens(tokens), native_or_none(model), TRUSTS.index(trust))
        return Prefix(*found) if found else None

    def note_use(self, name: str) -> None:
        """Counts a use, for eviction. Reading what the last search found counts by itself."""
        self._store.note_use(encoded(name))

    def tokens(self, name: str, *, model: Any = None) -> NDArray[np.int32]:
        """Empty if the session has none."""
        return self._store.tokens(encoded(name), native_or_none(model))

    def read(
        self,
        name: str,
        *,
        layers: int | Iterable[int] | None = None,
        tokens: slice | range | None = None,
        undo_rope: Rope | bool = False,
        model: Any = None,
    ) -> Cache:
        """Decodes just these layers at these positions. Quantised rows come as float32.

        `model` is checked against the session's, and is where `undo_rope=True` takes the RoPE from.
        """
        if undo_rope is True and model is None:
            raise InvalidArgumentError("undo_rope=True needs the model; or give a kvtrie.Rope")
        rope = Rope.of(model) if undo_rope is True else undo_rope
        wanted = (
            None
            if layers is None
            else [int(i) for i in (layers if isinstance(layers, Iterable) else [layers])]
        )
        if wanted and not 0 <= min(wanted) <= max(wanted) <= LAST_POSITION:
            raise InvalidArgumentError("layers are numbered from 0")
        identity, (first, end) = native_or_none(model), range_of(tokens)
        with self._warning() as store:
            ids = store.tokens(encoded(name), identity)
        if min(first, end) < 0:
            if not ids.size:
                raise InvalidArgumentError(
                    f"{name!r} has no tokens, so its positions cannot be counted from the end"
                )
            first, end, _ = slice(first, end).indices(ids.size)
        found, warning = self._store.read(
            encoded(name), wanted, min(first, LAST_POSITION), min(end, LAST_POSITION), identity
        )
        if warning:
            warnings.warn(f"{name!r}: {warning}", stacklevel=2)

        def shaped(data: Bytes, dtype: str, heads: int, channels: int, count: int) -> Array:
            return data.view(DTYPES[dtype]).reshape(heads, count, channels)

        result = {}
        for index, positions, keys, values in found:
            rows = shaped(*keys, len(positions))
            result[index] = StoredLayer(
                rope.undo(rows, positions) if rope else rows,
                shaped(*values, len(positions)) if values[3] else None,
                positions,
            )
        return Cache(ids[first:end] if ids.size else None, result)

    def unpack(self, name: str, path: Path, *, model: Any = None) -> None:
        """Writes the file that was added, in place of any other. Arrays come as safetensors.

        Plain K and V come as HDF5 instead if the path ends in .h5 or .hdf5, and the session's own
        name does not. Any other file comes back as it was, whatever the path.
        """
        if is_hdf5_name(path) and not is_hdf5_name(name):
            kind = self._find(name).format
            if kind == "safetensors" and self._is_plain(name, model):
                # Not every such file can be converted.
                with contextlib.suppress(UnsupportedError):
                    return self.convert(name, path, format="hdf5", model=model)
            if kind not in ("hdf5", "opaque"):
                warnings.warn(
                    f"{name!r} is unpacked as the {kind} file that was added, and not as HDF5;"
                    ' convert(..., format="hdf5") writes that',
                    stacklevel=2,
                )
        self._store.unpack(encoded(name), path, native_or_none(model))

    def convert(
        self,
        name: str,
        path: Path,
        *,
        format: Literal["safetensors", "hdf5", "ggsq2", "ggsq3", "ggsq4"] | None = None,
        prefix: int | None = None,
        streams: int | None = None,
        transpose_v: bool | None = None,
        like: Path | None = None,
        model: Any = None,
        rotated: bool | None = None,
        kv_heads: int | None = None,
    ) -> None:
        """As `unpack`, but the file is made for another program or server.

        `prefix` keeps only that many tokens. `like` is any slot file that the target server saved.
        """
        with self._warning() as store:
            store.convert(
                encoded(name),
                path,
                format,
                whole(prefix, "prefix"),
                whole(streams, "streams"),
                transpose_v,
                like,
                native_or_none(model),
                rotated,
                whole(kv_heads, "kv_heads", 17) or 0,
            )

    def train(
        self,
        output: Path,
        names: Iterable[str] | None = None,
        *,
        model: Any = None,
        rope: Rope | None = None,
    ) -> None:
        """Fits a profile for the exact codec on these sessions, or on all of the model's."""
        identity = native_or_none(model)
        sessions = [s for s in self.list() if s.codec == "exact" and s.format != "opaque"]
        models = {s.model_fingerprint for s in sessions} - {""}
        if names is None and identity is None and len(models) > 1:
            raise InvalidArgumentError(
                "there are sessions of several models; give one, or the names"
            )
        if names is None:
            names = [
                s.name
                for s in sessions
                if identity is None or s.model_fingerprint == identity.fingerprint
            ]
        ropes = (
            [list(rope.radians)]
            if rope
            else [list(r) for r in radians_in(model)]
            if hasattr(model, "named_buffers")
            else []
        )
        _native.train_on_sessions(
            self._store, output, list(names), identity, [(2 * len(r), 0, r) for r in ropes]
        )


def open(
    path: Path, *, threads: int = 0, storage_options: Mapping[str, Any] | None = None
) -> Archive:
    """Opens an archive, which the first `add` creates. `threads` is by default one for each core.

    A URL, such as s3://bucket/chats.kvt, is opened through fsspec with `storage_options`. It can
    only be read, and only the ranges that a call needs are fetched.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"an archive is opened by its path or URL, not by {path!r}")
    name = os.fspath(path)
    if threads < 0:
        raise InvalidArgumentError("threads is 0 or more")
    if "://" in name:
        archive = Archive(*open_remote(name, threads, storage_options))
    else:
        archive = Archive(_native.Store(path, threads), name)
    archive._reopening = (
        name if "://" in name else os.path.join(os.getcwd(), name),
        threads,
        storage_options,
    )
    return archive


def _reopen(path: str, threads: int, storage_options: Mapping[str, Any] | None) -> Archive:
    return open(path, threads=threads, storage_options=storage_options)
