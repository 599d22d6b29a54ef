"""Saves and restores a transformers `DynamicCache`.

cache = kvtrie.transformers.restore(archive, model, input_ids)
output = model.generate(input_ids, past_key_values=cache)
kvtrie.transformers.save(archive, "chat", model, output, cache)
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from . import _training
from ._archive import Archive, Coding, NewSession
from ._arrays import DTYPES, Array, Layer, as_numpy, as_tokens
from ._errors import InvalidArgumentError, UnsupportedError, optional
from ._reports import Added
from ._rope import radians_in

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


def _tensor(array: Array, device: Any) -> Any:
    if array.dtype == DTYPES["bf16"]:
        return _torch.from_numpy(array.view(np.int16)).view(_torch.bfloat16)[None].to(device)
    return _torch.from_numpy(array)[None].to(device)


def _devices_of(model: Any) -> dict[int, Any]:
    """Each layer's, as a model may be spread over several."""
    modules = [
        module for module in model.modules() if isinstance(getattr(module, "layer_idx", None), int)
    ]
    devices = {
        module.layer_idx: weight.device for module in modules for weight in module.parameters()
    }
    return {index: device for index, device in devices.items() if device.type != "meta"}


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
    devices = _devices_of(model)
    for index, rows in stored.items():
        keys, values = (
            _tensor(array, devices.get(index, model.device)).to(model.dtype) for array in rows
        )
        layer = cache.layers[index]
        layer.lazy_initialization(keys, values)
        first = 1 - layer.sliding_window if layer.is_sliding else 0
        layer.keys, layer.values = keys[:, :, first:], values[:, :, first:]
        if layer.is_sliding:
            layer.cumulative_length = found.tokens
    setattr(cache, _LOSSY_MARK, found.lossy)
    return cache


class _Runner(_training.Runner):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        cache = _transformers.DynamicCache(config=model.config)
        _check(cache)
        super().__init__(tokenizer, [layer.is_sliding for layer in cache.layers])
        self.model = model
        self.devices = _devices_of(model)
        self.random = _torch.Generator().manual_seed(0)

    def tensors(self) -> list[list[Any]]:
        return [
            [_tensor(array, self.devices.get(i, self.model.device)) for array in pair]
            for i, pair in enumerate(self.cache)
        ]

    def forward(self, past: list[list[Any]], tokens: list[int]) -> Any:
        cache = _transformers.DynamicCache([tuple(pair) for pair in past])
        return self.model(
            _torch.tensor([tokens], device=self.model.device), past_key_values=cache, use_cache=True
        )

    def run(self, tokens: list[int]) -> Array:
        with _torch.no_grad():
            output = self.forward(self.tensors(), tokens)
        self.cache = [
            (as_numpy(layer.keys[0]), as_numpy(layer.values[0]))
            for layer in output.past_key_values.layers
        ]
        return as_numpy(output.logits[0])

    def gradients(self, tokens: list[int], temperature: float) -> _training.Pairs:
        with _torch.enable_grad():
            past = [[tensor.requires_grad_() for tensor in pair] for pair in self.tensors()]
            logits = self.forward(past, tokens).logits[0].float() / temperature
            labels = _torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=self.random)
            loss = temperature * _torch.nn.functional.cross_entropy(
                logits, labels[:, 0].to(logits.device), reduction="sum"
            )
            found = [
                as_numpy(g[0])
                for g in _torch.autograd.grad(loss, [t for pair in past for t in pair])
            ]
        return list(zip(found[::2], found[1::2], strict=True))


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
    context = min(context, getattr(model.config, "max_position_embeddings", context))
    _training.train(
        output,
        identity or model,
        _Runner(model, tokenizer),
        radians_in(model),
        texts,
        context,
        max_tokens,
        lossy,
    )
