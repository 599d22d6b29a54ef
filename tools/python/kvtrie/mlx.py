"""Saves and restores an mlx-lm prompt cache, of any class.

cache, rest = kvtrie.mlx.restore(archive, model, tokens)
reply = [r.token for r in mlx_lm.stream_generate(model, tokenizer, rest, prompt_cache=cache)]
kvtrie.mlx.save(archive, "chat", model, tokens + reply, cache)
"""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from . import _training
from ._archive import Archive, Coding, NewSession
from ._arrays import DTYPES, Array, as_numpy, as_tokens
from ._errors import UnsupportedError, optional
from ._reports import Added
from ._rope import Rope

_mx = optional("mlx.core", "kvtrie.mlx")
_caches = optional("mlx_lm.models.cache", "kvtrie.mlx", "mlx-lm")

__all__ = ["restore", "save", "train"]

_LOSSY_MARK = "_kvtrie_lossy"


def save(
    archive: Archive,
    name: str,
    model: Any,
    tokens: Any,
    cache: list[Any],
    *,
    labels: Mapping[str, str] | None = None,
    identity: Any = None,
    **coding: Unpack[Coding],
) -> Added:
    """Stores it as mlx-lm's own file. `tokens` are all that the model has run.

    Here and below, `identity` stands for the model's own, such as its folder or a `Model.named`.
    """
    with tempfile.TemporaryDirectory(prefix="kvtrie-") as folder:
        path = Path(folder, "cache.safetensors")
        _caches.save_prompt_cache(str(path), cache)
        new = NewSession(name, path, tokens, labels or {}, getattr(cache[0], _LOSSY_MARK, False))
        return archive.add_many([new], model=identity or model, **coding)[0]


def restore(
    archive: Archive,
    model: Any,
    tokens: Any,
    *,
    exact: bool = False,
    identity: Any = None,
    max_kv_size: int | None = None,
) -> tuple[list[Any], list[int]]:
    """A prompt cache with the longest stored prefix of the tokens but the last, and the rest.

    Only this model's sessions are searched. `exact` passes over lossy ones. If none is found, the
    cache is a new one, with `max_kv_size`.
    """
    ids = as_tokens(tokens)
    if found := archive.longest_prefix(ids[:-1], model=identity or model, exact=exact):
        with tempfile.TemporaryDirectory(prefix="kvtrie-") as folder:
            path = Path(folder, "cache.safetensors")
            archive.unpack(found.name, path, model=identity or model)
            try:
                cache = _caches.load_prompt_cache(str(path))
            except (ValueError, KeyError, IndexError, TypeError, RuntimeError) as error:
                raise UnsupportedError(
                    f"{found.name!r} is no prompt cache that this mlx-lm loads"
                ) from error
            _mx.eval([layer.state for layer in cache])
        surplus = len(archive.tokens(found.name)) - found.tokens
        if surplus == 0 or _caches.trim_prompt_cache(cache, surplus) == surplus:
            setattr(cache[0], _LOSSY_MARK, found.lossy)
            return cache, ids[found.tokens :].tolist()
    return _caches.make_prompt_cache(model, max_kv_size), ids.tolist()


def _array(array: Array) -> Any:
    if array.dtype == DTYPES["bf16"]:
        return _mx.array(array.view(np.int16)).view(_mx.bfloat16)[None]
    return _mx.array(array)[None]


class _Runner(_training.Runner):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        kinds = [type(layer).__name__ for layer in _caches.make_prompt_cache(model)]
        if unknown := sorted(set(kinds) - {"KVCache", "RotatingKVCache"}):
            raise UnsupportedError(
                f"a model with a {unknown[0]} cannot be trained on text; use Archive.train"
            )
        super().__init__(tokenizer, [kind == "RotatingKVCache" for kind in kinds])
        self.model = model
        self.key = _mx.random.key(0)

    def forward(self, past: list[list[Any]], tokens: list[int]) -> tuple[Any, list[Any]]:
        cache = [_caches.KVCache() for _ in self.sliding]
        for layer, (keys, values) in zip(cache, past, strict=False):
            layer.keys, layer.values, layer.offset = keys, values, keys.shape[2]
        return self.model(_mx.array([tokens]), cache=cache)[0], cache

    def arrays(self) -> list[list[Any]]:
        return [[_array(array) for array in pair] for pair in self.cache]

    def run(self, tokens: list[int]) -> Any:
        logits, cache = self.forward(self.arrays(), tokens)
        self.cache = [
            (as_numpy(c.keys[0, :, : c.offset]), as_numpy(c.values[0, :, : c.offset]))
            for c in cache
        ]
        return logits.astype(_mx.float32)

    def gradients(self, tokens: list[int], temperature: float) -> _training.Pairs:
        self.key, key = _mx.random.split(self.key)

        def loss(past: list[list[Any]]) -> Any:
            logits = self.forward(past, tokens)[0].astype(_mx.float32) / temperature
            labels = _mx.stop_gradient(_mx.random.categorical(_mx.stop_gradient(logits), key=key))
            chosen = _mx.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]
            return temperature * (_mx.logsumexp(logits, axis=-1) - chosen).sum()

        return [
            (as_numpy(keys[0]), as_numpy(values[0]))
            for keys, values in _mx.grad(loss)(self.arrays())
        ]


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
) -> None:
    """Fits a profile on texts or lists of tokens, for the exact codec and the lossy one."""
    _training.train(
        output,
        identity or model,
        _Runner(model, tokenizer),
        _radians_in(model),
        texts,
        context,
        max_tokens,
        lossy,
    )
