"""A lossless codec for LMCache's storage layer. Importing this registers the serde `kvtrie`."""

import contextlib
import itertools
import math
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from . import _native
from ._arrays import Bytes
from ._errors import InvalidArgumentError, optional

_serde = optional("lmcache.v1.distributed.serde", "kvtrie.lmcache")

__all__ = ["RedisConnector", "Serde"]

_TYPES = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}
# An archive's header and index, and what a block of noise grows by.
_MOST_FIXED_BYTES = 1 << 16
_MOST_GROWTH = 1.02


def _bytes_of(memory: Any) -> Bytes:
    return np.frombuffer(memory.byte_array, np.uint8)


class Serde:
    """LMCache's Serializer and Deserializer. Chunks are checked, so damage is a miss."""

    def __init__(self, level: int = 2) -> None:
        if level not in (1, 2):
            raise InvalidArgumentError(
                f"the level of a chunk is 1, the faster, or 2, not {level!r}"
            )
        self._level = level
        self._local = threading.local()

    def _codec(self) -> _native.ChunkCodec:
        codec: _native.ChunkCodec = getattr(self._local, "codec", None) or _native.ChunkCodec(
            self._level, 1
        )
        self._local.codec = codec
        return codec

    @staticmethod
    def _name_of(memory: Any, key: Any) -> str:
        """So that a chunk is never decoded under another key, shape or type."""
        shapes = [list(shape) for shape in memory.get_shapes()]
        return f"{key.chunk_hash.hex()} {key.kv_rank} {shapes} {list(memory.get_dtypes())}"

    def estimate_serialized_size(self, layout_desc: Any) -> int:
        pairs = zip(layout_desc.shapes, layout_desc.dtypes, strict=True)
        return (
            int(_MOST_GROWTH * sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs))
            + _MOST_FIXED_BYTES
        )

    def serialize(self, src: Any, dst: Any, key: Any) -> int:
        groups = [
            (
                _TYPES.get(str(dtype), ""),
                math.prod(shape[:-2]),
                math.prod(shape[-2:-1]),
                shape[-1] * dtype.itemsize,
            )
            for shape, dtype in zip(src.get_shapes(), src.get_dtypes(), strict=True)
        ]
        return self._codec().encode(self._name_of(src, key), groups, _bytes_of(src), _bytes_of(dst))

    def deserialize(self, src: Any, dst: Any, key: Any) -> None:
        self._codec().decode(self._name_of(dst, key), _bytes_of(src), _bytes_of(dst))


class RedisConnector:
    """For LMCache's `native_plugin` adapter. Its own connectors for Redis and Valkey take a value
    that is shorter than its buffer for a miss, and so cannot serve a codec whose sizes vary.
    """

    def __init__(self, url: str, num_workers: int = 4, ttl_seconds: int | None = None) -> None:
        self._redis = optional("redis", "kvtrie.lmcache.RedisConnector").Redis.from_url(url)
        self._redis.ping()
        self._ttl_seconds = ttl_seconds
        self._pool = ThreadPoolExecutor(num_workers, "kvtrie-redis")
        self._numbers = itertools.count()
        self._done: queue.SimpleQueue[tuple[int, bool, str, list[bool] | None]] = (
            queue.SimpleQueue()
        )
        self._event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def _submit(self, work: Callable[..., Any], *columns: list[Any]) -> int:
        number = next(self._numbers)

        def run() -> None:
            try:
                self._done.put(
                    (number, True, "", [bool(work(*row)) for row in zip(*columns, strict=True)])
                )
            except Exception as error:
                self._done.put((number, False, str(error), None))
            os.eventfd_write(self._event, 1)

        self._pool.submit(run)
        return number

    def _get(self, key: str, buffer: memoryview) -> bool:
        value, into = self._redis.get(key), np.frombuffer(buffer, np.uint8)
        if value is None or len(value) > into.size:
            return False
        into[: len(value)] = np.frombuffer(value, np.uint8)
        return True

    def _set(self, key: str, buffer: memoryview) -> Any:
        return self._redis.set(key, np.frombuffer(buffer, np.uint8).data, ex=self._ttl_seconds)

    def event_fd(self) -> int:
        return self._event

    def submit_batch_get(self, keys: list[str], buffers: list[memoryview]) -> int:
        return self._submit(self._get, keys, buffers)

    def submit_batch_set(self, keys: list[str], buffers: list[memoryview]) -> int:
        return self._submit(self._set, keys, buffers)

    def submit_batch_exists(self, keys: list[str]) -> int:
        return self._submit(self._redis.exists, keys)

    def submit_batch_delete(self, keys: list[str]) -> int:
        return self._submit(self._redis.delete, keys)

    def drain_completions(self) -> list[tuple[int, bool, str, list[bool] | None]]:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._event)
        return [self._done.get() for _ in range(self._done.qsize())]

    def close(self) -> None:
        self._pool.shutdown()
        self._redis.close()
        os.close(self._event)


def _create(options: dict[str, Any]) -> Any:
    if unknown := options.keys() - {"level", "max_workers"}:
        raise InvalidArgumentError(
            f"the serde kvtrie takes level and max_workers, not {unknown.pop()}"
        )
    serde = Serde(options.get("level", 2))
    return _serde.AsyncSerdeProcessor(serde, serde, max_workers=int(options.get("max_workers", 4)))


if "kvtrie" not in _serde.get_registered_serde_types():
    _serde.register_serde_factory("kvtrie", _create)
