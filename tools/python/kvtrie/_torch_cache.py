"""Takes a transformers cache apart into rows and the rest, and puts it together again.

The **rest** is whatever else the cache's layers hold, such as recurrent states, an indexer's keys
and counters. No class of layer is known here. Each attribute that differs from an empty cache's is
written as JSON, in which a tensor is the number N of a `states.N` (spec/interchange.md).

The lossy codec takes a model's states only as an unbroken run of f32 arrays. So a counter is kept
in the JSON itself, and a lossy session widens the states that have 16 bits.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._arrays import Array, Layer, as_numpy
from ._errors import UnsupportedError, optional
from ._torch_tensors import tensor_of

_torch = optional("torch", "kvtrie.transformers")
_transformers = optional("transformers", "kvtrie.transformers")

# A layer gets these anew with its rows.
_OF_ROWS = {"keys", "values", "is_initialized", "cumulative_length", "dtype", "device"}
# These say how a cache is being used, and not what it has seen.
_OF_USE = {"record_past", "recurrent_states_to_keep", "_sliding_window_tensor", "_is_user_defined"}
_OF_USE |= {"recurrent_states_history", "compression_history", "layers", "layer_class_to_replicate"}
_OF_USE |= {"offloading", "only_non_sliding", "prefetch_stream", "_kvtrie", "sliding_window"}
# The attributes of the cache itself are kept as those of this layer.
_WHOLE = -1
# A recurrent layer has these attributes, in this order.
STATE_FIELDS = ("conv_states", "recurrent_states")
_NARROW_TYPES = {"float16": _torch.float16, "bfloat16": _torch.bfloat16}


@dataclass
class Rest:
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the layer's number
    states: list[Array] = field(default_factory=list)


def check_kind(cache: Any) -> None:
    """Refuses a cache whose rows are not plain tensors that grow with the sequence."""
    for layer in getattr(cache, "layers", ()):
        if any(word in type(layer).__name__ for word in ("Static", "Quantized")):
            raise UnsupportedError(
                f"a cache with a {type(layer).__name__} is not supported; only a DynamicCache is"
            )
    if not isinstance(cache, _transformers.DynamicCache):
        raise UnsupportedError(f"a {type(cache).__name__} is not supported; only a DynamicCache is")


def has_rows(layer: Any) -> bool:
    keys: Any = getattr(layer, "keys", None)
    return bool(_torch.is_tensor(keys) and keys.ndim == 4 and keys.numel() > 0)


def is_sliding(layer: Any) -> bool:
    return bool(getattr(layer, "is_sliding", False))


def rows_of(cache: Any, indices: Collection[int], length: int) -> dict[int, Layer]:
    """Returns K and V of those layers, in a cache that has seen `length` tokens."""
    rows = {}
    for index, layer in enumerate(cache.layers):
        if index in indices and has_rows(layer):
            count = layer.keys.shape[2]
            positions = np.arange(length - count, length) if is_sliding(layer) else None
            rows[index] = Layer(
                layer.keys, layer.values if layer.values.numel() else None, positions
            )
    return rows


def states_in(cache: Any, name: str) -> list[Any]:
    """Returns the tensors that the cache's layers have under one of the STATE_FIELDS."""
    held = [getattr(layer, name, None) for layer in cache.layers]
    listed = [s for one in held for s in (one.values() if isinstance(one, dict) else [one])]
    return [state for state in listed if _torch.is_tensor(state)]


def matrix_shape(cache: Any) -> tuple[int, int] | None:
    """Returns the rows and columns of a head's recurrent state, if that is a matrix."""
    matrices = [state for state in states_in(cache, "recurrent_states") if state.ndim == 4]
    return tuple(max(matrices, key=_torch.numel).shape[2:]) if matrices else None


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _encoded(value: Any, states: list[Array], owner: str, widens: bool = False) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if _torch.is_tensor(value):
        if value.ndim == 0 and value.dtype == _torch.int64:
            return {"counter": int(value)}
        if widens and _name_of(value.dtype) in _NARROW_TYPES:
            states.append(as_numpy(value.float()))
            return {"widened": [len(states) - 1, _name_of(value.dtype)]}
        states.append(as_numpy(value))
        return {"state": len(states) - 1}
    if isinstance(value, _torch.dtype):
        return {"dtype": _name_of(value)}
    if isinstance(value, _torch.device):
        return {"device": None}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_encoded(item, states, owner, widens) for item in value]}
    if isinstance(value, dict) and all(isinstance(key, int | str) for key in value):
        return {"dict": [[k, _encoded(item, states, owner, widens)] for k, item in value.items()]}
    raise UnsupportedError(f"{owner} is a {type(value).__name__}, which cannot be stored")


def _decoded(value: Any, states: list[Array], device: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "state":
            return tensor_of(states[content], device)[0]
        case "widened":
            return tensor_of(states[content[0]], device)[0].to(_NARROW_TYPES[content[1]])
        case "counter" if isinstance(content, int) and abs(content) < 2**63:
            return _torch.tensor(content, dtype=_torch.int64, device=device)
        case "dtype" if isinstance(getattr(_torch, content, None), _torch.dtype):
            return getattr(_torch, content)
        case "device":
            return device
        case "list" | "tuple":
            items = [_decoded(item, states, device) for item in content]
            return items if kind == "list" else tuple(items)
        case "dict":
            return {key: _decoded(item, states, device) for key, item in content}
    raise ValueError(f"{kind} is no kind of value")


def _part(cache: Any, index: int) -> Any:
    """A cache that was made with no configuration adds its layers as they are needed."""
    while index >= len(cache.layers) and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    return cache if index == _WHOLE else cache.layers[index]


def _not_in_rest(part: Any, has_own_rows: bool) -> set[str]:
    if not has_own_rows:
        return _OF_USE
    return _OF_USE | ({"keys", "values"} if hasattr(part, "conv_states") else _OF_ROWS)


def check_names(rest: Rest, sample: Any, rows: Collection[int]) -> None:
    """Raises ValueError if a stored rest has anything that a cache like `sample` would not give."""
    parts = {str(index): part for index, part in [(_WHOLE, sample), *enumerate(sample.layers)]}
    for index, attributes in rest.attributes.items():
        if index not in parts:
            raise ValueError("it has a state for a layer that the model lacks")
        # A layer of cross-attention is empty in the sample, and a picture fills it.
        known = vars(parts[index]).keys() | _OF_ROWS
        known -= _not_in_rest(parts[index], int(index) in rows)
        if unknown := sorted(attributes.keys() - known):
            raise ValueError(f"{unknown[0]!r} is no state of a {type(parts[index]).__name__}")


def rest_of(cache: Any, empty: Any, rows: Collection[int], is_lossy: bool = False) -> Rest:
    """Returns all that `cache` holds beside those layers' rows. `empty` is a new cache."""
    rest, widens = Rest(), is_lossy and matrix_shape(cache) is not None
    for index, part in [(_WHOLE, cache), *enumerate(cache.layers)]:
        is_known = index < len(empty.layers) or empty.layer_class_to_replicate is not None
        before = vars(_part(empty, index)) if is_known else {}
        skipped = _not_in_rest(part, index in rows)
        for name, value in vars(part).items():
            owner = f"{type(part).__name__}.{name}"
            if name in skipped or (name in before and value is before[name]):
                continue
            count = len(rest.states)
            text = _encoded(value, rest.states, owner, widens and name in STATE_FIELDS)
            if (
                len(rest.states) > count
                or _torch.is_tensor(value)
                or name not in before
                or text != _encoded(before[name], [], owner)
            ):
                rest.attributes.setdefault(str(index), {})[name] = text
    return rest


def put_rows(cache: Any, index: int, keys: Any, values: Any, length: int) -> None:
    layer = _part(cache, index)
    layer.lazy_initialization(keys, values)
    keeps_all = not is_sliding(layer) or getattr(layer, "record_past", False)
    first = 0 if keeps_all else 1 - layer.sliding_window
    layer.keys, layer.values = keys[:, :, first:], values[:, :, first:]
    if is_sliding(layer):
        layer.cumulative_length = length


def put_rest(cache: Any, rest: Rest, devices: Mapping[int, Any], device: Any) -> None:
    """Raises ValueError if the rest is malformed, or would replace anything but data."""
    try:
        for index, attributes in rest.attributes.items():
            part = _part(cache, int(index))
            for name, value in attributes.items():
                if name in _OF_USE or callable(getattr(part, name, None)) or name.startswith("__"):
                    raise ValueError(f"{name} is no state of a {type(part).__name__}")
                vars(part)[name] = _decoded(value, rest.states, devices.get(int(index), device))
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its states are malformed: {error!r}") from error


def rest_in(text: str, tensors: Mapping[str, Array]) -> Rest:
    """Joins the JSON of a rest to its tensors. Raises ValueError if they do not belong together."""
    names = [f"states.{number}" for number in range(len(tensors))]
    try:
        attributes = json.loads(text)
    except RecursionError as error:
        raise ValueError("its states are malformed") from error
    is_sound = isinstance(attributes, dict) and all(
        isinstance(a, dict) for a in attributes.values()
    )
    if not is_sound or set(names) != set(tensors) or (names and not attributes):
        raise ValueError("its states were not saved by kvtrie.transformers")
    return Rest(attributes, [tensors[name] for name in names])
