"""The cache that `restore` returns, which knows where it came from and refuses to be misused."""

import dataclasses
import sys
from types import FrameType
from typing import Any

from . import _torch_cache
from ._errors import InvalidArgumentError, optional
from ._row_agreement import SINK_ROWS

_torch = optional("torch", "kvtrie.transformers")
_transformers = optional("transformers", "kvtrie.transformers")

# Rows that are nearer than this share of their size are those of the same token.
_SAME_ROW = 0.1


@dataclasses.dataclass(frozen=True)
class Origin:
    """`restore` leaves this on a cache, as its attribute `_kvtrie`."""

    is_lossy: bool = False
    has_media: bool = False
    rope_deltas: Any = None
    tokens: tuple[int, ...] = ()  # These were restored.
    prompt_length: int = 0
    crossed_from: str | None = None  # This names the session whose rows another engine computed.
    adapters: str | None = None
    fingerprint: str | None = None  # It is the model's own, and unknown if `identity` was given.
    is_reordered: bool = False
    made_up_tokens: bool = False


def origin_of(cache: Any) -> Origin:
    return getattr(cache, "_kvtrie", Origin())


def _check_batch(held: Any, new: Any) -> None:
    if _torch.is_tensor(held) and held.numel() and len(held) != len(new):
        raise InvalidArgumentError(
            f"the model runs {len(new)} sequences, and the cache holds {len(held)}; if all begin"
            f" with the restored prompt, call restore(..., beams={len(new)})"
        )


def _sequences_of_one_prompt(caller: FrameType) -> int:
    """Returns how many beams or samples `generate` makes of its only prompt, or else 1.

    A cache never sees the tokens of its past, so its calls cannot tell beams from other prompts.
    Only the arguments of the step of `generate` that takes the cache do. Should transformers change
    that step, the cache is not repeated, and refuses the batch.
    """
    if caller.f_code.co_name != "_prepare_cache_for_generation":
        return 1
    arguments = caller.f_locals
    settings = arguments.get("generation_config")
    counts = [getattr(settings, name, None) or 1 for name in ("num_beams", "num_return_sequences")]
    return max(counts) if arguments.get("batch_size") == 1 else 1


class RestoredCache(_transformers.DynamicCache):  # type: ignore[name-defined,misc]
    @property
    def _is_user_defined(self) -> bool:
        """`generate` sets this on the cache that it is given, before it runs the model."""
        return bool(vars(self).get("_is_user_defined", False))

    @_is_user_defined.setter
    def _is_user_defined(self, value: bool) -> None:
        self.__dict__["_is_user_defined"] = value
        count = _sequences_of_one_prompt(sys._getframe(1))
        held = [layer.keys for layer in self.layers if _torch_cache.has_rows(layer)]
        held += _torch_cache.states_in(self, "conv_states")
        if count > 1 and {len(tensor) for tensor in held} == {1}:
            super().reorder_cache(_torch.zeros(count, dtype=_torch.long))

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *more: Any, **named: Any
    ) -> Any:
        if layer_idx < len(self.layers) and _torch_cache.has_rows(self.layers[layer_idx]):
            _check_batch(self.layers[layer_idx].keys, key_states)
            if layer_idx == 0 and self._begins_again(value_states):
                raise InvalidArgumentError(
                    "the model is running the tokens that the cache holds already; generate does"
                    " so with assistant_model, prompt_lookup_num_tokens and use_cache=False, so"
                    " give those no restored cache"
                )
        return super().update(key_states, value_states, layer_idx, *more, **named)

    def update_conv_state(self, conv_states: Any, layer_idx: int, *more: Any, **named: Any) -> Any:
        held = getattr(self.layers[layer_idx], "conv_states", None)
        for state in held.values() if isinstance(held, dict) else [held]:
            _check_batch(state, conv_states)
        return super().update_conv_state(conv_states, layer_idx, *more, **named)

    def reorder_cache(self, *more: Any, **named: Any) -> Any:
        self._kvtrie = dataclasses.replace(origin_of(self), is_reordered=True)
        return super().reorder_cache(*more, **named)

    def _begins_again(self, values: Any) -> bool:
        """Returns whether the first layer's new V is that of the whole prompt, from its start."""
        origin, held = origin_of(self), self.layers[0].values
        seen = int(self.layers[0].get_seq_length())
        if values.shape[2] < max(origin.prompt_length, seen + 1) or not held.numel():
            return False
        new = values[:, :, seen - held.shape[2] : seen]
        if (origin.is_lossy or origin.crossed_from) and seen == len(origin.tokens):
            new, held = new[:, :, :SINK_ROWS], held[:, :, :SINK_ROWS]
        if new.shape != held.shape:
            return False
        return bool(((new - held).norm(dim=(1, 3)) < _SAME_ROW * held.norm(dim=(1, 3))).all())
