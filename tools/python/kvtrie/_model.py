"""Which model a cache belongs to."""

import os
from typing import Any

from . import _native
from ._errors import InvalidArgumentError
from ._mlx_identity import of_mlx
from ._torch_identity import of_torch


class Model:
    """A model's identity: that of a GGUF file, a Hugging Face folder, or a loaded model.

    A loaded transformers or mlx-lm model is known by its weights and settings in memory, so it is
    not the same as its folder. Wherever a Model is taken, any of these will do as well.
    """

    def __init__(self, source: Any) -> None:
        self._native: _native.Model = native_of(source)
        self._is_path: bool = isinstance(source, str | os.PathLike) or getattr(
            source, "_is_path", False
        )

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
    if hasattr(source, "parameters") and (
        hasattr(source, "args") or hasattr(source, "leaf_modules")
    ):
        return of_mlx(source)
    raise InvalidArgumentError(
        f"a {type(source).__name__} is no model;"
        " give a path, a transformers or mlx-lm model, or Model.named(...)"
    )


def native_or_none(source: Any) -> _native.Model | None:
    return None if source is None else native_of(source)
