"""The exact levels that need no profile, beside every rival, from memory to memory."""

import dataclasses
import json
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from documents import RAW_BITS, RIVALS
from llama_tools import quantised
from rivals.base import Rival
from setting import Setting, bytes_beside_profile
from timing import KVTRIE, Job, ask, pinned, removing, seconds

LEVELS = [1, 6, 7]
ROUNDS = 7
# The larger model's rows are eight times as wide, and slow to prefill.
LARGE_MODEL_TOKENS = 1024
# A rival that is this many times slower than ZipNN cannot be the fastest, and is timed only twice.
FAR_SLOWER = 3


class Measured(NamedTuple):
    name: str
    size: int
    codec_seconds: float
    checked_seconds: float | None
    file_seconds: float


def measure_rival(rival: Rival, content: bytes, scratch: Path, enough_seconds: float) -> Measured:
    frame, path, output = rival.compress(content), scratch / "frame", scratch / "output"
    path.write_bytes(frame)
    if bytes(rival.decompress(frame)) != content:
        raise RuntimeError(f"{rival.name} did not give the cache back")
    in_memory: list[float] = []
    with_files: list[float] = []
    while len(in_memory) < (2 if min(in_memory, default=0) > enough_seconds else ROUNDS):
        output.unlink(missing_ok=True)
        start = time.perf_counter()
        rival.decompress(frame)
        middle = time.perf_counter()
        output.write_bytes(rival.decompress(path.read_bytes()))
        in_memory.append(middle - start)
        with_files.append(time.perf_counter() - middle)
    return Measured(rival.name, len(frame), min(in_memory), None, min(with_files))


def measure_level(level: int, cache: Path, scratch: Path) -> Measured:
    archive, output = scratch / "one.kvt", scratch / "output"
    archive.unlink(missing_ok=True)
    ask("pack", archive, cache, "--name", "a", "--level", level)
    command = [
        str(word) for word in (KVTRIE.with_name("kvtrie_memory"), archive, "a", cache, ROUNDS)
    ]
    times = json.loads(subprocess.check_output(command))
    unpack = Job([KVTRIE, "unpack", archive, "a", "-o", output], removing(output), 1)
    return Measured(
        f"kvtrie, level {level}",
        archive.stat().st_size,
        times["codec_seconds"],
        times["reader_seconds"],
        min(seconds(unpack) for _ in range(ROUNDS)),
    )


def profiled_bits(setting: Setting, cache: Path, element: str) -> str:
    archive = setting.scratch / "one.kvt"
    archive.unlink(missing_ok=True)
    ask("pack", archive, cache, "--profile", setting.profile(setting.models[0]))
    ask("verify", archive, cache.name, "--against", cache)
    bits = RAW_BITS[element] * bytes_beside_profile(archive) / cache.stat().st_size
    profile_bytes = ask("inspect", archive)["profile_bytes"]
    return (
        f" With a profile of {profile_bytes / 1e6:.0f} MB, level 6 takes {bits:.2f} bits a value."
    )


def measure(cache: Path, element: str, scratch: Path) -> tuple[list[Measured], list[Measured]]:
    content = cache.read_bytes()
    rivals = [rival for module in RIVALS for rival in module.rivals(element) if not rival.sampled]
    zipnn = next(rival for rival in rivals if rival.name == "ZipNN")
    with pinned(1):
        ours = [measure_level(level, cache, scratch) for level in LEVELS]
        theirs = [measure_rival(zipnn, content, scratch, float("inf"))]
        enough = FAR_SLOWER * theirs[0].codec_seconds
        theirs += [measure_rival(r, content, scratch, enough) for r in rivals if r is not zipnn]
    return ours, theirs


def rows_of(
    raw: int, element: str, ours: list[Measured], theirs: list[Measured]
) -> list[list[str]]:
    smallest = min(theirs, key=lambda one: one.size)
    fastest = min(theirs, key=lambda one: one.codec_seconds)
    fastest_with_files = min(theirs, key=lambda one: one.file_seconds)
    named = [one for one in theirs if one.name in ("ZipNN", "zstd -3")]

    def rate(time: float | None, best: float) -> str:
        return f"{raw / 1e6 / time:.0f} ({best / time:.2f})" if time else ""

    header = ["", "bits a value", "over the smallest rival", "the codec alone", "with all checks"]
    return [[*header, "file to file"]] + [
        [
            one.name,
            f"{RAW_BITS[element] * one.size / raw:.2f}",
            f"{one.size / smallest.size:.3f}",
            rate(one.codec_seconds, fastest.codec_seconds),
            rate(one.checked_seconds, fastest.codec_seconds),
            rate(one.file_seconds, fastest_with_files.file_seconds),
        ]
        for one in dict.fromkeys([*ours, *named, fastest, fastest_with_files, smallest])
    ]


def run(setting: Setting) -> None:
    large = quantised(setting.smollm2("1.7B"), "Q4_K_M")
    setting.report.text(
        "Decoding on one core, in MB/s, and in brackets over the fastest rival's. Besides ZipNN and"
        " zstd, only the smallest and the fastest rivals are shown."
    )
    for model in (setting.models[0], dataclasses.replace(large, tokens=LARGE_MODEL_TOKENS)):
        for element in setting.elements:
            cache = setting.workloads.document(model, 0, element)
            raw = cache.stat().st_size
            note = profiled_bits(setting, cache, element) if model == setting.models[0] else ""
            setting.report.table(
                f"**{model.name}, {element}:** {raw:,} bytes.{note}",
                rows_of(raw, element, *measure(cache, element, setting.scratch)),
            )
