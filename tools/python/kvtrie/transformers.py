"""Saves and restores a transformers `DynamicCache`.

cache = kvtrie.transformers.restore(archive, model, input_ids)
output = model.generate(input_ids, past_key_values=cache)
kvtrie.transformers.save(archive, "chat", model, output, cache)
"""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from ._archive import Archive, Coding, NewSession
from ._arrays import Array, Layer, as_numpy, as_tokens
from ._errors import InvalidArgumentError, UnsupportedError, optional
from ._reports import Added
from ._torch_tensors import devices_of, tensor_of
from ._transformers_training import train

_torch = optional("torch", "kvtrie.transformers")
_transformers = optional("transformers", "kvtrie.transformers")

__all__ = ["restore", "save", "save_batch", "train"]

_KINDS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_LOSSY_MARK = "_kvtrie_lossy"


def _check(cache: Any) -> None:
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [cache])}
    if unknown := sorted(kinds - set(_KINDS)):
        raise UnsupportedError(
            f"a cache with a {unknown[0]} is not supported; only a DynamicCache of K and V is"
        )


def _layers_of(cache: Any) -> tuple[dict[int, Layer], int]:
    """And the number of tokens that it has seen."""
    _check(cache)
    length = int(cache.get_seq_length())
    if length == 0:
        raise InvalidArgumentError(
            "the cache is empty; pass it to the model as past_key_values first"
        )
    layers = {}
    for index, layer in enumerate(cache.layers):
        if layer.is_initialized:
            positions = (
                np.arange(length - layer.keys.shape[2], length) if layer.is_sliding else None
            )
            layers[index] = Layer(layer.keys, layer.values, positions)
    return layers, length


def _seen(tokens: Any, length: int) -> Array:
    """`generate` gives one token more than the model has run."""
    ids = as_numpy(getattr(tokens, "sequences", tokens))
    return ids[..., :length] if ids.ndim and ids.shape[-1] == length + 1 else ids


def save(
    archive: Archive,
    name: str,
    model: Any,
    tokens: Any,
    cache: Any,
    *,
    labels: Mapping[str, str] | None = None,
    identity: Any = None,
    **coding: Unpack[Coding],
) -> Added:
    """Stores the cache of one sequence. `tokens` may be what `generate` returned.

    Here and below, `identity` stands for the model's own, such as its folder or a `Model.named`.
    """
    layers, length = _layers_of(cache)
    new = NewSession(
        name, layers, _seen(tokens, length), labels or {}, getattr(cache, _LOSSY_MARK, False)
    )
    return archive.add_many([new], model=identity or model, **coding)[0]


def save_batch(
    archive: Archive,
    names: Sequence[str],
    model: Any,
    tokens: Any,
    cache: Any,
    attention_mask: Any,
    *,
    labels: Sequence[Mapping[str, str]] | None = None,
    identity: Any = None,
    **coding: Unpack[Coding],
) -> list[Added]:
    """Stores each sequence of a padded batch, in one commit. The mask may be the prompt's alone.

    Padding on the left must have taken no positions: `generate` sees to that, and a plain call of
    the model needs `position_ids`.
    """
    layers, length = _layers_of(cache)
    ids, mask = _seen(tokens, length), as_numpy(attention_mask)[:, :length]
    if ids.ndim != 2 or ids.shape[1] != length:
        raise InvalidArgumentError(
            f"the cache holds {length} tokens, and the tokens have the shape {ids.shape}"
        )
    mask = np.pad(mask, [(0, 0), (0, length - mask.shape[1])], constant_values=1)
    return archive.add_batch(
        names,
        layers,
        tokens=ids,
        mask=mask,
        labels=labels,
        continues_lossy=getattr(cache, _LOSSY_MARK, False),
        model=identity or model,
        **coding,
    )


def restore(
    archive: Archive, model: Any, tokens: Any, *, exact: bool = False, identity: Any = None
) -> Any:
    """A DynamicCache with the longest stored prefix of the tokens but the last. It may be empty.

    Only this model's sessions are searched. `exact` passes over lossy ones.
    """
    cache = _transformers.DynamicCache(config=model.config)
    _check(cache)
    found = archive.longest_prefix(as_tokens(tokens)[:-1], model=identity or model, exact=exact)
    if found is None:
        return cache
    stored = archive.read(found.name, tokens=range(found.tokens), model=identity or model).layers
    for index, layer in enumerate(cache.layers):
        needed = min(found.tokens, layer.sliding_window - 1) if layer.is_sliding else found.tokens
        # As when a batch was padded on the right.
        if index not in stored or not np.array_equal(
            stored[index].positions[-needed:], np.arange(found.tokens - needed, found.tokens)
        ):
            return cache
    devices = devices_of(model)
    for index, rows in stored.items():
        keys, values = (
            tensor_of(array, devices.get(index, model.device)).to(model.dtype) for array in rows
        )
        layer = cache.layers[index]
        layer.lazy_initialization(keys, values)
        first = 1 - layer.sliding_window if layer.is_sliding else 0
        layer.keys, layer.values = keys[:, :, first:], values[:, :, first:]
        if layer.is_sliding:
            layer.cumulative_length = found.tokens
    setattr(cache, _LOSSY_MARK, found.lossy)
    return cache
