"""Remembers the identity of each loaded model, as hashing its weights takes long."""

import json
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import _native
from ._arrays import as_numpy, bytes_of

Digests = list[tuple[str, str]]  # of each weight, after its name

# Hashing is bound by the memory's speed, so more threads than this gain little.
_MOST_THREADS = 4
# A smaller weight is hashed in less time than it takes to hand it to a thread.
_LEAST_THREAD_BYTES = 1 << 20

# By the id of a loaded model: what shows a change of it, its identity, and its weights' digests.
_known: dict[int, tuple[object, _native.Model, Digests]] = {}


def _text_of(settings: object) -> str:
    return json.dumps(settings, default=str, sort_keys=True)


def identity_of(name: str, settings: object, digests: Iterable[tuple[str, str]]) -> _native.Model:
    return _native.Model.with_id(json.dumps([_text_of(settings), sorted(digests)]), name[-200:])


def _cores() -> int:
    """Only Linux says which cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _digests_of(weights: Mapping[str, Any], raw: Callable[[Any], Any]) -> Digests:
    """Tied weights are one object, and are hashed once."""
    threads = min(_cores(), _MOST_THREADS)
    digests: dict[int, str] = {}
    running: deque[tuple[int, Future[str]]] = deque()
    with ThreadPoolExecutor(threads, "kvtrie-hash") as pool:
        for key, weight in {id(weight): weight for weight in weights.values()}.items():
            data = bytes_of(as_numpy(raw(weight)))
            if threads == 1 or data.size < _LEAST_THREAD_BYTES:
                digests[key] = _native.digest(data)
                continue
            # A weight from another device is a copy, so only a few may wait.
            if len(running) > threads:
                done, digest = running.popleft()
                digests[done] = digest.result()
            try:
                running.append((key, pool.submit(_native.digest, data)))
            except RuntimeError:
                # No thread starts once the main one has ended, as in a handler of `atexit`.
                digests[key], threads = _native.digest(data), 1
    digests |= {key: digest.result() for key, digest in running}
    return [(name, digests[id(weight)]) for name, weight in weights.items()]


def remembered(
    model: Any,
    name: str,
    settings: object,
    stamp: object,
    weights: Mapping[str, Any],
    raw: Callable[[Any], Any] = lambda weight: weight,
) -> _native.Model:
    """Hashes the weights again only if the settings or the stamp have changed.

    `raw` gives an array of a weight's bytes.
    """
    state = (_text_of(settings), stamp)
    if id(model) not in _known:
        weakref.finalize(model, _known.pop, id(model), None)
    elif _known[id(model)][0] == state:
        return _known[id(model)][1]
    digests = _digests_of(weights, raw)
    _known[id(model)] = (state, identity_of(name, settings, digests), digests)
    return _known[id(model)][1]


def remembered_digests(model: Any) -> Digests:
    """Returns those of the last call of `remembered` for this model, in the weights' order."""
    return _known[id(model)][2]
