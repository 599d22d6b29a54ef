"""The identity of a loaded mlx-lm model."""

import weakref
from typing import Any

from . import _native
from ._identity_cache import remembered


def is_mlx_model(model: Any) -> bool:
    return hasattr(model, "leaf_modules") and hasattr(model, "layers")


def identity_of(model: Any, identity: Any) -> _native.Model:
    """Returns the identity that the caller gave, or else the model's own."""
    from ._model import native_of

    if not identity and is_mlx_model(model):
        return of_mlx(model)
    return native_of(identity or model)


def of_mlx(model: Any) -> _native.Model:
    from mlx.utils import tree_flatten

    weights = tree_flatten(model.parameters())
    # LoRA's scale is no parameter.
    scales = [m.scale for m in model.modules() if hasattr(m, "lora_a")]
    # A few models call their arguments `config`.
    arguments = model.args if hasattr(model, "args") else getattr(model, "config", None)
    settings = {"mlx": getattr(arguments, "__dict__", arguments), "adapters": scales}
    stamp = Same([array for _, array in weights])
    return remembered(
        model, str(getattr(model, "model_type", "mlx")), settings, stamp, dict(weights)
    )


class Same:
    """Equal to another of the very same living objects."""

    def __init__(self, objects: list[Any]) -> None:
        self.references = [weakref.ref(one) for one in objects]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same) or len(other.references) != len(self.references):
            return False
        return all(a() is b() for a, b in zip(self.references, other.references, strict=True))
