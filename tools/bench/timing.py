"""Run whole commands, and time them fairly on a machine that others share."""

import contextlib
import ctypes
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
KVTRIE = Path(os.environ.get("KVTRIE_PROGRAM", ROOT / "build" / "bin" / "kvtrie"))
WORK = ROOT / "build" / "bench"
PR_SET_CHILD_SUBREAPER = 36
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
START_DELAY = 0.05  # of a command under peak_mib, in seconds
Word = str | Path | int


@dataclass
class Job:
    command: Sequence[Word]
    before: Callable[[], object] = lambda: None
    cores: int | None = None  # pinned to so many, so that helper threads count too


def ask(*words: Word, program: Path = KVTRIE) -> Any:
    command = [str(word) for word in (program, *words, "--json")]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def removing(path: Path) -> Callable[[], None]:
    return lambda: path.unlink(missing_ok=True)


@contextlib.contextmanager
def pinned(cores: int | None) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def seconds(job: Job) -> float:
    job.before()
    os.sync()
    with pinned(job.cores):
        start = time.perf_counter()
        subprocess.run([str(word) for word in job.command], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def best_seconds(jobs: Mapping[str, Job], rounds: int) -> dict[str, float]:
    """Jobs take turns, and each keeps its best time: a busy neighbour only ever adds."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: min(times_of_round[name] for times_of_round in times) for name in jobs}


def peak_mib(*words: Word, refusal: bool = False) -> float:
    """The peak resident memory of a kvtrie command."""
    # A child inherits its parent's peak, so a small shell starts the command, and it is adopted.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = [str(word) for word in (KVTRIE, *words)]
    script = f'(sleep {START_DELAY}; exec "$@" > /dev/null) > /dev/null & echo $!'
    process = int(subprocess.check_output(["sh", "-c", script, "sh", *command]))
    _, status, usage = os.wait4(process, 0)
    if os.waitstatus_to_exitcode(status) not in ((3, 4) if refusal else (0,)):
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_maxrss / 1024


def require_equal(original: Path, copy: Path) -> None:
    subprocess.run(["cmp", original, copy], check=True)


def keep_freed_memory() -> None:
    """Else a rival pays for fresh pages at each call, which can halve its speed."""
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def describe_run() -> str:
    info = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next(line.split(":")[1].strip() for line in info if line.startswith("model name"))
    machine = f"{cpu}, {len(os.sched_getaffinity(0))} cores, {ask('--version')['simd']}"
    return f"Run of {time.strftime('%Y-%m-%d %H:%M', time.gmtime())} UTC, on {machine}"
