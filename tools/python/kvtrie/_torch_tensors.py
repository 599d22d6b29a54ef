"""Puts arrays where a transformers model wants them."""

from typing import Any

import numpy as np

from ._arrays import DTYPES, Array
from ._errors import optional

_torch = optional("torch", "kvtrie.transformers")


def tensor_of(array: Array, device: Any) -> Any:
    if array.dtype == DTYPES["bf16"]:
        return _torch.from_numpy(array.view(np.int16)).view(_torch.bfloat16)[None].to(device)
    return _torch.from_numpy(array)[None].to(device)


def devices_of(model: Any) -> dict[int, Any]:
    """Each layer's, as a model may be spread over several."""
    modules = [
        module for module in model.modules() if isinstance(getattr(module, "layer_idx", None), int)
    ]
    devices = {
        module.layer_idx: weight.device for module in modules for weight in module.parameters()
    }
    return {index: device for index, device in devices.items() if device.type != "meta"}
