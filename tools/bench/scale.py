"""How costs grow with the number of sessions, the number of appends and the length of a session."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from setting import Setting
from slot_files import Rows, write_noise_slot, write_slot
from timing import (
    KVTRIE,
    ROOT,
    START_DELAY,
    WORK,
    Job,
    ask,
    best_seconds,
    peak_mib,
    removing,
    require_equal,
)

FOLDER = WORK / f"scale-{os.getpid()}"
OUTPUT = FOLDER / "output"
PROMPT = "You are a terse assistant. "


@contextlib.contextmanager
def empty_folder() -> Iterator[None]:
    """On a disk, as what is timed here includes syncing."""
    FOLDER.mkdir(parents=True)
    try:
        yield
    finally:
        shutil.rmtree(FOLDER)


def write_chat(path: Path, number: int) -> str:
    """A session of the tiny model, whose tokens are bytes. All share the rows of the prompt."""
    text = f"{PROMPT}{number * 7919 % 1000003:07}?"
    tokens = [1, 259, *(259 if c == " " else 3 + ord(c) for c in text)]

    def plane(index: int) -> Rows:
        shared = np.random.default_rng(index).standard_normal((len(PROMPT) + 2, 64))
        own = np.random.default_rng([number, index]).standard_normal((8, 64))
        return np.concatenate([shared, own]).astype(np.float16)

    write_slot(path, np.array(tokens, np.int32), 1, plane)
    return text


def fill(archive: Path, model: Path, sessions: int) -> None:
    """In 100 commits, so that the index is as scattered as one that grew."""
    batch = FOLDER / "batch"
    batch.mkdir(exist_ok=True)
    for first in range(0, sessions, sessions // 100):
        for number in range(first, first + sessions // 100):
            write_chat(batch / str(number), number)
        ask("pack", archive, batch, "--model", model)
        for file in batch.iterdir():
            file.unlink()


@empty_folder()
def many_sessions(setting: Setting) -> None:
    model, new = FOLDER / "model.gguf", FOLDER / "new"
    maker = [sys.executable, str(ROOT / "tests/cli/tiny_gguf.py"), "llama", str(model)]
    subprocess.run([*maker, "--layers", "1", "--kv-heads", "1"], check=True)
    prompt = write_chat(FOLDER / "wanted", 777) + " Well?"
    numbers = itertools.count(200_000)
    jobs = {}
    for sessions in (1000, 100_000):
        archive = FOLDER / f"{sessions}.kvt"
        fill(archive, model, sessions)
        resume = [
            "resume",
            str(archive),
            "--model",
            str(model),
            "--prompt",
            prompt,
            "-n",
            "0",
            "-q",
        ]
        if ask(*resume)["restored_from"] != "777":
            raise RuntimeError("the prefix was not found")
        add = Job(
            [KVTRIE, "pack", archive, new, "--model", model, "--replace"],
            lambda: write_chat(new, next(numbers)),
        )
        jobs[f"add one {sessions}"] = add
        jobs[f"find a prefix and restore it {sessions}"] = Job([KVTRIE, *resume])
        jobs[f"unpack one {sessions}"] = Job(
            [KVTRIE, "unpack", archive, "777", "-o", OUTPUT], removing(OUTPUT)
        )
    best = best_seconds(jobs, 15)
    require_equal(FOLDER / "wanted", OUTPUT)
    rows = [["", "1,000 sessions, ms", "100,000 sessions, ms", "ratio"]]
    for name in ("add one", "find a prefix and restore it", "unpack one"):
        few, many = best[f"{name} 1000"], best[f"{name} 100000"]
        rows.append([name, f"{1e3 * few:.1f}", f"{1e3 * many:.1f}", f"{many / few:.2f}"])
    setting.report.table("Whole commands, best of 15.", rows)


@empty_folder()
def many_appends(setting: Setting) -> None:
    appends = setting.appends
    grown, whole, file = FOLDER / "grown.kvt", FOLDER / "whole.kvt", FOLDER / "session"
    planes = np.random.default_rng(1).standard_normal((2, appends, 64)).astype(np.float16)
    tokens = np.random.default_rng(1).integers(0, 50000, appends, np.int32)
    for count in range(1, appends + 1):
        write_slot(file, tokens[:count], 1, list(planes[:, :count]).__getitem__)
        added = ask("pack", grown, file, "--replace")["bytes_added"]
    before = grown.stat().st_size
    ask("compact", grown)
    ask("pack", whole, file)
    jobs = {
        path.stem: Job([KVTRIE, "unpack", path, file.name, "-o", OUTPUT], removing(OUTPUT))
        for path in (whole, grown)
    }
    best = best_seconds(jobs, 25)
    require_equal(file, OUTPUT)
    sizes = [whole.stat().st_size, grown.stat().st_size]
    rows = [
        ["", "packed whole", "appended, then compacted", "ratio"],
        ["bytes", f"{sizes[0]:,}", f"{sizes[1]:,}", f"{sizes[1] / sizes[0]:.3f}"],
        [
            "unpack, ms",
            f"{1e3 * best['whole']:.1f}",
            f"{1e3 * best['grown']:.1f}",
            f"{best['grown'] / best['whole']:.2f}",
        ],
    ]
    setting.report.table(
        f"{appends:,} one-token appends ({before:,} bytes in all; the last added {added:,}).",
        rows,
    )


@empty_folder()
def long_session(setting: Setting) -> None:
    lengths = (12 * 1024, 128 * 1024)
    jobs = {}
    for count in lengths:
        file, archive = FOLDER / str(count), FOLDER / f"{count}.kvt"
        write_noise_slot(file, count, 8, 192, count)
        jobs[f"pack {count}"] = Job([KVTRIE, "pack", archive, file], removing(archive))
        jobs[f"unpack {count}"] = Job(
            [KVTRIE, "unpack", archive, count, "-o", OUTPUT], removing(OUTPUT)
        )
    best = best_seconds(jobs, 5)
    require_equal(FOLDER / str(lengths[1]), OUTPUT)
    rows = [
        ["", "12K tokens, µs a token", "128K tokens, µs a token", "ratio", "12K, MiB", "128K, MiB"]
    ]
    for name in ("pack", "unpack"):
        short, long = (1e6 * best[f"{name} {count}"] / count for count in lengths)
        rows.append([name, f"{short:.1f}", f"{long:.1f}", f"{long / short:.2f}"])
        for job in (jobs[f"{name} {count}"] for count in lengths):
            job.before()
            rows[-1].append(f"{peak_mib(*job.command[1:]):.0f}")
    setting.report.table("A long session, best of 5.", rows)


@empty_folder()
def refusals(setting: Setting) -> None:
    subprocess.run([KVTRIE.with_name("kvtrie_bombs"), FOLDER], check=True)
    rows = [["", "s", "peak resident MiB"]]
    for bomb in sorted(FOLDER.iterdir()):
        start = time.perf_counter()
        peak = peak_mib("unpack", bomb, "bomb", "-o", OUTPUT, refusal=True)
        rows.append([bomb.name, f"{time.perf_counter() - start - START_DELAY:.2f}", f"{peak:.0f}"])
    setting.report.table("Refusing a hostile archive that has valid checksums.", rows)
