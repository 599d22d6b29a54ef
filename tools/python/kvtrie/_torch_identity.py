"""The identity of a loaded transformers model."""

from typing import Any

from . import _native
from ._errors import InvalidArgumentError
from ._identity_cache import remembered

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
