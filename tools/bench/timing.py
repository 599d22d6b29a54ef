"""Run whole commands, and time them fairly on a machine that others share."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
KVTRIE = Path(os.environ.get("KVTRIE_PROGRAM", ROOT / "build" / "bin" / "kvtrie"))
WORK = ROOT / "build" / "bench"
Word = str | Path | int


@dataclass
class Job:
    command: Sequence[Word]
    before: Callable[[], object] = lambda: None
    cores: int | None = None  # pinned to so many, so that helper threads count too


def ask(*words: Word) -> Any:
    command = [str(word) for word in (KVTRIE, *words, "--json")]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def removing(path: Path) -> Callable[[], None]:
    return lambda: path.unlink(missing_ok=True)


def seconds(job: Job) -> float:
    job.before()
    os.sync()
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[: job.cores])
    try:
        start = time.perf_counter()
        subprocess.run([str(word) for word in job.command], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start
    finally:
        os.sched_setaffinity(0, allowed)


def best_seconds(jobs: Mapping[str, Job], rounds: int) -> dict[str, float]:
    """Jobs take turns, and each keeps its best time: a busy neighbour only ever adds."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: min(times_of_round[name] for times_of_round in times) for name in jobs}


def peak_mib(*words: Word, refusal: bool = False) -> float:
    """The peak resident memory of a kvtrie command."""
    # getrusage would report this process's own peak, which a child inherits; VmHWM starts afresh.
    with subprocess.Popen([str(w) for w in (KVTRIE, *words)], stdout=subprocess.DEVNULL) as process:
        peak_kib = 0
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    peak_kib = int(line.split()[1])
            time.sleep(0.001)
    if process.returncode not in ((3, 4) if refusal else (0,)):
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return peak_kib / 1024


def require_equal(original: Path, copy: Path) -> None:
    subprocess.run(["cmp", original, copy], check=True)


def print_machine() -> None:
    info = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next(line.split(":")[1].strip() for line in info if line.startswith("model name"))
    print(f"{cpu}, {len(os.sched_getaffinity(0))} cores, {ask('--version')['simd']}")


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(f"\n## {title}\n")
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |", flush=True)
