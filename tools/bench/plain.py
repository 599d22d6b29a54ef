"""The archive with no profile, as whole commands on a disk: saving again, speed and memory."""

from pathlib import Path

import numpy as np
from setting import Setting
from slot_files import Rows, read_planes, write_slot
from timing import KVTRIE, WORK, Job, ask, best_seconds, peak_mib, removing, require_equal

ARCHIVE, OUTPUT, FRAME = WORK / "bench.kvt", WORK / "output", WORK / "frame.zst"
LARGE = WORK / "large.slot"


def clean() -> None:
    for path in (ARCHIVE, OUTPUT, FRAME, LARGE):
        path.unlink(missing_ok=True)


def sharing(setting: Setting) -> None:
    """Saves that keep some rows of the first document, and go on with rows of the second."""
    caches = setting.caches(setting.models[0])
    first, second = read_planes(caches[0]), read_planes(caches[1])
    token_bytes = sum(plane[0].nbytes for plane in first)

    def save(kept: int, new: int) -> tuple[int, int]:
        def plane(index: int) -> Rows:
            return np.concatenate([first[index][:kept], second[index][new : 2 * new]])

        tokens = np.concatenate([np.arange(kept), np.full(new, new)]).astype(np.int32)
        write_slot(OUTPUT, tokens, len(first) // 2, plane)
        added = ask("pack", ARCHIVE, OUTPUT, "--name", f"{kept}+{new}")["bytes_added"]
        ask("verify", ARCHIVE, f"{kept}+{new}", "--against", OUTPUT)
        return added, OUTPUT.stat().st_size

    ARCHIVE.unlink(missing_ok=True)
    save(3000, 0)
    rows = [["tokens kept", "new", "bytes added", "over the new tokens' raw bytes", "of the file"]]
    for kept, new in ((3000, 1), (3000, 200), (1234, 50), (20, 2)):
        added, size = save(kept, new)
        ratio = added / (new * token_bytes)
        rows.append([str(kept), str(new), f"{added:,}", f"{ratio:.2f}", f"{added / size:.2%}"])
    setting.report.table("Saving again, after a session of 3,000 tokens.", rows)
    clean()


def joined(setting: Setting, least_bytes: int) -> Path:
    """One session of all their rows, repeated with the channels shifted so that none is shared."""
    documents = [read_planes(cache) for cache in setting.caches(setting.models[0])]
    copies = -(-least_bytes // sum(plane.nbytes for planes in documents for plane in planes))

    def plane(index: int) -> Rows:
        rows = np.concatenate([planes[index] for planes in documents])
        return np.concatenate([np.roll(rows, copy, axis=1) for copy in range(copies)])

    write_slot(LARGE, np.arange(len(plane(0)), dtype=np.int32), len(documents[0]) // 2, plane)
    return LARGE


def speeds(setting: Setting) -> None:
    file, rounds = joined(setting, 200_000_000), 3 * setting.rounds
    jobs = {}
    for cores in (1, 2):
        threads = ["--threads", str(cores)]
        one_thread = ["--no-asyncio"] if cores == 1 else []  # faster, with no core to overlap on
        compress = ["--single-thread", *one_thread] if cores == 1 else ["-T2"]
        jobs[f"pack {cores}"] = Job(
            [KVTRIE, "pack", ARCHIVE, file, *threads], removing(ARCHIVE), cores
        )
        jobs[f"zstd -3 {cores}"] = Job(
            ["zstd", "-3", "-q", *compress, file, "-o", FRAME], removing(FRAME), cores
        )
        jobs[f"zstd -d {cores}"] = Job(
            ["zstd", "-d", "-q", *one_thread, FRAME, "-o", OUTPUT], removing(OUTPUT), cores
        )
        jobs[f"unpack {cores}"] = Job(
            [KVTRIE, "unpack", ARCHIVE, file.name, "-o", OUTPUT, *threads], removing(OUTPUT), cores
        )
    best = best_seconds(jobs, rounds)
    require_equal(file, OUTPUT)
    rate = {name: file.stat().st_size / 1e6 / time for name, time in best.items()}
    rows = [["", "1 core, MB/s", "over zstd", "2 cores, MB/s", "over zstd", "2 cores over 1"]]
    for ours, rival in (("pack", "zstd -3"), ("unpack", "zstd -d")):
        for name in (ours, rival):
            row = [name]
            for cores in (1, 2):
                row += [
                    f"{rate[f'{name} {cores}']:.0f}",
                    f"{rate[f'{name} {cores}'] / rate[f'{rival} {cores}']:.2f}",
                ]
            rows.append([*row, f"{rate[f'{name} 2'] / rate[f'{name} 1']:.2f}"])
    setting.report.table(
        f"Whole processes on {file.stat().st_size:,} bytes, best of {rounds}.", rows
    )
    clean()


def memory(setting: Setting) -> None:
    clean()
    file = joined(setting, 4 << 30)
    packing = peak_mib("pack", ARCHIVE, file)
    unpacking = peak_mib("unpack", ARCHIVE, file.name, "-o", OUTPUT)
    require_equal(file, OUTPUT)
    rows = [["", "peak resident MiB"], ["pack", f"{packing:.0f}"], ["unpack", f"{unpacking:.0f}"]]
    setting.report.table(f"One session of {file.stat().st_size:,} bytes.", rows)
    clean()
