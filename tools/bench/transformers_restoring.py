"""Prints a table, as JSON: the time and memory of restoring the given text's cache."""

import copy
import ctypes
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kvtrie
import kvtrie.transformers
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 4096
ROUNDS = 9


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Callable[[], object]) -> int:
    """Returns the most memory that the call adds. Freed memory is given back before it."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def measure(model: Any, ids: list[int], cache: Any, folder: Path) -> list[str]:
    path, output = folder / f"{model.dtype}.kvt", folder / "unpacked"
    with kvtrie.open(path) as archive:
        added = kvtrie.transformers.save(archive, "s", copy.deepcopy(model), ids[:TOKENS], cache)
    with kvtrie.open(path) as archive:

        def restore() -> Any:
            return kvtrie.transformers.restore(archive, model, ids)

        def unpack() -> None:
            archive.unpack("s", output)

        first = seconds(restore)
        for ours, theirs in zip(restore().layers, cache.layers, strict=True):
            torch.testing.assert_close(
                (ours.keys, ours.values), (theirs.keys, theirs.values), rtol=0, atol=0
            )
        restoring, unpacking = [], []
        for _ in range(ROUNDS):
            restoring.append(seconds(restore))
            unpacking.append(seconds(unpack))
            output.unlink()
    with kvtrie.open(path) as archive:
        peak = peak_bytes(restore)
    return [
        str(model.dtype).removeprefix("torch."),
        f"{added.source_bytes / 2**20:.0f}",
        f"{1000 * min(unpacking):.0f}",
        f"{min(restoring) / min(unpacking):.2f}x",
        f"{first / min(unpacking):.1f}x",
        f"{peak / added.source_bytes:.2f}x",
    ]


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = Path(sys.argv[1]).read_text()[:30_000]
    ids = transformers.AutoTokenizer.from_pretrained(MODEL).encode(text)[: TOKENS + 1]
    with torch.no_grad():
        cache = model.model(torch.tensor([ids[:TOKENS]])).cache
    rows = [
        [
            "type",
            "cache, MiB",
            "`unpack`, ms",
            "restore / `unpack`",
            "the first restore / `unpack`",
            "peak memory / cache",
        ]
    ]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for dtype in (torch.float32, torch.bfloat16):
            # A prefill in bf16 is slow on most CPUs, so that cache is the other one, rounded.
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
            model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
            rows.append(measure(model, ids, cache, Path(folder)))
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
