"""Sizes, speeds and memory of the exact codec beside zstd, on caches that a real model made."""

import argparse
import subprocess
from pathlib import Path

import numpy as np
from slot_files import Rows, read_planes, write_slot
from timing import (
    KVTRIE,
    WORK,
    Job,
    ask,
    best_seconds,
    peak_mib,
    print_machine,
    print_table,
    removing,
    require_equal,
)

# Text that nothing was tuned on: the file, and a stretch of about 4,000 tokens.
DOCUMENTS = [
    ("wikitext2-test.txt", 0, 15000),
    ("lcet10.txt", 20000, 19000),
    ("wikitext2-test.txt", 600000, 15000),
]
ARCHIVE, OUTPUT, FRAME = WORK / "bench.kvt", WORK / "output", WORK / "frame.zst"


def document_text(corpus: Path, number: int) -> Path:
    name, start, length = DOCUMENTS[number]
    path = WORK / f"document-{number}.txt"
    path.write_text((corpus / name).read_text(errors="replace")[start : start + length])
    return path


def document_cache(corpus: Path, model: Path, number: int) -> Path:
    path = WORK / f"{model.stem}-{number}.slot"
    if not path.exists():
        ARCHIVE.unlink(missing_ok=True)
        ask(
            "capture",
            ARCHIVE,
            "--model",
            model,
            "--name",
            "a",
            "--file",
            document_text(corpus, number),
        )
        ask("unpack", ARCHIVE, "a", "-o", path)
    return path


def zstd_size(content: bytes, level: int) -> int:
    frame = subprocess.check_output(["zstd", f"-{level}", "-T0", "-c"], input=content)
    if subprocess.check_output(["zstd", "-dc"], input=frame) != content:
        raise RuntimeError("zstd did not round-trip")
    return len(frame)


def sizes(caches: list[Path]) -> None:
    ARCHIVE.unlink(missing_ok=True)
    ask("pack", ARCHIVE, *caches)
    ask("verify", ARCHIVE, "--against", WORK)
    contents = [cache.read_bytes() for cache in caches]
    results = {"kvtrie": ARCHIVE.stat().st_size}
    for level in (3, 19):
        results[f"zstd -{level}"] = sum(zstd_size(content, level) for content in contents)
        results[f"zstd -{level} on byte planes"] = sum(
            zstd_size(content[start::2], level) for content in contents for start in (0, 1)
        )
    total = sum(map(len, contents))
    rows = [["", "bytes", "ratio", "bits a value", "kvtrie's size over it"]]
    for name, size in results.items():
        rows.append(
            [
                name,
                f"{size:,}",
                f"{total / size:.3f}",
                f"{16 * size / total:.2f}",
                f"{results['kvtrie'] / size:.3f}",
            ]
        )
    print_table(f"Size: {len(caches)} unrelated sessions, {total:,} bytes", rows)


def sharing(caches: list[Path]) -> None:
    """Saves that keep some rows of the first document, and go on with rows of the second."""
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
    print_table("Saving again, after a session of 3,000 tokens", rows)


def joined(caches: list[Path], path: Path, least_bytes: int) -> Path:
    """One session of all their rows, repeated with the channels shifted so that none is shared."""
    documents = [read_planes(cache) for cache in caches]
    copies = -(-least_bytes // sum(plane.nbytes for planes in documents for plane in planes))

    def plane(index: int) -> Rows:
        rows = np.concatenate([planes[index] for planes in documents])
        return np.concatenate([np.roll(rows, copy, axis=1) for copy in range(copies)])

    write_slot(path, np.arange(len(plane(0)), dtype=np.int32), len(documents[0]) // 2, plane)
    return path


def speeds(file: Path, rounds: int) -> None:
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
    print_table(f"Speed: whole processes on {file.stat().st_size:,} bytes, best of {rounds}", rows)


def memory(file: Path) -> None:
    for path in (ARCHIVE, OUTPUT):
        path.unlink(missing_ok=True)
    packing = peak_mib("pack", ARCHIVE, file)
    unpacking = peak_mib("unpack", ARCHIVE, file.name, "-o", OUTPUT)
    require_equal(file, OUTPUT)
    rows = [["", "peak resident MiB"], ["pack", f"{packing:.0f}"], ["unpack", f"{unpacking:.0f}"]]
    print_table(f"Memory: one session of {file.stat().st_size:,} bytes", rows)


def restoring(corpus: Path, model: Path) -> None:
    ARCHIVE.unlink(missing_ok=True)
    cold = ask(
        "capture", ARCHIVE, "--model", model, "--name", "a", "--file", document_text(corpus, 0)
    )
    restore = min(
        ask("resume", ARCHIVE, "a", "--model", model, "-n", 0)["restore_seconds"] for _ in range(5)
    )
    prefill = cold["prefill_seconds"]
    rows = [
        ["prefill, s", "restore, s", "ratio"],
        [f"{prefill:.2f}", f"{restore:.3f}", f"{prefill / restore:.0f}"],
    ]
    print_table(f"Restoring {cold['prefilled_tokens']} tokens into the linked llama.cpp", rows)


def main() -> None:
    parts = ["size", "sharing", "speed", "memory", "restore"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with wikitext2-test.txt and lcet10.txt")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    for name, _, _ in DOCUMENTS:
        if not (args.corpus / name).is_file():
            parser.error(f"{args.corpus} has no {name}; docs/benchmarks.md says where it is from")
    WORK.mkdir(parents=True, exist_ok=True)
    print_machine()
    caches = [document_cache(args.corpus, args.model, number) for number in range(len(DOCUMENTS))]
    large = WORK / "large.slot"
    try:
        if "size" in args.only:
            sizes(caches)
        if "sharing" in args.only:
            sharing(caches)
        if "speed" in args.only:
            speeds(joined(caches, large, 200_000_000), args.rounds)
        if "memory" in args.only:
            memory(joined(caches, large, 4 << 30))
        if "restore" in args.only:
            restoring(args.corpus, args.model)
    finally:
        for path in (large, ARCHIVE, OUTPUT, FRAME):
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
