"""Arrays of any library as numpy's, and as the pieces of a safetensors file, without copies."""

import importlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidArgumentError, UnsupportedError

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("<f4"),
    "f16": np.dtype("<f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "i32": np.dtype("<i4"),
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
# A state may also be a counter or a mask. These are named as in safetensors.
STATE_DTYPES: dict[str, np.dtype[Any]] = {name.upper(): dtype for name, dtype in DTYPES.items()}
STATE_DTYPES |= {"I64": np.dtype("<i8"), "U8": np.dtype("u1"), "BOOL": np.dtype(bool)}
STATE_NAMES = {dtype: name for name, dtype in STATE_DTYPES.items()}
# PyTorch and MLX cannot hand these types to numpy, so they go as integers of the same size. The
# keys are the names that those libraries and ml_dtypes share.
AS_INTEGERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


@dataclass
class Layer:
    """K and V of one layer, as heads x tokens x channels. It unpacks as that pair.

    A layer that is added has `positions` only if it is a sliding window. An MLA cache has no V.
    """

    keys: Any
    values: Any
    positions: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.keys, self.values))


@dataclass
class StoredLayer(Layer):
    """A layer that was read from an archive, and so has numpy arrays and all its positions."""

    keys: Array
    values: Array | None
    positions: NDArray[np.int32] = field()


@dataclass(frozen=True)
class TensorFile:
    """A cache that has more than K and V. Its states are stored as `states.N`."""

    layers: Mapping[int, Layer]
    states: Sequence[Array]
    metadata: Mapping[str, str]


def as_numpy(array: Any) -> Array:
    """A view of a numpy, PyTorch or MLX array, unless it is on another device."""
    library = type(array).__module__.partition(".")[0]
    if hasattr(array, "detach"):
        array, library = array.detach().cpu(), "torch"
    if library in ("torch", "mlx") and (name := str(array.dtype).rpartition(".")[2]) in AS_INTEGERS:
        module = importlib.import_module("torch" if library == "torch" else "mlx.core")
        integers = np.asarray(array.view(getattr(module, AS_INTEGERS[name])))
        return integers.view(getattr(ml_dtypes, name))
    return np.asarray(array)


def as_tokens(tokens: Any) -> NDArray[np.int32]:
    if isinstance(tokens, str) or (isinstance(tokens, Mapping) and "input_ids" in tokens):
        raise InvalidArgumentError(
            f"tokens are one list of integers, not a {type(tokens).__name__};"
            " give the tokenizer's input_ids"
        )
    ids = as_numpy(tokens)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidArgumentError(
            f"tokens are one list of integers, not {ids.dtype} of shape {ids.shape}"
        )
    if ids.size and not 0 <= ids.min() <= ids.max() < 2**31:
        raise InvalidArgumentError("a token id is below 0, or 2^31 or above")
    return np.ascontiguousarray(ids, np.int32)


def bytes_of(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_layer(layer: Any, index: int) -> Layer:
    """With numpy arrays, of the shape that they have."""
    if not isinstance(layer, Layer):
        parts = [] if isinstance(layer, str) or not isinstance(layer, Iterable) else list(layer)
        if len(parts) < 2:
            raise InvalidArgumentError(f"layer {index} is no pair of K and V")
        layer = Layer(parts[0], parts[1])
    values = None if layer.values is None else as_numpy(layer.values)
    return Layer(
        as_numpy(layer.keys),
        values,
        None if layer.positions is None else as_tokens(layer.positions),
    )


def tensors_of(index: int, layer: Layer) -> Iterator[tuple[str, Array]]:
    counts = set()
    for side, array in zip(("keys", "values"), layer, strict=True):
        if array is None:
            continue
        if array.ndim == 4 and len(array) == 1:
            array = array[0]
        if array.ndim != 3 or array.size == 0:
            raise InvalidArgumentError(
                f"the {side} of layer {index} have the shape {array.shape},"
                " not heads x tokens x channels; add_batch takes a batch"
            )
        if NAMES.get(array.dtype, "i32") == "i32":
            raise InvalidArgumentError(
                f"the {side} of layer {index} are {array.dtype},"
                " not float32, float16, bfloat16, float8_e4m3fn or float8_e5m2"
            )
        counts.add(array.shape[1])
        yield f"layers.{index}.{side}", array
    if layer.positions is not None:
        counts.add(len(layer.positions))
        yield f"layers.{index}.positions", layer.positions
    if len(counts) != 1:
        raise InvalidArgumentError(f"the parts of layer {index} differ in their number of tokens")


def file_of(
    layers: Mapping[int, Layer],
    states: Sequence[Array] = (),
    metadata: Mapping[str, str] | None = None,
) -> list[Bytes]:
    """The pieces of a file in the plain layout. Each head that is contiguous is used in place."""
    if not layers and not states:
        raise InvalidArgumentError("the cache has no layers")
    tensors = [pair for index, layer in layers.items() for pair in tensors_of(index, layer)]
    tensors += [(f"states.{number}", state) for number, state in enumerate(states)]
    if odd := [state.dtype for state in states if state.dtype not in STATE_NAMES]:
        raise UnsupportedError(f"a state of {odd[0]} cannot be stored")
    entries: dict[str, Mapping[str, object]] = {"__metadata__": dict(metadata)} if metadata else {}
    pieces, end = [], 0
    for name, array in sorted(tensors, key=lambda pair: -pair[1].itemsize):
        entries[name] = {
            "dtype": STATE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
        is_whole = array.flags.c_contiguous or name.startswith("states.")
        pieces += [bytes_of(part) for part in ([array] if is_whole else array)]
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return [np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8), *pieces]


def has_only_rows(path: str) -> bool:
    """Returns whether a sound safetensors file has only one sequence in the plain layout."""
    with open(path, "rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return all(
        re.fullmatch(r"tokens|layers\.\d+\.(keys|values|positions)", name)
        and entry["shape"][:-3] in ([], [1])
        for name, entry in entries.items()
        if name != "__metadata__"
    )


def layers_in(file: bytes) -> dict[int, Layer]:
    """The inverse of `file_of`, for a file of layers alone."""
    start = 8 + int.from_bytes(file[:8], "little")
    layers: dict[int, Layer] = {}
    for name, entry in json.loads(file[8:start]).items():
        _, index, part = name.split(".")
        begin, end = entry["data_offsets"]
        array = np.frombuffer(file[start + begin : start + end], DTYPES[entry["dtype"].lower()])
        setattr(
            layers.setdefault(int(index), Layer(None, None)),
            part,
            array.reshape(entry["shape"]).copy(),
        )
    return dict(sorted(layers.items()))
