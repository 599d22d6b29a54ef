"""Saves and restores an mlx-lm prompt cache.

cache, rest = kvtrie.mlx.restore(archive, model, tokens)
reply = [r.token for r in mlx_lm.stream_generate(model, tokenizer, rest, prompt_cache=cache)]
kvtrie.mlx.save(archive, "chat", model, tokens + reply, cache)
"""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _mlx_cache, _mlx_check, _native
from ._archive import Archive, Coding, NewSession
from ._arrays import as_tokens
from ._candidates import check_archive, common_length, runners_up
from ._errors import InvalidArgumentError
from ._mlx_cache import Allowed, caches, mx
from ._mlx_identity import identity_of, is_mlx_model
from ._mlx_training import train
from ._reports import Added, Prefix, Session
from ._token_check import MADE_UP_LABEL, MADE_UP_MISFIT
from ._upkeep import whole

__all__ = ["restore", "save", "train"]

_LOSSY_MARK = "_kvtrie_lossy"
_MADE_UP_MARK = "_kvtrie_made_up"
# A session has this label if it holds less than its model's usual cache, so that a search can pass
# over it without decoding it. Its value is the keywords with which `restore` takes it.
_NEEDS_LABEL = "mlx-needs"
_STATE_TYPES = "kvtrie_state_types"  # This is a key of the file's metadata.


def save(
    archive: Archive,
    name: str,
    model: Any,
    tokens: Any,
    cache: list[Any],
    *,
    labels: Mapping[str, str] | None = None,
    identity: Any = None,
    made_up_tokens: bool = False,
    **coding: Unpack[Coding],
) -> Added:
    """Stores it as mlx-lm's own file. `tokens` are all that the model has run.

    Here and below, `identity` stands for the model's own, such as its folder or a `Model.named`.
    `made_up_tokens` says that the model ran on embeddings, for which the tokens are only names.
    """
    check_archive(archive)
    _mlx_cache.check_classes(cache)
    labels, metadata = dict(labels or {}), {}
    if made_up_tokens := made_up_tokens or any(hasattr(entry, _MADE_UP_MARK) for entry in cache):
        labels[MADE_UP_LABEL] = "yes"
    if is_mlx_model(model):
        if needs := _mlx_cache.describe(cache, caches.make_prompt_cache(model)):
            labels[_NEEDS_LABEL] = needs
        ids = [] if tokens is None else as_tokens(tokens).tolist()
        is_lossy = any(getattr(entry, _LOSSY_MARK, False) for entry in cache)
        _mlx_check.check_source(model, ids, cache, not (is_lossy or made_up_tokens))
        metadata = {} if made_up_tokens else _mlx_check.witness(model, ids, cache)
    stored = _mlx_cache.loadable(cache)
    if coding.get("codec") == "lossy":
        stored, types = _mlx_cache.widened(stored)
        metadata |= {_STATE_TYPES: types} if types else {}

    def add(entries: list[Any], metadata: dict[str, str]) -> Added:
        with tempfile.TemporaryDirectory(prefix="kvtrie-") as folder:
            path = Path(folder, "cache.safetensors")
            caches.save_prompt_cache(str(path), entries, metadata)
            new = NewSession(name, path, tokens, labels, getattr(cache[0], _LOSSY_MARK, False))
            return archive.add_many([new], model=identity_of(model, identity), **coding)[0]

    if metadata and not coding.get("replace") and name in archive:
        # Saving the same cache again needs no `replace`, and release 1.0 wrote no metadata.
        with contextlib.suppress(InvalidArgumentError):
            return add(_mlx_cache.loadable(cache), {})
    return add(stored, metadata)


def restore(
    archive: Archive,
    model: Any,
    tokens: Any,
    *,
    exact: bool = False,
    identity: Any = None,
    max_kv_size: int | None = None,
    kv_bits: int | None = None,
    kv_group_size: int = 64,
    made_up_tokens: bool = False,
) -> tuple[list[Any], list[int]]:
    """A prompt cache with the longest stored prefix of the tokens but the last, and the rest.

    Only this model's sessions are searched. `exact` passes over lossy ones. A rotating or quantised
    cache is restored only for the `max_kv_size`, or `kv_bits` and `kv_group_size`, that it was made
    with. If none is found, the cache is a new one, with `max_kv_size`. With `made_up_tokens`, the
    tokens only name embeddings, so the rows are not compared with the model's, here or in `save`.
    """
    check_archive(archive)
    if not is_mlx_model(model):
        raise InvalidArgumentError(f"a {type(model).__name__} is no mlx-lm model")
    ids, known = as_tokens(tokens), identity_of(model, identity)
    allowed = Allowed(whole(max_kv_size, "max_kv_size"), whole(kv_bits, "kv_bits"), kv_group_size)
    empty = caches.make_prompt_cache(model, allowed.max_kv_size)
    _mlx_cache.check_classes(empty)
    if len(ids) <= _mlx_check.most_tokens(model):
        for tried, found in enumerate(_candidates(archive, known, ids[:-1], exact, allowed)):
            prefix = ids[: found.tokens]
            if cache := _load(archive, model, known, found, prefix, allowed, made_up_tokens):
                if tried != 0:  # The archive counts only the session that it found itself.
                    archive.note_use(found.name)
                setattr(cache[0], _LOSSY_MARK, found.lossy)
                return _marked(cache, made_up_tokens), ids[found.tokens :].tolist()
    return _marked(empty, made_up_tokens), ids.tolist()


def _marked(cache: list[Any], made_up_tokens: bool) -> list[Any]:
    for entry in cache if made_up_tokens else ():
        setattr(entry, _MADE_UP_MARK, True)
    return cache


def _candidates(
    archive: Archive, known: _native.Model, ids: NDArray[np.int32], exact: bool, allowed: Allowed
) -> Iterator[Prefix]:
    """Yields the best session by the index, and then the model's others, the longest first."""
    best = archive.longest_prefix(ids, model=known, exact=exact)
    if best is None:
        return
    yield best

    def may_fit(session: Session) -> bool:
        return session.labels.get(_NEEDS_LABEL, "") in allowed.descriptions()

    yield from runners_up(archive, known, ids, best, exact, may_fit)


def _load(
    archive: Archive,
    model: Any,
    known: _native.Model,
    found: Prefix,
    ids: NDArray[np.int32],
    allowed: Allowed,
    made_up_tokens: bool,
) -> list[Any] | None:
    """Returns the session's cache, cut to these tokens, or None if it does not fit."""
    if not made_up_tokens and MADE_UP_LABEL in archive._find(found.name).labels:
        warnings.warn(f"{found.name!r} is passed over: {MADE_UP_MISFIT}", stacklevel=3)
        return None
    with tempfile.TemporaryDirectory(prefix="kvtrie-") as folder:
        path = Path(folder, "cache.safetensors")
        archive.unpack(found.name, path, model=known)
        try:
            stored, metadata = caches.load_prompt_cache(str(path), return_metadata=True)
            metadata = dict(metadata)
            _mlx_cache.narrow(stored, metadata.get(_STATE_TYPES, ""))
        except (ValueError, KeyError, IndexError, TypeError, RuntimeError, AttributeError):
            return None  # Another engine, or another release of mlx-lm, wrote it.
        mx.eval([entry.state for entry in stored])
    held = archive.tokens(found.name)
    if common_length(held, ids) != len(ids) or len(held) > _mlx_check.most_tokens(model):
        return None
    if not _mlx_cache.cut(stored, len(held), len(ids)):
        return None
    needs = _mlx_cache.describe(stored, caches.make_prompt_cache(model))
    cache = _mlx_cache.fitted(stored, caches.make_prompt_cache(model, allowed.max_kv_size), allowed)
    if not cache and needs not in allowed.descriptions():
        warnings.warn(
            f"{found.name!r} is passed over: it holds less than a full cache, and is restored only"
            f" with {needs}",
            stacklevel=3,
        )
    if made_up_tokens:
        return cache
    if cache and not _mlx_check.is_own(model, ids.tolist(), cache, metadata, found.lossy):
        warnings.warn(
            f"{found.name!r} is passed over: it has this model's identity, but the model now"
            " computes other values for its tokens",
            stacklevel=3,
        )
        return None
    return cache
