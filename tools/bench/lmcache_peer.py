"""One LMCache process, which stores chunks through the real storage layer or loads them.

Usage: lmcache_peer.py store|load ADAPTER_JSON CHUNKS.pt. It prints its seconds, and after loading,
how many chunks it found and how far they are from the file's.
"""

import json
import os
import sys
import time
from collections.abc import Callable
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


def store(manager: Any, keys: list[Any], layout: Any, chunks: Any) -> dict[str, float]:
    reserved = manager.reserve_write(keys, layout)
    for key, chunk in zip(keys, chunks, strict=True):
        reserved[key].tensor.copy_(chunk)
    start = time.perf_counter()
    manager.finish_write(keys, l1_owners_of(reserved))
    adapter = manager.l2_adapters()[0][1]
    wait_for(lambda: adapter.get_usage().total_bytes_used)
    wait_for(lambda: not manager.report_status()["store_controller"]["in_flight_task_count"])
    return {"seconds": time.perf_counter() - start}


def load(manager: Any, keys: list[Any], layout: Any, chunks: Any) -> dict[str, float]:
    start = time.perf_counter()
    handle = manager.submit_prefetch_task(
        api.PrefetchTaskSpec([api.GroupedObjectKeys(keys, 0, layout)])
    )
    found = wait_for(lambda: manager.query_prefetch_status(handle)).hit_cells[0].popcount()
    seconds, error = time.perf_counter() - start, 0.0
    if found:
        with manager.read_prefetched_results(keys[:found]) as objects:
            loaded, truth = (
                torch.stack([one.tensor for one in objects]).float(),
                chunks[:found].float(),
            )
            error = float((loaded - truth).norm() / truth.norm())
        manager.finish_read_prefetched(keys[:found])
    return {"seconds": seconds, "found": found, "error": error}


def main() -> None:
    job, adapter, path = sys.argv[1:]
    chunks = torch.load(path, weights_only=True)
    flags = [
        "--l1-size-gb",
        "0.5",
        "--no-l1-use-lazy",
        "--eviction-policy",
        "LRU",
        "--l2-adapter",
        adapter,
    ]
    manager = StorageManager(config.parse_args(flags))
    try:
        keys = [api.ObjectKey(bytes([n]) * 16, "model", 0) for n in range(len(chunks))]
        layout = api.MemoryLayoutDesc([chunks.shape[1:]], [chunks.dtype])
        print(json.dumps({"store": store, "load": load}[job](manager, keys, layout, chunks)))
    finally:
        manager.close()


if __name__ == "__main__":
    main()
