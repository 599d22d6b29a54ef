"""format.md, "Sessions": the five fields that are the model."""

from typing import NamedTuple

from .conventions import Cursor
from .rules import Rule


class Model(NamedTuple):
    weights: int
    settings: bytes
    name: bytes
    rotation: int
    kv_heads: int


def read_model(cursor: Cursor) -> Model:
    return Model(
        weights=cursor.digest(),
        settings=cursor.text(4096, Rule.LIMIT_MODEL_TEXT),
        name=cursor.text(4096, Rule.LIMIT_MODEL_TEXT),
        rotation=cursor.one_of(3),
        kv_heads=cursor.at_most(2**32 - 1, Rule.KV_HEADS),
    )
