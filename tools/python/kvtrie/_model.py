"""Which model a cache belongs to."""

import json
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from . import _native
from ._arrays import as_numpy, bytes_of
from ._errors import InvalidArgumentError

# These do not change what a model computes.
IGNORED_SETTINGS = {
    "_name_or_path",
    "transformers_version",
    "architectures",
    "use_cache",
    "dtype",
    "torch_dtype",
}
IGNORED_SETTINGS |= {"pad_token_id", "bos_token_id", "eos_token_id"}

# By the id of a loaded model: what shows a change of it, and its identity.
_known: dict[int, tuple[object, _native.Model]] = {}


class Model:
    """A model's identity: that of a GGUF file, a Hugging Face folder, or a loaded model.

    A loaded transformers or mlx-lm model is known by its weights and settings in memory, so it is
    not the same as its folder. Wherever a Model is taken, any of these will do as well.
    """

    def __init__(self, source: Any) -> None:
        self._native: _native.Model = native_of(source)

    @classmethod
    def named(cls, id: str) -> "Model":
        """For a model that only the caller can tell from others."""
        return cls(_native.Model.with_id(id, id))

    @property
    def name(self) -> str:
        return self._native.name

    @property
    def fingerprint(self) -> str:
        return self._native.fingerprint

    def __repr__(self) -> str:
        return f"<kvtrie.Model {self.name!r} ({self.fingerprint[:16]})>"


def native_of(source: Any) -> _native.Model:
    if isinstance(source, _native.Model):
        return source
    if isinstance(source, Model):
        return source._native
    if isinstance(source, str | os.PathLike):
        return _native.Model.of(source)
    if hasattr(source, "state_dict") and hasattr(source, "config"):
        return of_torch(source)
    if hasattr(source, "parameters") and hasattr(source, "args"):
        return of_mlx(source)
    raise InvalidArgumentError(
        f"a {type(source).__name__} is no model;"
        " give a path, a transformers or mlx-lm model, or Model.named(...)"
    )


def native_or_none(source: Any) -> _native.Model | None:
    return None if source is None else native_of(source)


def of_torch(model: Any) -> _native.Model:
    import torch

    weights = model.state_dict(keep_vars=True)
    settings = {k: v for k, v in model.config.to_dict().items() if k not in IGNORED_SETTINGS}
    # Which of PEFT's adapters are on, and how strongly, shows in no weight.
    settings["adapters"] = [
        [module.active_adapters, module.disable_adapters, module.scaling]
        for module in model.modules()
        if hasattr(module, "lora_A")
    ]
    tensors = {name: tensor for name, tensor in weights.items() if torch.is_tensor(tensor)}
    stamp = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors.values()]
    name = getattr(model, "name_or_path", "") or type(model).__name__

    def raw(tensor: Any) -> Any:
        if tensor.is_meta:
            raise InvalidArgumentError(
                "the model's weights are offloaded; give its folder as the identity"
            )
        return tensor.detach().contiguous().reshape(-1).view(torch.uint8)

    return remembered(
        model, name, settings, stamp, lambda: ((key, raw(t)) for key, t in tensors.items())
    )


def of_mlx(model: Any) -> _native.Model:
    from mlx.utils import tree_flatten

    weights = tree_flatten(model.parameters())
    # LoRA's scale is no parameter.
    scales = [m.scale for m in model.modules() if hasattr(m, "lora_a")]
    settings = {"mlx": vars(model.args), "adapters": scales}
    stamp = Same([array for _, array in weights])
    return remembered(
        model, str(getattr(model, "model_type", "mlx")), settings, stamp, lambda: weights
    )


class Same:
    """Equal to another of the very same living objects."""

    def __init__(self, objects: list[Any]) -> None:
        self.references = [weakref.ref(one) for one in objects]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same) or len(other.references) != len(self.references):
            return False
        return all(a() is b() for a, b in zip(self.references, other.references, strict=True))


def remembered(
    model: Any,
    name: str,
    settings: object,
    stamp: object,
    weights: Callable[[], Iterable[tuple[str, Any]]],
) -> _native.Model:
    """Hashes the weights again only if the settings or the stamp have changed."""
    text = json.dumps(settings, default=str, sort_keys=True)
    if id(model) not in _known:
        weakref.finalize(model, _known.pop, id(model), None)
    elif _known[id(model)][0] == (text, stamp):
        return _known[id(model)][1]
    digests = sorted((key, _native.digest(bytes_of(as_numpy(array)))) for key, array in weights())
    identity = _native.Model.with_id(json.dumps([text, digests]), name[-200:])
    _known[id(model)] = ((text, stamp), identity)
    return identity
