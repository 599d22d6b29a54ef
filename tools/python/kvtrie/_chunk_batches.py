"""Spreads each of LMCache's batches of chunks over all of a serde's threads."""

import threading
from collections.abc import Callable
from typing import Any


class _Batches:
    """The batches that are under way in one direction, each as one task for every chunk."""

    def __init__(self, submit: Callable[..., int], query: Callable[[int], bool | None]) -> None:
        self._submit, self._query = submit, query
        # A batch goes by the number of its first task. A task's result is None until it is done.
        self._results: dict[int, dict[int, bool | None]] = {}
        self._lock = threading.Lock()

    def submit(self, sources: list[Any], targets: list[Any], keys: list[Any]) -> int:
        rows = list(zip(sources, targets, keys, strict=True))
        with self._lock:
            tasks = [self._submit([source], [target], [key]) for source, target, key in rows]
            tasks = tasks or [self._submit([], [], [])]
            self._results[tasks[0]] = dict.fromkeys(tasks)
        return tasks[0]

    def query(self, batch: int) -> bool | None:
        """Returns None until every task is done, even if one has failed: they hold buffers."""
        with self._lock:
            results = self._results.get(batch)
            if results is None:
                return None
            for task, result in results.items():
                if result is None:
                    results[task] = self._query(task)
            if None in results.values():
                return None
            return all(self._results.pop(batch).values())


class SpreadingProcessor:
    """LMCache's AsyncSerdeProcessor codes a whole batch, such as a prompt, on a single thread.

    This has its interface, and hands it one chunk at a time.
    """

    def __init__(self, inner: Any) -> None:
        storing = _Batches(inner.submit_serialize, inner.query_serialize_result)
        loading = _Batches(inner.submit_deserialize, inner.query_deserialize_result)
        self.submit_serialize, self.query_serialize_result = storing.submit, storing.query
        self.submit_deserialize, self.query_deserialize_result = loading.submit, loading.query
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)
