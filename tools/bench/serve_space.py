"""How well `kvtrie serve` fills its size limit, what eviction costs, and whether it leaks."""

import argparse
import fcntl
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from disk_watch import sizes_seen
from llama_tools import call
from report import Report
from serve_rig import Running, TinyRig, run_alone, tiny_rig
from slot_files import write_slot
from timing import Word, ask

LIMIT_BYTES, TURNOVERS = 64 << 20, 10
LIVE_CONVERSATIONS, TURNS, FIRST_TOKENS, TURN_TOKENS = 4, 6, 300, 120
SAMPLES_IN_TURNOVER = 5
LARGE_BYTES = 10 * 10**9
REQUESTS = 10_000


def tokens(seed: list[int], count: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(seed).integers(35, 129, count)]


def complete(server: Running, prompt: list[int]) -> tuple[int, float]:
    """Returns the reused tokens, and the seconds that the request spent outside the model."""
    start = time.perf_counter()
    body = {"prompt": prompt, "n_predict": 2, "ignore_eos": True, "response_fields": ["timings"]}
    timings = call(server.port, "/completion", body | {"logit_bias": [[100, 100]]})["timings"]
    model_seconds = (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
    return timings["cache_n"], time.perf_counter() - start - model_seconds


def turns() -> Iterator[tuple[list[int], int]]:
    """Yields interleaved conversations' prompts, each with the length of its previous turn."""
    rng, started = np.random.default_rng(1), LIVE_CONVERSATIONS
    live = [(number, number % TURNS) for number in range(started)]
    lengths: dict[int, int] = {}
    while True:
        place = int(rng.integers(len(live)))
        number, turn = live[place]
        prompt = tokens([number], FIRST_TOKENS + turn * TURN_TOKENS)
        yield prompt, lengths.get(number, 0)
        lengths[number] = len(prompt)
        live[place] = (number, turn + 1) if turn + 1 < TURNS else (started := started + 1, 0)


def turnovers(rig: TinyRig, own: list[Word]) -> dict[str, str]:
    rig.archive.unlink(missing_ok=True)
    model, copy = rig.model("llama"), rig.folder / "copy.kvt"
    stored: list[int] = []
    lost = count = 0
    with (
        rig.proxied(model, "-np", 1, "-c", 2048, own=["--max-size", LIMIT_BYTES, *own]) as proxy,
        sizes_seen(rig.archive, proxy.pid, interval_seconds=0.005) as sizes,
    ):
        for prompt, known in turns():
            lost += complete(proxy, prompt)[0] < known
            count += 1
            written = proxy.counter("archive_written_bytes")
            new = written - proxy.counter("housekeeping_written_bytes")
            # The first filling is not counted.
            if new > LIMIT_BYTES * (1 + len(stored) / SAMPLES_IN_TURNOVER):
                stored.append(ask("copy", rig.archive, "-o", copy, "--force")["archive_bytes"])
            if len(stored) > TURNOVERS * SAMPLES_IN_TURNOVER:
                break
        warnings = proxy.counter("warnings")
    ask("verify", rig.archive)
    return {
        "requests; warnings": f"{count:,}; {warnings:.0f}",
        "most disk allocated, share of the limit": f"{max(sizes) / LIMIT_BYTES:.1%}",
        "sessions as `copy` writes them, mean": f"{statistics.mean(stored) / LIMIT_BYTES:.1%}",
        "bytes written for each byte of new records": f"{written / new:.3f}",
        "turns that lost their conversation": str(lost),
    }


def fill_large_archive(rig: TinyRig) -> None:
    """Its sessions have the shape of a small real model's, and take 47 MB each."""
    rng, batch = np.random.default_rng(1), rig.folder / "batch"
    noise = rng.standard_normal((64 + 2048, 192), np.float32).astype(np.float16).view(np.uint16)
    rig.archive.unlink(missing_ok=True)
    number = 0
    while not rig.archive.exists() or rig.archive.stat().st_size < LARGE_BYTES:
        number += 1
        # Flipping bits of the mantissas makes other rows quickly.
        flips = rng.integers(0, 1024, (60, 1, 192), np.uint16)
        planes = [(noise[p : p + 2048] ^ flips[p]).view(np.float16) for p in range(60)]
        batch.mkdir(exist_ok=True)
        write_slot(batch / "slot", rng.integers(0, 250, 2048, np.int32), 30, planes.__getitem__)
        ask("pack", rig.archive, batch / "slot", "--name", f"serve/{number}", "--level", 1)
    shutil.rmtree(batch)


def eviction(rig: TinyRig) -> dict[str, str]:
    """The archive is locked until the requests begin, and is then evicted to half its size."""
    fill_large_archive(rig)
    model, prompts = rig.model("llama"), turns()
    flags: list[Word] = ["-np", 1, "-c", 2048]
    with rig.archive.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with rig.proxied(model, *flags, own=["--max-size", LARGE_BYTES // 2]) as proxy:
            complete(proxy, next(prompts)[0])
            fcntl.flock(held, fcntl.LOCK_UN)
            start, during = time.perf_counter(), []
            while not proxy.counter("evicted_sessions"):
                during.append(complete(proxy, next(prompts)[0])[1])
            seconds = time.perf_counter() - start
            after = [complete(proxy, next(prompts)[0])[1] for _ in range(100)]
            freed = LARGE_BYTES - 512 * rig.archive.stat().st_blocks
    with rig.alone(model, *flags) as server:
        alone = [complete(server, next(prompts)[0])[1] for _ in range(100)]
    rig.archive.unlink()

    def spread(waits: list[float]) -> str:
        return f"{1e3 * statistics.median(waits):.0f}; {1e3 * max(waits):.0f}"

    return {
        "GB freed; seconds; requests meanwhile": f"{freed / 1e9:.1f}; {seconds:.1f}; {len(during)}",
        "ms outside the model during it: median; most": spread(during),
        "the same, afterwards": spread(after),
        "the same, with no proxy": spread(alone),
    }


def endurance(rig: TinyRig) -> dict[str, str]:
    def held(pid: int) -> str:
        status = Path(f"/proc/{pid}/status").read_text()
        mib = int(status.partition("RssAnon:")[2].split()[0]) / 1024
        return f"{mib:.1f}; {len(os.listdir(f'/proc/{pid}/fd'))}"

    def prompt(number: int) -> list[int]:
        """Eight conversations go on at a time, for five turns each."""
        return tokens([number // 40, number % 8], 60 + 20 * (number % 40 // 8))

    rig.archive.unlink(missing_ok=True)
    rows = {}
    own: list[Word] = ["--max-size", "16M", "--save-idle", 1]
    with (
        rig.proxied(rig.model("llama", 1), "-c", 2048, own=own) as proxy,
        ThreadPoolExecutor(4) as clients,
    ):
        done = 0
        for count in (REQUESTS // 5, REQUESTS // 2, REQUESTS):
            list(clients.map(lambda number: complete(proxy, prompt(number)), range(done, count)))
            time.sleep(3)  # The last slots are saved meanwhile.
            done, rows[f"after {count:,} requests"] = count, held(proxy.pid)
    return rows


def run(report: Report) -> None:
    with tiny_rig() as rig:
        in_memory, on_disk = (
            turnovers(rig, []),
            turnovers(rig, ["--slot-dir", rig.folder / "slots"]),
        )
        report.table(
            f"{TURNOVERS} turnovers of a limit of {LIMIT_BYTES >> 20} MiB, with one slot.",
            [
                ["", "slot files in memory", "on the archive's disk"],
                *([title, value, on_disk[title]] for title, value in in_memory.items()),
            ],
        )
        report.table(
            f"Requests that save and restore while {LARGE_BYTES / 1e9:.0f} GB are evicted to half.",
            [["", ""], *map(list, eviction(rig).items())],
        )
        report.table(
            "Four clients, with saves, restores and evictions.",
            [["", "the proxy's memory, MiB; descriptors"], *map(list, endurance(rig).items())],
        )


if __name__ == "__main__":
    run_alone(
        "serve-space", argparse.ArgumentParser(description=__doc__), lambda report, _: run(report)
    )
