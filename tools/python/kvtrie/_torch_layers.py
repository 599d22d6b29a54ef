"""Finds the layers of a transformers model that are built alike, so that a test may skip some."""

from typing import Any

from ._errors import optional

_torch = optional("torch", "kvtrie.transformers")

_PLAIN_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_PLAIN_VALUES = (bool, int, float, str, type(None))
# Every module has these attributes.
_OF_ANY_MODULE = frozenset(vars(_torch.nn.Module()))


def _blocks_of(model: Any, count: int) -> Any:
    """Returns the one list of `count` modules that each fill their own cache layer, or None."""
    lists = [
        blocks
        for blocks in model.modules()
        if isinstance(blocks, _torch.nn.ModuleList)
        and len(blocks) == count
        and all(
            any(vars(child).get("layer_idx") == index for child in block.children())
            for index, block in enumerate(blocks)
        )
    ]
    return lists[0] if len(lists) == 1 else None


def _build_of(module: Any, index: int) -> object:
    """Describes all of a module in layer `index` but the values of its tensors."""
    settings = {
        name: value if isinstance(value, _PLAIN_VALUES) else type(value)
        for name, value in vars(module).items()
        if name not in _OF_ANY_MODULE and not (name == "layer_idx" and value == index)
    }
    tensors = {
        name: tensor if tensor is None else (tensor.shape, tensor.dtype)
        for name, tensor in (module._parameters | module._buffers).items()
    }
    hooks = len(module._forward_hooks), len(module._forward_pre_hooks)
    parts = {name: _build_of(m, index) for name, m in module._modules.items() if m is not None}
    return type(module), settings, tensors, hooks, parts


def first_twins(model: Any, cache: Any) -> list[int] | None:
    """Returns, for each layer of a new cache, the first one that the model fills in the same way.

    Returns None unless the model is one of transformers' own, and a stack of attention layers.
    """
    count = len(cache.layers)
    if (
        not type(model).__module__.startswith("transformers.models.")
        or any(type(layer).__name__ not in _PLAIN_CACHE_LAYERS for layer in cache.layers)
        or (blocks := _blocks_of(model, count)) is None
    ):
        return None
    settings = vars(model.config.get_text_config(decoder=True)).values()
    by_layer = [value for value in settings if isinstance(value, list) and len(value) == count]
    builds = [
        (
            getattr(layer, "sliding_window", None),
            [values[index] for values in by_layer],
            _build_of(block, index),
        )
        for index, (layer, block) in enumerate(zip(cache.layers, blocks, strict=True))
    ]
    return [builds.index(build) for build in builds]
