"""Trains a profile with a transformers model."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from . import _training
from ._arrays import Array, as_numpy
from ._errors import UnsupportedError, optional
from ._rope import radians_in
from ._torch_tensors import devices_of, tensor_of

_torch = optional("torch", "kvtrie.transformers")
_transformers = optional("transformers", "kvtrie.transformers")


class _Runner(_training.Runner):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        cache = _transformers.DynamicCache(config=model.config)
        kinds = {type(layer).__name__ for layer in cache.layers}
        if unknown := sorted(kinds - {"DynamicLayer", "DynamicSlidingWindowLayer"}):
            raise UnsupportedError(f"a model with a {unknown[0]} cannot be trained on text")
        super().__init__(tokenizer, [layer.is_sliding for layer in cache.layers])
        self.model = model
        self.devices = devices_of(model)
        self.random = _torch.Generator().manual_seed(0)

    def tensors(self) -> list[list[Any]]:
        return [
            [tensor_of(array, self.devices.get(i, self.model.device)) for array in pair]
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
