"""What the classes of an mlx-lm prompt cache hold, and which of them can stand for which.

A prompt cache is a list with an entry for each layer. An entry is one **part**, or a CacheList of
several. A part has rows of K and V, or else states, which sum up all of its tokens.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ._errors import InvalidArgumentError, UnsupportedError, optional

mx = optional("mlx.core", "kvtrie.mlx")
caches = optional("mlx_lm.models.cache", "kvtrie.mlx", "mlx-lm")

# DeepSeek V4.1 has a cache class of its own, which mlx-lm cannot load. So these fields of it, and
# its offset, are stored as an ArraysCache.
_DEEPSEEK_CLASS = "mlx_lm.models.deepseek_v41.LayerCache"
_DEEPSEEK_FIELDS = ("window", "compress_kv", "index_k", "pending_kv", "pending_gate")
_FLOAT_TYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}


@dataclass(frozen=True)
class Allowed:
    """The caches that a caller takes in place of a full one, in mlx-lm's keywords."""

    max_kv_size: int | None = None
    kv_bits: int | None = None
    kv_group_size: int = 64

    def descriptions(self) -> set[str]:
        """Returns what `describe` may say of a cache that this caller takes."""
        return {"", _rotating(self.max_kv_size), _quantised(self.kv_bits, self.kv_group_size)}


def _rotating(size: int | None) -> str:
    return f"max_kv_size={size}"


def _quantised(bits: int | None, group: int) -> str:
    return f"kv_bits={bits}, kv_group_size={group}"


def kind_of(part: Any) -> str:
    """Returns the name of one of mlx-lm's common classes, or the full name of any other."""
    name, module = type(part).__name__, type(part).__module__
    return name if module == caches.__name__ else f"{module}.{name}"


def parts_of(cache: Iterable[Any]) -> Iterator[Any]:
    for entry in cache:
        if kind_of(entry) == "CacheList":
            yield from parts_of(entry.caches)
        else:
            yield entry


def check_classes(cache: Any) -> None:
    """Raises unless this is a prompt cache whose classes can be loaded again."""
    is_list = isinstance(cache, list | tuple) and len(cache) != 0
    if not is_list or not all(hasattr(type(entry), "state") for entry in cache):
        raise InvalidArgumentError(
            f"this {type(cache).__name__} is no prompt cache;"
            " give a list such as mlx-lm's make_prompt_cache returns"
        )
    for kind in map(kind_of, parts_of(cache)):
        if "." in kind and kind != _DEEPSEEK_CLASS:
            raise UnsupportedError(f"a cache with a {kind} cannot be restored")


def loadable(cache: Iterable[Any]) -> list[Any]:
    """Returns the cache in classes that mlx-lm's load_prompt_cache knows."""

    def wrapped(entry: Any) -> Any:
        arrays = caches.ArraysCache(0)
        arrays.cache = [getattr(entry, name) for name in _DEEPSEEK_FIELDS]
        arrays.cache.append(mx.array(entry.offset))
        return arrays

    return [wrapped(entry) if kind_of(entry) == _DEEPSEEK_CLASS else entry for entry in cache]


def _state_parts(cache: Iterable[Any]) -> list[Any]:
    return [part for part in parts_of(cache) if kind_of(part) == "ArraysCache"]


def widened(cache: list[Any]) -> tuple[list[Any], str]:
    """Returns the cache with f32 states, and the types that `narrow` must give them back.

    The lossy codec takes a model's states only if all are f32, and a convolution's seldom are.
    """
    states = [state for part in _state_parts(cache) for state in part.cache if state is not None]
    types = [_type_of(state) for state in states]
    has_matrices = any(state.ndim == 4 and state.dtype == mx.float32 for state in states)
    if not has_matrices or not {"float32"} < set(types) <= set(_FLOAT_TYPES):
        return cache, ""

    def wide(entry: Any) -> Any:
        if kind_of(entry) == "CacheList":
            return caches.CacheList(*map(wide, entry.caches))
        if kind_of(entry) == "ArraysCache":
            entry = copy.copy(entry)
            entry.cache = [None if s is None else s.astype(mx.float32) for s in entry.cache]
        return entry

    return [wide(entry) for entry in cache], " ".join(types)


def _type_of(state: Any) -> str:
    return str(state.dtype).rpartition(".")[2]


def narrow(cache: list[Any], types: str) -> None:
    """Undoes `widened`. Raises KeyError or IndexError if the types are not those of this cache."""
    left = [_FLOAT_TYPES[name] for name in types.split()]
    for part in _state_parts(cache) if left else ():
        part.cache = [None if s is None else s.astype(left.pop(0)) for s in part.cache]


def describe(cache: Iterable[Any], usual: Iterable[Any]) -> str:
    """Returns the keywords for which a cache holds less than the model's usual one, if it does."""
    for part, model_part in zip(parts_of(cache), parts_of(usual), strict=False):
        kind = kind_of(part)
        if kind == "QuantizedKVCache":
            return _quantised(part.bits, part.group_size)
        is_bounded = kind == "RotatingKVCache" and kind_of(model_part) == "KVCache"
        if is_bounded and part.offset > part.max_size:
            return _rotating(part.max_size)
    return ""


def first_rows(part: Any) -> int:
    """Returns how many of the part's first cells hold the first positions."""
    match kind_of(part):
        case "KVCache" | "QuantizedKVCache" | "ConcatenateKVCache":
            return int(part.offset)
        case "RotatingKVCache":
            return int(part.offset if part.offset <= part.max_size else part.keep)
        case "ChunkedKVCache" if part.start_position == 0:
            return int(part.offset)
    return 0


def fitted(stored: list[Any], new: list[Any], allowed: Allowed) -> list[Any] | None:
    """Returns a loaded cache in the classes of the `new` one, or of those that are allowed.

    Returns None if it holds other rows than such a cache would. Both arguments are used up.
    """
    if len(stored) != len(new):
        return None
    entries = [_fitted_entry(*pair, allowed) for pair in zip(stored, new, strict=True)]
    return None if any(entry is None for entry in entries) else entries


def _fitted_entry(stored: Any, new: Any, allowed: Allowed) -> Any:
    kind, wanted = kind_of(stored), kind_of(new)
    if wanted == _DEEPSEEK_CLASS:
        if kind != "ArraysCache" or len(stored.cache) != len(_DEEPSEEK_FIELDS) + 1:
            return None
        vars(new).update(zip(_DEEPSEEK_FIELDS, stored.cache, strict=False))
        new.offset = stored.cache[-1].item()
        return new
    if kind == "QuantizedKVCache":
        is_asked = (stored.bits, stored.group_size) == (allowed.kv_bits, allowed.kv_group_size)
        return stored if is_asked and wanted == "KVCache" else None
    if kind == "RotatingKVCache" and wanted == "KVCache" and stored.max_size == allowed.max_kv_size:
        return stored
    if kind == wanted == "CacheList":
        members = fitted(list(stored.caches), list(new.caches), allowed)
        return None if members is None else caches.CacheList(*members)
    if kind == wanted == "ArraysCache":
        return stored if len(stored.cache) == len(new.cache) else None
    settings = ("max_size", "keep", "chunk_size")
    if kind == wanted and all(getattr(stored, s, 0) == getattr(new, s, 0) for s in settings):
        return stored
    # Until a window has moved, its rows are those of a full cache.
    if {kind, wanted} <= {"KVCache", "RotatingKVCache"} and first_rows(stored) == stored.offset:
        if wanted == "RotatingKVCache" and stored.offset > new.max_size:
            return None
        if stored.keys is not None:
            new.update_and_fetch(*(rows[:, :, : stored.offset] for rows in stored.state[:2]))
        return new
    return None


def cut(cache: list[Any], held: int, count: int) -> bool:
    """Cuts a cache of `held` tokens back to `count`. Returns whether it is then sound."""
    for part in parts_of(cache):
        offset = getattr(part, "offset", held)
        if not isinstance(offset, int) or offset not in (0, held):  # A batch has an array of them.
            return False
        if offset == 0:  # The model does not use this part.
            continue
        if count != held:
            if first_rows(part) != held:
                return False
            part.trim(held - count)
            if kind_of(part) == "ConcatenateKVCache":  # Its `trim` leaves the rows in place.
                part.state = [rows[..., :count, :] for rows in part.state]
    return True
