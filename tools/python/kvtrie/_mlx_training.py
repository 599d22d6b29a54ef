"""Trains a profile with an mlx-lm model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from . import _training
from ._arrays import DTYPES, Array, as_numpy
from ._errors import InvalidArgumentError, UnsupportedError
from ._mlx_cache import caches, kind_of, mx
from ._mlx_identity import identity_of, is_mlx_model
from ._rope import Rope


def _array(array: Array) -> Any:
    if array.dtype == DTYPES["bf16"]:
        return mx.array(array.view(np.int16)).view(mx.bfloat16)
    return mx.array(array)


def _named_parts(cache: list[Any]) -> Iterator[tuple[int, str, Any]]:
    """Yields each part with its layer, and the start of its tensors' names in mlx-lm's file."""
    for index, entry in enumerate(cache):
        if kind_of(entry) == "CacheList":
            yield from ((index, f"{index}.{i}.0", part) for i, part in enumerate(entry.caches))
        else:
            yield index, str(index), entry


class _Runner(_training.Runner):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        parts = [(i, kind_of(p)) for i, _, p in _named_parts(caches.make_prompt_cache(model))]
        layers = [index for index, kind in parts if kind != "ArraysCache"]
        unknown = sorted({k for _, k in parts} - {"KVCache", "RotatingKVCache", "ArraysCache"})
        if unknown or len(set(layers)) != len(layers):
            raise UnsupportedError(
                f"a model with a {unknown[0] if unknown else 'CacheList of several KVCaches'}"
                " cannot be trained on text; use Archive.train"
            )
        super().__init__(tokenizer, {index for index, kind in parts if kind == "RotatingKVCache"})
        self.model = model
        self.key = mx.random.key(0)
        self.state_types: dict[str, Any] = {}  # The states are kept as f32, as in a lossy session.

    def state(self, name: str) -> Any:
        is_known = name in self.states
        return mx.array(self.states[name]).astype(self.state_types[name]) if is_known else None

    def state_shape(self) -> tuple[int, int]:
        matrices = [
            state
            for name, state in self.states.items()
            if state.ndim == 4 and self.state_types[name] == mx.float32
        ]
        rows, columns = max(matrices, key=np.size).shape[2:] if matrices else (0, 0)
        return rows, columns

    def forward(self, past: list[list[Any]], tokens: list[int]) -> tuple[Any, list[Any]]:
        """Returns the logits and the cache. `past` stands for the rows, in their order."""
        cache = caches.make_prompt_cache(self.model)
        for index in self.sliding:
            entry = cache[index]
            if kind_of(entry) == "CacheList":
                entry.caches = [
                    caches.KVCache() if kind_of(part) == "RotatingKVCache" else part
                    for part in entry.caches
                ]
            else:
                cache[index] = caches.KVCache()
        rows = dict(zip(self.rows, past, strict=True))
        for index, name, part in _named_parts(cache):
            if kind_of(part) == "ArraysCache":
                part.cache = [self.state(f"{name}.0.{i}") for i in range(len(part.cache))]
            elif index in rows:
                part.keys, part.values, part.offset = *rows[index], self.length()
        return self.model(mx.array([tokens]), cache=cache)[0], cache

    def arrays(self) -> list[list[Any]]:
        return [[_array(array)[None] for array in pair] for pair in self.rows.values()]

    def run(self, tokens: list[int]) -> Any:
        logits, cache = self.forward(self.arrays(), tokens)
        for index, name, part in _named_parts(cache):
            if kind_of(part) == "ArraysCache":
                states = {f"{name}.0.{i}": s for i, s in enumerate(part.cache) if s is not None}
                self.states |= {key: as_numpy(s.astype(mx.float32)) for key, s in states.items()}
                self.state_types |= {key: state.dtype for key, state in states.items()}
            elif part.keys is not None:
                keys, values = (rows[0, :, : part.offset] for rows in (part.keys, part.values))
                self.rows[index] = (as_numpy(keys), as_numpy(values))
        return logits.astype(mx.float32)

    def gradients(self, tokens: list[int], temperature: float) -> _training.Pairs:
        self.key, key = mx.random.split(self.key)

        def loss(past: list[list[Any]]) -> Any:
            logits = self.forward(past, tokens)[0].astype(mx.float32) / temperature
            labels = mx.stop_gradient(mx.random.categorical(mx.stop_gradient(logits), key=key))
            chosen = mx.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]
            return temperature * (mx.logsumexp(logits, axis=-1) - chosen).sum()

        found = mx.grad(loss)(self.arrays())
        mx.eval(found)
        return {
            index: (as_numpy(keys[0]), as_numpy(values[0]))
            for index, (keys, values) in zip(self.rows, found, strict=True)
        }


def _radians_in(model: Any) -> set[tuple[float, ...]]:
    found = set()
    for rope in (module.rope for module in model.modules() if hasattr(module, "rope")):
        if getattr(rope, "_freqs", None) is not None:
            found.add(tuple((1 / as_numpy(rope._freqs).astype(float)).tolist()))
        elif hasattr(rope, "base") and hasattr(rope, "dims"):
            found.add(
                tuple(
                    getattr(rope, "scale", 1) * r
                    for r in Rope.with_base(rope.base, rope.dims).radians
                )
            )
    return found


def train(
    output: str | os.PathLike[str],
    model: Any,
    tokenizer: Any,
    texts: Iterable[str | Sequence[int]],
    *,
    context: int = 4096,
    max_tokens: int = 49152,
    lossy: bool = True,
    identity: Any = None,
    threads: int = 0,
    progress: bool | None = None,
) -> None:
    """Fits a profile on texts or lists of tokens, for the exact codec and the lossy one.

    `threads` is for the fitting, and by default one for each core. Progress is shown on standard
    error if that is a terminal, unless `progress` says otherwise.
    """
    if not is_mlx_model(model):
        raise InvalidArgumentError(f"a {type(model).__name__} is no mlx-lm model")
    _training.train(
        output,
        identity_of(model, identity),
        _Runner(model, tokenizer),
        _radians_in(model),
        texts,
        context,
        max_tokens,
        lossy,
        threads,
        progress,
    )
