"""The methods of an archive that check, describe, label, shrink and copy it."""

import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from . import _native
from ._errors import InvalidArgumentError
from ._model import native_or_none
from ._reports import Checked, Compacted, Copied, Inventory, Session, SessionDetails

Path = str | os.PathLike[str]
CodecName = Literal["exact", "lossy", "model", "tokens"]
Quality = Literal["high", "medium", "low"]


def encoded(name: str) -> bytes:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a session's name is a str, not a {type(name).__name__}")
    return name.encode("utf-8", "surrogateescape")


def all_encoded(names: str | Iterable[str] | None, keyword: str = "names") -> list[bytes]:
    """Returns an empty list for None, which stands for all sessions.

    An empty selection is refused, as a filter that matched nothing must not mean everything.
    """
    if names is None:
        return []
    found = each_encoded(names)
    if not found:
        raise InvalidArgumentError(f"{keyword} is empty; give some, or None for all sessions")
    return found


def each_encoded(names: Any) -> list[bytes]:
    """Takes one name, or any collection of them."""
    is_one = isinstance(names, str | bytes) or not isinstance(names, Iterable)
    return [encoded(name) for name in ([names] if is_one else names)]


def whole(value: Any, keyword: str, bits: int = 31) -> int | None:
    """Checks an optional count. A float such as 2e9 will do, if it is whole."""
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 2**bits:
        raise InvalidArgumentError(f"{keyword} is a whole number of 0 or more, not {value!r}")
    return operator.index(value)


class Upkeep:
    """The base of Archive."""

    def __init__(self, store: _native.Store, name: str) -> None:
        self._opened: _native.Store | None = store
        self._name = name

    @property
    def _store(self) -> _native.Store:
        if self._opened is None:
            raise InvalidArgumentError(f"{self._name} is closed")
        return self._opened

    @contextmanager
    def _warning(self) -> Iterator[_native.Store]:
        """Gives the store for one call, and then issues what the library warned of."""
        store = self._store
        try:
            yield store
        finally:
            lines = store.take_warnings()
        for line in lines:
            warnings.warn(line, stacklevel=4)

    def verify(self, *, model: Any = None) -> list[str]:
        """Decodes everything, and returns the names of the sessions that are damaged.

        It raises rather than return none if there is no archive, if its index is damaged, or if a
        session needs a `model` that is not given.
        """
        return self._store.verify(native_or_none(model))

    def check(
        self, names: str | Iterable[str] | None = None, *, model: Any = None, quick: bool = False
    ) -> Checked:
        """Verifies those sessions, or all, and reports each finding. `quick` decodes nothing."""
        return Checked(*self._store.check(all_encoded(names), native_or_none(model), quick))

    def inspect(self) -> Inventory:
        """Tells where the bytes go, and each session's stored size, times, uses and origin."""
        with self._warning() as store:
            sessions, *totals = store.inspect()
        return Inventory([SessionDetails(*fields) for fields in sessions], *totals)

    def label(
        self,
        *names: str,
        model: Any = None,
        labels: Mapping[str, str | None] | None = None,
        origin: Literal["computed", "imported", "continued", "shifted"] | None = None,
        rotated: bool | None = None,
        kv_heads: int | None = None,
    ) -> list[Session]:
        """Records these for the sessions, in one commit. A label of None or "" is removed."""
        texts = {str(k): "" if v is None else str(v) for k, v in (labels or {}).items()}
        changed = self._store.label(
            [encoded(name) for name in names],
            native_or_none(model),
            texts,
            origin,
            rotated,
            whole(kv_heads, "kv_heads", 17) or 0,
        )
        return [Session(*fields) for fields in changed]

    def compact(
        self,
        names: str | Iterable[str] | None = None,
        *,
        max_bytes: int | None = None,
        pins: str | Iterable[str] = (),
        dry_run: bool = False,
        in_place: bool = False,
        codec: CodecName | None = None,
        quality: Quality | None = None,
        level: int | None = None,
        profile: Path | None = None,
        model: Any = None,
    ) -> Compacted:
        """Gives back the space of removed sessions, and evicts down to `max_bytes`.

        `codec`, `level` and `profile` recode the rows: those of `names`, or else all.
        `in_place` punches holes in the file, and copies nothing.
        """
        with self._warning() as store:
            fields = store.compact(
                all_encoded(names),
                whole(max_bytes, "max_bytes", 64),
                each_encoded(pins),
                dry_run,
                codec,
                quality,
                whole(level, "level"),
                profile,
                native_or_none(model),
                in_place,
            )
        return Compacted(*fields)

    def copy(
        self,
        path: Path,
        names: str | Iterable[str] | None = None,
        *,
        overwrite: bool = False,
        model: Any = None,
    ) -> Copied:
        """Writes a new archive of those sessions, or of all, even while others are being added."""
        with self._warning() as store:
            return Copied(*store.copy(path, all_encoded(names), native_or_none(model), overwrite))

    def copy_into(
        self,
        other: "Path | Upkeep",
        names: str | Iterable[str] | None = None,
        *,
        replace: bool = False,
        model: Any = None,
    ) -> Copied:
        """Adds those sessions, or all, to another archive. Nothing is quantised again."""
        path = other._store.local_path() if isinstance(other, Upkeep) else other
        with self._warning() as store:
            fields = store.copy_into(path, all_encoded(names), native_or_none(model), replace)
        return Copied(*fields)

    def repair(self, path: Path, *, overwrite: bool = False, model: Any = None) -> Copied:
        """Writes a new archive of every session that still decodes. This one is only read."""
        with self._warning() as store:
            return Copied(*store.repair(path, [], native_or_none(model), overwrite))
