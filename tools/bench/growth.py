"""How housekeeping and appends grow with turns, sessions and tokens, beside another build.

It needs no model and no corpus, and runs alone too: python tools/bench/growth.py --help
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from report import Report
from slot_files import write_noise_slot, write_slot
from timing import KVTRIE, ROOT, WORK, Word, describe_run, require_equal

TURN_TOKENS = 4
# A saved turn holds all the rows before it, so only narrow rows let 10,000 be written in minutes.
NARROW = 16
# Files are packed in batches of about this size, which bounds the space that they take.
BATCH_BYTES = 200 << 20
HOUSEKEEPING = ("inspect", "verify", "compact", "evict")


@dataclass(frozen=True)
class Cost:
    seconds: float  # of CPU time, which a busy neighbour changes least
    read_bytes: int


def cost_of(program: Path, *words: Word) -> Cost:
    command = [str(word) for word in (program, *words, "--threads", 1, "--quiet")]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    read_bytes = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(usage.ru_utime + usage.ru_stime, read_bytes)


class Chat:
    """Made-up rows, of which each slot file is a prefix."""

    def __init__(self, tokens: int, width: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.tokens = rng.integers(0, 50000, tokens, np.int32)
        self.planes = rng.standard_normal((2, tokens, width), np.float32).astype(np.float16)

    def write(self, path: Path, count: int) -> Path:
        write_slot(path, self.tokens[:count], 1, list(self.planes[:, :count]).__getitem__)
        return path


@dataclass
class Growth:
    report: Report
    folder: Path
    program: Path
    other: Path | None
    turns: int
    rounds: int

    @property
    def programs(self) -> dict[str, Path]:
        return {"this build": self.program} | ({"other build": self.other} if self.other else {})

    def fill(self, archive: Path, files: Iterable[tuple[str, Chat, int]]) -> None:
        """Packs the first tokens of chats, under names that must be in order."""
        batch, size = self.folder / "batch", 0
        batch.mkdir()
        for name, chat, count in files:
            size += chat.write(batch / name, count).stat().st_size
            if size > BATCH_BYTES:
                cost_of(self.program, "pack", archive, batch)
                shutil.rmtree(batch)
                batch.mkdir()
                size = 0
        if size:
            cost_of(self.program, "pack", archive, batch)
        shutil.rmtree(batch)

    def best(self, run: Callable[[], Cost]) -> Cost:
        """A command that takes many seconds is run once."""
        costs = [run()]
        costs += [run() for _ in range(self.rounds - 1) if costs[0].seconds < 3]
        return min(costs, key=lambda cost: cost.seconds)

    def housekeeping(self, program: Path, archive: Path) -> list[Cost]:
        copy = self.folder / "copy.kvt"

        def on_copy(command: str, *flags: Word) -> Cost:
            def run() -> Cost:
                shutil.copyfile(archive, copy)
                return cost_of(program, command, copy, *flags)

            return self.best(run)

        costs = [on_copy("inspect", "--json"), on_copy("verify"), on_copy("compact")]
        cost_of(self.program, "verify", copy)
        return [*costs, on_copy("compact", "--max-size", copy.stat().st_size // 2, "--dry-run")]

    def tenfold_archives(self) -> dict[str, list[Path]]:
        """Returns a small and a large archive for each thing that grows."""
        chat = Chat(self.turns * TURN_TOKENS, NARROW, 0)
        turns, sessions = self.turns // 5, self.turns // 2

        def conversation(count: int) -> Iterable[tuple[str, Chat, int]]:
            return ((f"{n:06}", chat, n * TURN_TOKENS) for n in range(1, count + 1))

        def strangers(count: int) -> Iterable[tuple[str, Chat, int]]:
            return ((f"{n:06}", Chat(64, 128, n), 64) for n in range(count))

        def documents(count: int) -> Iterable[tuple[str, Chat, int]]:
            for seed in range(4):
                document = Chat(count, 128, seed)
                yield from ((f"{seed}-{n}", document, count * n // 4) for n in range(1, 5))

        archives: dict[str, list[Path]] = {}
        for unit, files, most in (
            ("turns", conversation, turns),
            ("sessions", strangers, sessions),
            ("tokens", documents, 10 * self.turns),
        ):
            paths = [self.folder / f"{unit}-{count}.kvt" for count in (most // 10, most)]
            self.fill(paths[0], files(most // 10))
            self.fill(paths[1], files(most))
            archives[f"{most // 10:,} to {most:,} {unit}"] = paths
        return archives

    def measure_housekeeping(self) -> None:
        rows = [["", "", *HOUSEKEEPING, "verify reads, times the archive"]]
        for title, (small, large) in self.tenfold_archives().items():
            for build, program in self.programs.items():
                few, many = (self.housekeeping(program, path) for path in (small, large))
                ratios = (
                    f"{b.seconds / a.seconds:.1f} ({1e3 * b.seconds:,.0f} ms)"
                    for a, b in zip(few, many, strict=True)
                )
                reads = many[HOUSEKEEPING.index("verify")].read_bytes / large.stat().st_size
                rows.append([title, build, *ratios, f"{reads:.2f}"])
        self.report.table(
            "CPU time for ten times as much, as a ratio, and for the larger archive. "
            "`evict` plans to halve it.",
            rows,
        )

    def measure_appends(self) -> None:
        """An append's input is read and hashed whatever the archive holds. That part is taken to
        be the time to pack it again where it lies in full segments, less that for a tiny file."""
        appends = 2 * self.rounds + 1
        chat = Chat((self.turns + appends) * TURN_TOKENS, NARROW, 0)
        archive, copy, file = (self.folder / name for name in ("chat.kvt", "copy.kvt", "turn"))

        def pack(program: Path, tokens: int, *flags: Word) -> Cost:
            return cost_of(program, "pack", copy, chat.write(file, tokens), *flags)

        def pack_again(program: Path, tokens: int) -> float:
            copy.unlink()
            pack(program, tokens)
            return self.best(lambda: pack(program, tokens)).seconds

        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in self.programs}
        for first, last in ((1, 100), (101, self.turns)):
            self.fill(archive, ((f"{n:06}", chat, n * TURN_TOKENS) for n in range(first, last + 1)))
            for build, program in self.programs.items():
                shutil.copyfile(archive, copy)
                costs = [
                    pack(program, n * TURN_TOKENS, "--name", n)
                    for n in range(last + 1, last + 1 + appends)
                ]
                cost_of(self.program, "unpack", copy, last + appends, "-o", copy.with_suffix(""))
                require_equal(file, copy.with_suffix(""))
                copy.with_suffix("").unlink()
                seconds = statistics.median(cost.seconds for cost in costs)
                read_bytes = statistics.median(cost.read_bytes for cost in costs)
                hashing = pack_again(program, last * TURN_TOKENS) - pack_again(program, 1)
                results[build].append((1e3 * seconds, 1e3 * (seconds - hashing), read_bytes / 1e3))
        rows = [["", "", "turn 100", f"turn {self.turns:,}", "ratio"]]
        for build, (early, late) in results.items():
            titles = ("CPU ms", "CPU ms beyond reading and hashing", "kB read, with the input")
            for title, a, b in zip(titles, early, late, strict=True):
                rows.append([title, build, f"{a:,.1f}", f"{b:,.1f}", f"{b / a:.2f}"])
        self.report.table(
            f"An append of {TURN_TOKENS} tokens, median of {appends}. Reading and hashing is taken "
            "to cost what packing the file again does, into an archive that has only it.",
            rows,
        )

    def measure_packing(self) -> None:
        file, output = self.folder / "document", self.folder / "output"
        write_noise_slot(file, 2 * self.turns, 8, 192, 1)
        archives = {build: self.folder / f"{build}.kvt" for build in self.programs}
        times: dict[str, list[tuple[float, float]]] = {build: [] for build in self.programs}
        for _ in range(self.rounds):
            for build, program in self.programs.items():
                archives[build].unlink(missing_ok=True)
                packing = cost_of(program, "pack", archives[build], file)
                # Each build reads what the first wrote, which shows that they agree on the format.
                source = archives["this build"]
                unpacking = cost_of(program, "unpack", source, file.name, "-o", output)
                require_equal(file, output)
                output.unlink()
                times[build].append((packing.seconds, unpacking.seconds))
        rows = [["", "pack, CPU ms", "unpack, CPU ms", "archive, bytes"]]
        for build, pairs in times.items():
            best = (f"{1e3 * min(column):,.0f}" for column in zip(*pairs, strict=True))
            rows.append([build, *best, f"{archives[build].stat().st_size:,}"])
        self.report.table(f"A slot of {file.stat().st_size:,} bytes, best of {self.rounds}.", rows)


def run(report: Report, other: Path | None, turns: int = 10_000, rounds: int = 7) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    if other:
        version = subprocess.check_output([other, "--version"], text=True).splitlines()[0]
        report.text(f"The other build is {version}.")
    with tempfile.TemporaryDirectory(dir=WORK, prefix="growth-") as folder:
        growth = Growth(report, Path(folder), KVTRIE, other, turns, rounds)
        growth.measure_housekeeping()
        growth.measure_appends()
        growth.measure_packing()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="KVTRIE_PROGRAM names the build to measure."
    )
    parser.add_argument("--beside", type=Path, metavar="KVTRIE", help="another build to run too")
    parser.add_argument("--turns", type=int, default=10_000, help="all sizes follow from this")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write", action="store_true", help="put the tables in docs/results.md")
    args = parser.parse_args()
    if args.turns <= 100 or args.rounds < 1:
        parser.error("it takes more than 100 turns, and at least one round")
    page = (ROOT / "docs" / "results.md").read_text().splitlines()
    parts = [line.removeprefix("## ") for line in page if line.startswith("## ")]
    report = Report(ROOT / "docs", describe_run(), list(dict.fromkeys([*parts, "growth"])))
    report.begin_part("growth")
    run(report, args.beside, args.turns, args.rounds)
    if args.write:
        report.close_part("growth")


if __name__ == "__main__":
    main()
