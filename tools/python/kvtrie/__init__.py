"""Saved KV caches in one archive: shared, compressed and checked.

`kvtrie.transformers`, `kvtrie.mlx` and `kvtrie.lmcache` serve those libraries. `kvtrie.engines`
converts sessions between transformers and llama.cpp.
"""

from . import _native
from ._archive import Archive, Cache, Coding, NewSession, open
from ._arrays import Layer, StoredLayer
from ._errors import (
    ArchiveIOError,
    CorruptError,
    Error,
    InvalidArgumentError,
    ModelMismatchError,
    UnsupportedError,
)
from ._model import Model
from ._reports import Added, Checked, Compacted, Copied, Inventory, Prefix, Session, SessionDetails
from ._rope import Rope

__version__: str = _native.version
__all__ = [
    "Added",
    "Archive",
    "ArchiveIOError",
    "Cache",
    "Checked",
    "Coding",
    "Compacted",
    "Copied",
    "CorruptError",
    "Error",
    "InvalidArgumentError",
    "Inventory",
    "Layer",
    "Model",
    "ModelMismatchError",
    "NewSession",
    "Prefix",
    "Rope",
    "Session",
    "SessionDetails",
    "StoredLayer",
    "UnsupportedError",
    "open",
]
