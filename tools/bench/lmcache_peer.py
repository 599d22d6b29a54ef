"""One LMCache process, which stores chunks through the real storage layer or loads them.

Usage: lmcache_peer.py store|load ADAPTERS_JSON CHUNKS.pt ROUNDS. Each adapter of the list gets a
storage manager, and they take turns. It prints a list with each one's seconds in every round. After
loading, that also tells how many chunks it found and how far they are from the file's, and those
of adapter N are in CHUNKS.N.pt.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["LMCACHE_TRACK_USAGE"] = "false"

import kvtrie.lmcache  # noqa: F401
import torch
from lmcache.v1.distributed import api, config
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of

PATIENCE_SECONDS = 300


def wait_for(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("LMCache did not finish")
        time.sleep(0.002)
    return result


def store(manager: Any, keys: list[Any], layout: Any, chunks: Any) -> float:
    """Returns the seconds."""
    reserved = manager.reserve_write(keys, layout)
    for key, chunk in zip(keys, chunks, strict=True):
        reserved[key].tensor.copy_(chunk)
    adapter = manager.l2_adapters()[0][1]
    before = adapter.get_usage().total_bytes_used
    start = time.perf_counter()
    manager.finish_write(keys, l1_owners_of(reserved))
    wait_for(lambda: adapter.get_usage().total_bytes_used > before)
    wait_for(lambda: not manager.report_status()["store_controller"]["in_flight_task_count"])
    return time.perf_counter() - start


def load(manager: Any, keys: list[Any], layout: Any) -> tuple[float, Any]:
    """Returns the seconds, and the chunks that were found or None."""
    start = time.perf_counter()
    handle = manager.submit_prefetch_task(
        api.PrefetchTaskSpec([api.GroupedObjectKeys(keys, 0, layout)])
    )
    found = wait_for(lambda: manager.query_prefetch_status(handle)).hit_cells[0].popcount()
    seconds, loaded = time.perf_counter() - start, None
    if found:
        with manager.read_prefetched_results(keys[:found]) as objects:
            loaded = torch.stack([one.tensor for one in objects])
        manager.finish_read_prefetched(keys[:found])
    return seconds, loaded


def compare(loaded: Any, chunks: Any) -> dict[str, float]:
    if loaded is None:
        return {"found": 0, "error": 0}
    truth = chunks[: len(loaded)].float()
    return {"found": len(loaded), "error": float((loaded.float() - truth).norm() / truth.norm())}


def manager_for(adapter: dict[str, Any]) -> Any:
    flags = ["--l1-size-gb", "0.25", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
    settings = config.parse_args([*flags, "--l2-adapter", json.dumps(adapter)])
    # By default the managers of one process would all take the same shared memory.
    settings.l1_manager_config.memory_config.shm_name = ""
    return StorageManager(settings)


def main() -> None:
    job, adapters, path, rounds = sys.argv[1:]
    chunks = torch.load(path, weights_only=True)
    layout = api.MemoryLayoutDesc([chunks.shape[1:]], [chunks.dtype])
    with contextlib.ExitStack() as stack:
        managers = [
            stack.enter_context(contextlib.closing(manager_for(adapter)))
            for adapter in json.loads(adapters)
        ]
        results: list[dict[str, Any]] = [{"seconds": []} for _ in managers]
        for turn in range(int(rounds)):
            # Every round has keys of its own, so that none is found in the process's memory.
            keys = [api.ObjectKey(bytes([turn, n]) * 8, "model", 0) for n in range(len(chunks))]
            for number, (manager, result) in enumerate(zip(managers, results, strict=True)):
                if job == "store":
                    result["seconds"].append(store(manager, keys, layout, chunks))
                else:
                    seconds, loaded = load(manager, keys, layout)
                    result["seconds"].append(seconds)
                    found = 0 if loaded is None else len(loaded)
                    if turn == 0:
                        result |= compare(loaded, chunks)
                        torch.save(loaded, Path(path).with_suffix(f".{number}.pt"))
                    result["found"] = min(result["found"], found)
                manager.clear()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
