"""Trains a profile with a transformers model."""

import inspect
import os
from collections.abc import Iterable, Sequence
from typing import Any

from . import _training
from ._arrays import Array, as_numpy
from ._errors import InvalidArgumentError, UnsupportedError, optional
from ._rope import radians_in
from ._torch_cache import STATE_FIELDS, matrix_shape
from ._torch_identity import unwrapped
from ._torch_probe import outline_of
from ._torch_tensors import devices_of, tensor_of

_torch = optional("torch", "kvtrie.transformers")
_transformers = optional("transformers", "kvtrie.transformers")

_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
# A cache layer with this window keeps all its rows. The mask still has the model's own window.
_ENDLESS_WINDOW = 2**30


class _Runner(_training.Runner):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        layers = _transformers.DynamicCache(config=model.config).layers
        if unknown := sorted({type(layer).__name__ for layer in layers} - _KNOWN_LAYERS):
            raise UnsupportedError(
                f"a model with a {unknown[0]} cannot be trained on text; use Archive.train"
            )
        is_hybrid = any(hasattr(layer, "conv_states") for layer in layers)
        if is_hybrid and outline_of(model).is_stepwise:
            raise UnsupportedError(
                f"{type(model).__name__} goes on from a cache only a token at a time, so it cannot"
                " be trained on text; use Archive.train"
            )
        sliding = {i for i, layer in enumerate(layers) if hasattr(layer, "sliding_window")}
        super().__init__(tokenizer, sliding)
        self.model = model
        inner = unwrapped(model)
        inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
        takes_cache = "cache" in inspect.signature(inner.forward).parameters
        self.keyword = "cache" if takes_cache else "past_key_values"
        self.devices = devices_of(model)
        self.random = _torch.Generator().manual_seed(0)
        # By a state's layer, field and number, this has its name and its type. The states are
        # kept as f32 and numbered in order, as in a lossy session.
        self.state_forms: dict[tuple[int, str, int], tuple[str, Any]] = {}

    def state_shape(self) -> tuple[int, int]:
        outline = outline_of(self.model) if self.states else None
        # Any other tensor in a session would give the states other places than they have here.
        if outline is None or len(outline.rest.states) != len(self.states):
            return 0, 0
        return matrix_shape(outline.sample) or (0, 0)

    def tensor(self, layer: int, array: Array) -> Any:
        return tensor_of(array, self.devices.get(layer, self.model.device))

    def tensors(self) -> dict[int, list[Any]]:
        return {i: [self.tensor(i, array) for array in pair] for i, pair in self.rows.items()}

    def forward(self, past: dict[int, list[Any]], tokens: list[int]) -> tuple[Any, Any]:
        """Returns the logits and the cache. `past` stands for the rows."""
        cache = _transformers.DynamicCache(config=self.model.config)
        for index, layer in enumerate(cache.layers):
            if index in self.sliding:
                layer.sliding_window = _ENDLESS_WINDOW
            if index in past:
                layer.update(*past[index])
            for number in range(getattr(layer, "number_of_states", 0)):
                updates = (layer.update_conv_state, layer.update_recurrent_state)
                for field, update in zip(STATE_FIELDS, updates, strict=True):
                    name, dtype = self.state_forms.get((index, field, number), ("", None))
                    if name in self.states:
                        update(self.tensor(index, self.states[name][0]).to(dtype), state_idx=number)
                        layer.has_previous_state[number] = True
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(self.length())
        ids = _torch.tensor([tokens], device=self.model.device)
        return self.model(ids, **{self.keyword: cache}, use_cache=True).logits[0], cache

    def run(self, tokens: list[int]) -> Array:
        with _torch.no_grad():
            logits, cache = self.forward(self.tensors(), tokens)
        for index, layer in enumerate(cache.layers):
            if getattr(layer, "keys", None) is not None and layer.keys.numel() != 0:
                self.rows[index] = (as_numpy(layer.keys[0]), as_numpy(layer.values[0]))
            for field in STATE_FIELDS:
                for number, state in getattr(layer, field, {}).items():
                    if state is not None:
                        form = (str(len(self.state_forms)), state.dtype)
                        name, _ = self.state_forms.setdefault((index, field, number), form)
                        self.states[name] = as_numpy(state.float())
        return as_numpy(logits)

    def gradients(self, tokens: list[int], temperature: float) -> _training.Pairs:
        with _torch.enable_grad():
            past = self.tensors()
            inputs = [tensor.requires_grad_() for pair in past.values() for tensor in pair]
            logits = self.forward(past, tokens)[0].float() / temperature
            labels = _torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=self.random)
            loss = temperature * _torch.nn.functional.cross_entropy(
                logits, labels[:, 0].to(logits.device), reduction="sum"
            )
            found = [as_numpy(g[0]) for g in _torch.autograd.grad(loss, inputs)]
        return dict(zip(past, zip(found[::2], found[1::2], strict=True), strict=True))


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
    if not isinstance(model, _torch.nn.Module) or not hasattr(model, "config"):
        raise InvalidArgumentError(f"a {type(model).__name__} is no transformers model")
    settings = model.config.get_text_config(decoder=True)
    _training.train(
        output,
        identity or model,
        _Runner(model, tokenizer),
        radians_in(model),
        texts,
        min(context, getattr(settings, "max_position_embeddings", None) or context),
        max_tokens,
        lossy,
        threads,
        progress,
    )
