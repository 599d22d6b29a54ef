"""Converts a llama.cpp session's rows for a loaded transformers model, and checks them against it.

The checks are those of tools/engine/crossing.h. The model computes the first tokens itself, which
shows how it pairs K's channels, and then the last tokens after the converted rows.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ._archive import Cache
from ._arrays import Array, Layer, as_numpy
from ._engines import with_halves_paired
from ._errors import Error, ModelMismatchError, UnsupportedError, optional
from ._rope import radians_in
from ._row_agreement import MOST_LOSSY_ANGLE, SINK_ROWS, Limits, relative_errors, rope_angle
from ._torch_check import rope_limits
from ._torch_probe import device_of, run
from ._torch_tensors import devices_of

_torch = optional("torch", "kvtrie.engines.to_transformers")
_transformers = optional("transformers", "kvtrie.engines.to_transformers")

CHECKED_TOKENS = 32
PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}


@dataclass
class Converted:
    layers: dict[int, Layer]
    tokens: Array
    first_rows_error: float
    last_rows_error: float
    rope_angle: float


class Crossing:
    """One session on its way to a model. `owner` names the session in messages."""

    def __init__(self, model: Any, owner: str, limits: Limits, is_lossy: bool) -> None:
        self.model, self.owner, self.limits, self.is_lossy = model, owner, limits, is_lossy
        kinds = self.new_cache().layers
        if others := sorted({type(layer).__name__ for layer in kinds} - PLAIN_LAYERS):
            self.refuse(UnsupportedError, f"that model's cache has a {others[0]}")
        for scaling, _ in rope_limits(model):
            self.refuse(UnsupportedError, f"a {scaling} RoPE changes with the context's length")
        # A sliding layer keeps one row less than its window. The others have no limit.
        self.kept_rows = [k.sliding_window - 1 if k.is_sliding else None for k in kinds]
        self.checked = min(rows or CHECKED_TOKENS for rows in [*self.kept_rows, CHECKED_TOKENS])

    def refuse(self, kind: type[Error], why: str) -> NoReturn:
        raise kind(f"{self.owner} cannot cross to this {self.model.config.model_type} model: {why}")

    def new_cache(self) -> Any:
        return _transformers.DynamicCache(config=self.model.config)

    def convert(self, source: Cache) -> Converted:
        """Returns the layers as `kvtrie.transformers.save` would store them."""
        layers = self.in_models_order(source)
        length = int(layers[0].positions[-1]) + 1
        if source.tokens is None or len(source.tokens) < length:
            self.refuse(UnsupportedError, "its tokens were never recorded")
        tokens = source.tokens[:length]
        own = self.own_rows(tokens[: self.checked], 0, self.new_cache())
        first_error = self.pair_channels(layers, own)
        angle = self.check_rope(layers[0], tokens)
        last_error = self.check_last_rows(layers, tokens)
        result = {}
        for index, (layer, kept) in enumerate(zip(layers, self.kept_rows, strict=True)):
            planes = [_torch.tensor(np.asarray(p, np.float32)).to(self.model.dtype) for p in layer]
            if layer.positions[0] == 0:
                # `restore` compares the first rows with the model's, which it so finds to be equal.
                for plane, rows in zip(planes, own[index], strict=True):
                    plane[:, : rows.shape[1]] = _torch.from_numpy(rows)
            last = slice(-(kept or length), None)
            positions = layer.positions[last] if kept else None
            result[index] = Layer(planes[0][:, last], planes[1][:, last], positions)
        return Converted(result, tokens, first_error, last_error, angle)

    def in_models_order(self, source: Cache) -> list[Layer]:
        """llama.cpp saves the layers that see every token first, and then the sliding ones."""
        if len(source.layers) != len(self.kept_rows):
            counts = f"it has {len(source.layers)} layers, and that model {len(self.kept_rows)}"
            self.refuse(ModelMismatchError, counts)
        order = sorted(range(len(self.kept_rows)), key=lambda i: self.kept_rows[i] is not None)
        placed = dict(zip(order, source.layers.values(), strict=True))
        layers: list[Layer] = [placed[index] for index in range(len(order))]
        length = max(int(layer.positions.max(initial=-1)) for layer in layers) + 1
        for layer, kept in zip(layers, self.kept_rows, strict=True):
            if layer.values is None:
                self.refuse(UnsupportedError, "it is an MLA cache, with no V")
            needed = np.arange(max(length - (kept or length), 0), length)
            if length == 0 or not np.array_equal(layer.positions[-len(needed) :], needed):
                self.refuse(UnsupportedError, "it lacks rows that this model attends to")
            if not all(np.isfinite(plane).all() for plane in layer):
                self.refuse(UnsupportedError, "it has values that are not finite")
        return layers

    def own_rows(self, tokens: Array, position: int, cache: Any) -> list[Layer]:
        """Returns the model's rows for the tokens, which begin at that position."""
        try:
            run(self.model, tokens.tolist(), cache, range(position, position + len(tokens)))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            self.refuse(UnsupportedError, f"that model cannot run its tokens: {error}")
        if not all(layer.is_initialized for layer in cache.layers):
            self.refuse(UnsupportedError, "some of that model's layers keep no K and V")
        return [
            Layer(*(as_numpy(t[0, :, -len(tokens) :].float()) for t in (layer.keys, layer.values)))
            for layer in cache.layers
        ]

    def pair_channels(self, layers: list[Layer], own: list[Layer]) -> float:
        """Puts each K in the order that agrees with the model's first rows. Returns their error."""
        for layer, rows in zip(layers, own, strict=True):
            if [p.shape[::2] for p in layer] != [p.shape[::2] for p in rows]:
                self.refuse(ModelMismatchError, "that model's heads have another shape")
        count = min(own[0].keys.shape[1], SINK_ROWS if self.is_lossy else CHECKED_TOKENS)
        whole = [index for index, layer in enumerate(layers) if layer.positions[0] == 0]
        if not whole:
            self.refuse(UnsupportedError, "no layer still has its first rows, by which to check it")
        planes = [plane[:, :count] for index in whole for plane in layers[index]]
        truths = [plane[:, :count] for index in whole for plane in own[index]]
        errors = relative_errors(planes, truths)
        planes[::2] = [with_halves_paired(keys) for keys in planes[::2]]
        if (reordered := relative_errors(planes, truths)).mean() < errors.mean():
            errors = reordered
            for layer in layers:
                layer.keys = with_halves_paired(layer.keys)
        self.require_agreement(errors, "first")
        return float(errors.mean())

    def check_rope(self, first_layer: Layer, tokens: Array) -> float:
        """The first layer's K depends only on a token and its position, so it needs no context."""
        count = min(self.checked, len(tokens))
        own = self.own_rows(tokens[-count:], len(tokens) - count, self.new_cache())[0].keys
        pairs = min([own.shape[-1] // 2, *map(len, radians_in(self.model))])
        angle = rope_angle(first_layer.keys[:, -count:], own, pairs)
        if not angle <= (MOST_LOSSY_ANGLE if self.is_lossy else self.limits.angle):
            self.refuse(
                ModelMismatchError,
                f"its last keys are turned {angle:.2f} radians from those that this model computes,"
                " so one of the two has another RoPE base or scaling",
            )
        return angle

    def check_last_rows(self, layers: list[Layer], tokens: Array) -> float:
        """Runs as many last tokens as the windows still hold the context of, and at least one."""
        count = min(self.checked, len(tokens))
        for layer, kept in zip(layers, self.kept_rows, strict=True):
            if kept and layer.positions[0] != 0:
                count = max(min(count, len(layer.positions) - kept), 1)
        cache, first = self.new_cache(), len(tokens) - count
        devices = devices_of(self.model)
        for index, layer in enumerate(layers if first else []):
            # Zeros stand for the rows that have left a window.
            padding = [(0, 0), (int(layer.positions[0]), 0), (0, 0)]
            keys, values = (
                _torch.from_numpy(np.pad(plane.astype(np.float32), padding)[None, :, :first]).to(
                    devices.get(index, device_of(self.model)), self.model.dtype
                )
                for plane in layer
            )
            cache.update(keys, values, index)
        own = self.own_rows(tokens[first:], first, cache)
        errors = relative_errors(
            [plane[:, -count:] for layer in layers for plane in layer],
            [plane for layer in own for plane in layer],
        )
        if not self.is_lossy:
            self.require_agreement(errors, "last")
        return float(errors.mean())

    def require_agreement(self, errors: Array, which: str) -> None:
        if not (errors.mean() <= self.limits.mean and errors.max() <= self.limits.worst):
            self.refuse(
                ModelMismatchError,
                f"its {which} rows are {errors.mean():.0%} off those that this model computes, and"
                f" {errors.max():.0%} in one layer, so the two have other weights or another RoPE",
            )
