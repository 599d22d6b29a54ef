"""The identity of a loaded mlx-lm model."""

import weakref
from typing import Any

from . import _native
from ._identity_cache import remembered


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
