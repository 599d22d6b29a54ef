"""Codecs for LMCache's storage layer. Importing this registers the serde `kvtrie`."""

import contextlib
import hashlib
import itertools
import logging
import math
import os
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from . import _native
from ._arrays import Bytes
from ._chunk_batches import SpreadingProcessor
from ._chunk_profiles import ChunkProfiles, PathName
from ._errors import InvalidArgumentError, ModelMismatchError, UnsupportedError, optional

_serde = optional("lmcache.v1.distributed.serde", "kvtrie.lmcache")

__all__ = ["RedisConnector", "Serde"]

_TYPES = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}
# An archive's header and index, and what a block of noise grows by.
_MOST_FIXED_BYTES = 1 << 16
_MOST_GROWTH = 1.02
_LOWEST_PROFILE_LEVEL = 3
_OPTIONS = ("level", "codec", "quality", "profile", "profile_folder")

_log = logging.getLogger("kvtrie.lmcache")


def _bytes_of(memory: Any) -> Bytes:
    return np.frombuffer(memory.byte_array, np.uint8)


def _groups_of(memory: Any) -> list[tuple[str, int, int, int]]:
    """Returns each tensor's type, and its numbers of planes, rows and bytes in a row."""
    return [
        (
            _TYPES.get(str(dtype), ""),
            math.prod(shape[:-2]),
            math.prod(shape[-2:-1]),
            shape[-1] * dtype.itemsize,
        )
        for shape, dtype in zip(memory.get_shapes(), memory.get_dtypes(), strict=True)
    ]


def _is_keys_and_values(memory: Any) -> bool:
    """Returns whether the chunk is one tensor of (K, V) x layers x tokens x channels."""
    shapes = memory.get_shapes()
    return len(shapes) == 1 and len(shapes[0]) == 4 and shapes[0][0] == 2


def _first_name_of(memory: Any, key: Any) -> str:
    """Returns the name that release 1.0 gave a chunk, which has no model and no salt."""
    shapes = [list(shape) for shape in memory.get_shapes()]
    return f"{key.chunk_hash.hex()} {key.kv_rank} {shapes} {list(memory.get_dtypes())}"


def _name_of(memory: Any, key: Any) -> str:
    """Returns a name under which no chunk of another key, model, salt, shape or type is stored."""
    fields = [getattr(key, name, "") for name in ("model_name", "cache_salt", "object_group_id")]
    return hashlib.sha256(ascii([_first_name_of(memory, key), *fields]).encode()).hexdigest()


def _kl_of(codec: str, quality: str | None) -> float:
    """Returns the divergence that chunks aim at, which is 0 for exact ones."""
    if codec not in ("exact", "lossy"):
        raise InvalidArgumentError(f'the codec of a chunk is "exact" or "lossy", not {codec!r}')
    if quality is not None and codec != "lossy":
        raise InvalidArgumentError('a quality needs the codec "lossy"')
    if quality not in (None, *_native.kl_of_qualities):
        raise InvalidArgumentError(f'the quality is "high", "medium" or "low", not {quality!r}')
    return _native.kl_of_qualities[quality or "high"] if codec == "lossy" else 0.0


class Serde:
    """LMCache's Serializer and Deserializer. LMCache takes any error in loading for a miss.

    `profile` is a file for all models, or a file for each of LMCache's model names. Chunks that
    were stored with other profiles load if those are in `profile_folder`. A lossy chunk loads only
    if this serde is lossy too, and asks for no better quality.
    """

    def __init__(
        self,
        level: int = 2,
        *,
        codec: str = "exact",
        quality: str | None = None,
        profile: PathName | Mapping[str, PathName] | None = None,
        profile_folder: PathName | None = None,
    ) -> None:
        self._kl = _kl_of(codec, quality)
        if level not in range(1, 10 if profile else 3):
            raise InvalidArgumentError(
                f"the level of a chunk is 1, the faster, or 2, or with a profile up to 9,"
                f" not {level!r}"
            )
        if self._kl and not profile:
            raise InvalidArgumentError('the codec "lossy" needs a profile')
        self._plain_level = min(int(level), 2)
        self._profile_level = max(int(level), _LOWEST_PROFILE_LEVEL)
        self._profiles = ChunkProfiles(profile, profile_folder)
        for given in self._profiles.given():
            given.prepare(self._kl > 0, self._profile_level)
        self._warned_models: set[str] = set()
        self._local = threading.local()

    def _codec(self) -> _native.ChunkCodec:
        codec: _native.ChunkCodec = getattr(self._local, "codec", None) or _native.ChunkCodec(
            self._plain_level, 1
        )
        self._local.codec = codec
        return codec

    def estimate_serialized_size(self, layout_desc: Any) -> int:
        pairs = zip(layout_desc.shapes, layout_desc.dtypes, strict=True)
        return (
            int(_MOST_GROWTH * sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs))
            + _MOST_FIXED_BYTES
        )

    def serialize(self, src: Any, dst: Any, key: Any) -> int:
        name, groups = _name_of(src, key), _groups_of(src)
        chunk, coded = _bytes_of(src), _bytes_of(dst)
        model = getattr(key, "model_name", "")
        profile = self._profiles.for_model(model)
        if profile and _is_keys_and_values(src):
            size = self._codec().encode_profiled(
                name, profile, self._profile_level, self._kl, groups[0], chunk, coded
            )
            if size is not None:
                return size
        if (profile or self._kl) and model not in self._warned_models:
            self._warned_models.add(model)
            _log.warning(
                "kvtrie stores chunks of %r exactly and with no profile, where none fits their"
                " shape, type and keys",
                model,
            )
        return self._codec().encode(name, groups, chunk, coded)

    def deserialize(self, src: Any, dst: Any, key: Any) -> None:
        name, coded, chunk = _name_of(dst, key), _bytes_of(src), _bytes_of(dst)
        needs = _native.chunk_needs(name, coded)
        if needs is None:
            self._codec().decode([name, _first_name_of(dst, key)], coded, chunk)
            return
        profile_id, kl = needs
        if kl > self._kl:
            raise UnsupportedError(
                f"a chunk is lossy, at a KL of {kl:.2g}, and this serde's codec and quality"
                f" allow {self._kl:.2g}"
            )
        profile = self._profiles.with_id(profile_id)
        if profile is None:
            raise ModelMismatchError(
                f"a chunk needs the profile {profile_id}; put its file in the profile_folder"
            )
        self._codec().decode_profiled(name, profile, _groups_of(dst)[0], coded, chunk)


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
    if unknown := options.keys() - {*_OPTIONS, "max_workers"}:
        raise InvalidArgumentError(
            f"the serde kvtrie takes {', '.join(_OPTIONS)} and max_workers, not {unknown.pop()}"
        )
    serde = Serde(**{name: options[name] for name in _OPTIONS if name in options})
    # More threads than cores would only push one another's rows out of the CPU's caches.
    workers = int(options.get("max_workers", min(4, os.cpu_count() or 1)))
    return SpreadingProcessor(_serde.AsyncSerdeProcessor(serde, serde, max_workers=workers))


if "kvtrie" not in _serde.get_registered_serde_types():
    _serde.register_serde_factory("kvtrie", _create)
