"""The identity of a loaded transformers model."""

from typing import Any

from . import _native
from ._errors import InvalidArgumentError
from ._identity_cache import identity_of, remembered, remembered_digests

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
# Nor do these, which only say what it returns. They count as having their usual values, so that an
# ordinary model keeps the identity under which release 1.0 stored its sessions.
OUTPUT_FLAGS = {
    "output_hidden_states": False,
    "output_attentions": False,
    "output_router_logits": False,
    "return_dict": True,
}
# torch.compile puts this into the names of the weights that it wraps.
WRAPPER = "_orig_mod."


def unwrapped(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _with_usual_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _with_usual_flags(value) if isinstance(value, dict) else OUTPUT_FLAGS.get(key, value)
        for key, value in settings.items()
    }


def _is_switched(module: Any) -> bool:
    """Returns whether a layer of PEFT's has anything but its one adapter on."""
    available: list[str] = getattr(module, "_all_available_adapter_names", list)()
    return bool(module.disable_adapters or len(available) > 1 or len(module.active_adapters) != 1)


def _settings_of(model: Any) -> dict[str, Any]:
    settings = {k: v for k, v in model.config.to_dict().items() if k not in IGNORED_SETTINGS}
    # Which of PEFT's adapters are on, and how strongly, shows in no weight.
    layers = [module for module in model.modules() if "_disable_adapters" in vars(module)]
    settings["adapters"] = [
        [module.active_adapters, module.disable_adapters, module.scaling]
        for module in layers
        if hasattr(module, "lora_A")
    ]
    others = [module for module in layers if not hasattr(module, "lora_A")]
    if any(map(_is_switched, others)):
        settings["other_adapters"] = [[m.active_adapters, m.disable_adapters] for m in others]
    return settings


def adapters_of(model: Any) -> str:
    """Describes which of the model's adapters are on now."""
    settings = _settings_of(unwrapped(model))
    return repr((settings["adapters"], settings.get("other_adapters")))


def _tensors_of(model: Any) -> dict[str, Any]:
    import torch

    return {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}


def _name_of(model: Any) -> str:
    return getattr(model, "name_or_path", "") or type(model).__name__


def of_torch(model: Any) -> _native.Model:
    import torch

    model = unwrapped(model)
    tensors = _tensors_of(model)
    stamp = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors.values()]

    def raw(tensor: Any) -> Any:
        if tensor.is_meta:
            raise InvalidArgumentError(
                "the model's weights are offloaded; give its folder as the identity"
            )
        return tensor.detach().contiguous().reshape(-1).view(torch.uint8)

    return remembered(
        model,
        _name_of(model),
        _with_usual_flags(_settings_of(model)),
        stamp,
        {key.replace(WRAPPER, ""): tensor for key, tensor in tensors.items()},
        raw,
    )


def of_release_1_0(model: Any) -> _native.Model | None:
    """Returns the identity with its flags and wrappers, if that differs. `of_torch` comes first."""
    settings = _settings_of(model)
    is_wrapped = any("_orig_mod" in module._modules for module in model.modules())
    if not is_wrapped and settings == _with_usual_flags(settings):
        return None
    digests = (digest for _, digest in remembered_digests(unwrapped(model)))
    return identity_of(_name_of(model), settings, zip(_tensors_of(model), digests, strict=True))
