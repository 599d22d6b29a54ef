"""Remembers the identity of each loaded model, as hashing its weights takes long."""

import json
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from . import _native
from ._arrays import as_numpy, bytes_of

Digests = list[tuple[str, str]]  # of each weight, after its name

# By the id of a loaded model: what shows a change of it, its identity, and its weights' digests.
_known: dict[int, tuple[object, _native.Model, Digests]] = {}


def _text_of(settings: object) -> str:
    return json.dumps(settings, default=str, sort_keys=True)


def identity_of(name: str, settings: object, digests: Iterable[tuple[str, str]]) -> _native.Model:
    return _native.Model.with_id(json.dumps([_text_of(settings), sorted(digests)]), name[-200:])


def remembered(
    model: Any,
    name: str,
    settings: object,
    stamp: object,
    weights: Callable[[], Iterable[tuple[str, Any]]],
) -> _native.Model:
    """Hashes the weights again only if the settings or the stamp have changed."""
    state = (_text_of(settings), stamp)
    if id(model) not in _known:
        weakref.finalize(model, _known.pop, id(model), None)
    elif _known[id(model)][0] == state:
        return _known[id(model)][1]
    digests = [(key, _native.digest(bytes_of(as_numpy(array)))) for key, array in weights()]
    _known[id(model)] = (state, identity_of(name, settings, digests), digests)
    return _known[id(model)][1]


def remembered_digests(model: Any) -> Digests:
    """Returns those of the last call of `remembered` for this model, in the weights' order."""
    return _known[id(model)][2]
