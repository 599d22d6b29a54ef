"""Undoing the rotation of keys by their position."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Array, as_numpy
from ._errors import InvalidArgumentError, UnsupportedError
from ._model import native_of

# By a GGUF's architecture, and by a Hugging Face model's type. Neither kind of file says it.
INTERLEAVED_IN_GGUF = {
    "llama": True,
    "granite": True,
    "qwen2": False,
    "qwen3": False,
    "gemma": False,
}
INTERLEAVED_IN_GGUF |= {"qwen2moe": False, "qwen3moe": False, "phi2": False}
HALVES_IN_TRANSFORMERS = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"}
HALVES_IN_TRANSFORMERS |= {"gemma", "gemma2", "granite", "gpt_neox", "phi"}


@dataclass(frozen=True)
class Rope:
    """How far each pair of a head's first channels turns with a position, and which are pairs."""

    radians: tuple[float, ...]
    interleaved: bool = False  # neighbours, as in a llama GGUF; else i and i + len(radians)

    @classmethod
    def with_base(cls, base: float, channels: int, interleaved: bool = False) -> "Rope":
        return cls(
            tuple(base ** (-2 * pair / channels) for pair in range(channels // 2)), interleaved
        )

    @classmethod
    def of(cls, model: Any) -> "Rope":
        """Of a GGUF file, a Hugging Face folder or a transformers model of a well-known kind."""
        if hasattr(model, "config"):
            kind, is_folder, scaling = model.config.model_type, True, ""
            ropes = radians_in(model)
        else:
            kind, is_folder, scaling, found = _native.ropes_of(native_of(model))
            ropes = {tuple(radians) for _, _, radians in found}
        is_known = kind in (HALVES_IN_TRANSFORMERS if is_folder else INTERLEAVED_IN_GGUF)
        if not is_known or len(ropes) != 1 or scaling not in ("", "none", "linear", "yarn"):
            raise UnsupportedError(
                f"the RoPE of this {kind} model is not known;"
                " give Rope.with_base(base, channels, interleaved)"
            )
        return cls(ropes.pop(), not is_folder and INTERLEAVED_IN_GGUF[kind])

    def undo(self, keys: Array, positions: Array) -> NDArray[np.float32]:
        """`keys` are heads x tokens x channels. A scaling of their length is left in."""
        pairs = len(self.radians)
        if 2 * pairs > keys.shape[-1]:
            raise InvalidArgumentError(
                f"the RoPE turns {2 * pairs} channels, and a head has {keys.shape[-1]}"
            )
        angles = np.outer(positions, self.radians)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        plain = keys.astype(np.float32)
        x = plain[..., 0 : 2 * pairs : 2] if self.interleaved else plain[..., :pairs]
        y = plain[..., 1 : 2 * pairs : 2] if self.interleaved else plain[..., pairs : 2 * pairs]
        x[...], y[...] = x * cos + y * sin, y * cos - x * sin
        return plain


def radians_in(model: Any) -> set[tuple[float, ...]]:
    """Each different RoPE of a transformers model."""
    buffers = [
        buffer
        for name, buffer in model.named_buffers()
        if name.endswith("inv_freq") and "original" not in name
    ]
    return {tuple(as_numpy(buffer).astype(float).tolist()) for buffer in buffers}
