"""Remembers the identity of each loaded model, as hashing its weights takes long."""

import json
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from . import _native
from ._arrays import as_numpy, bytes_of

# By the id of a loaded model: what shows a change of it, and its identity.
_known: dict[int, tuple[object, _native.Model]] = {}


def remembered(
    model: Any,
    name: str,
    settings: object,
    stamp: object,
    weights: Callable[[], Iterable[tuple[str, Any]]],
) -> _native.Model:
    """Hashes the weights again only if the settings or the stamp have changed."""
    text = json.dumps(settings, default=str, sort_keys=True)
    if id(model) not in _known:
        weakref.finalize(model, _known.pop, id(model), None)
    elif _known[id(model)][0] == (text, stamp):
        return _known[id(model)][1]
    digests = sorted((key, _native.digest(bytes_of(as_numpy(array)))) for key, array in weights())
    identity = _native.Model.with_id(json.dumps([text, digests]), name[-200:])
    _known[id(model)] = ((text, stamp), identity)
    return identity
