"""Bytes a token against the time to a ready cache, for every codec."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from lossy_rivals.base import noise
from lossy_rivals.turboquant import lloyd_max
from matplotlib.figure import Figure
from setting import QUALITIES, Setting, bytes_beside_profile
from slot_files import read_planes
from timing import KVTRIE, Job, Word, ask, seconds

TURBOQUANT_BITS = 3  # as the paper counts it, which is without its norms
HEADER_BYTES = 8192
QUICK_SECONDS = 3  # what takes less is timed in every round


@dataclass
class Point:
    family: str
    label: str
    size: float
    seconds: float
    pack_seconds: float | None = None


def ours(setting: Setting, codec: str, label: str, *flags: Word) -> Point:
    model, archive = setting.models[0], setting.scratch / "one.kvt"
    archive.unlink(missing_ok=True)
    engine: list[Word] = ["--model", model.path, "--quiet"]
    cache = setting.workloads.document(model, 0)
    pack: list[Word] = [KVTRIE, "pack", archive, cache, "--name", "a", "--codec", codec]
    pack_seconds = seconds(Job([*pack, "--no-measure", *engine, *flags]))
    size = bytes_beside_profile(archive) - HEADER_BYTES
    times: list[float] = []
    while len(times) < setting.rounds and min(times, default=0) < QUICK_SECONDS:
        result = ask("resume", archive, "a", "-n", 0, *engine)
        times.append(result["restore_seconds"] + result["prefill_seconds"])
    return Point(codec, label, size, min(times), pack_seconds)


def turboquant(setting: Setting, values: int) -> Point:
    """Only its arithmetic is timed, in PyTorch, on codes that are in memory and unpacked."""
    head = setting.models[0].head
    codes = torch.randint(2**TURBOQUANT_BITS, (values // head, head), dtype=torch.int32)
    levels, rotation = lloyd_max(TURBOQUANT_BITS), torch.linalg.qr(noise(head, head))[0]
    decoded, norms = torch.zeros(codes.shape).half(), torch.ones(len(codes), 1)
    times = []
    for _ in range(setting.rounds):
        start = time.perf_counter()
        for some, sizes, rows in zip(
            *(t.split(4096) for t in (codes, norms, decoded)), strict=True
        ):
            rows.copy_(levels.index_select(0, some.flatten()).view(some.shape) @ rotation * sizes)
        times.append(time.perf_counter() - start)
    return Point("TurboQuant", f"{TURBOQUANT_BITS} bits", values * TURBOQUANT_BITS / 8, min(times))


def prefill(setting: Setting) -> Point:
    model = setting.models[0]
    text = setting.workloads.document(model, 0).with_suffix(".txt")
    flags: list[Word] = ["--model", model.path, "--file", text, "--no-surprisal", "--level", 1]
    times = [
        ask("capture", setting.scratch / f"cold-{number}.kvt", *flags)["prefill_seconds"]
        for number in range(setting.rounds)
    ]
    return Point("prefill", "the text", text.stat().st_size, min(times))


def plot(points: list[Point], tokens: int, path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    families = dict.fromkeys(point.family for point in points)
    for family, style in zip(families, ("o-", "s-", "^-", "D-", "kX", "kP"), strict=True):
        some = [point for point in points if point.family == family]
        axes.plot([p.seconds for p in some], [p.size / tokens for p in some], style, label=family)
    for point in points:
        place = (point.seconds, point.size / tokens)
        label = point.label.removeprefix("level ")
        axes.annotate(label, place, xytext=(5, 5), textcoords="offset points", size=8)
    axes.set(xscale="log", yscale="log", xlabel="seconds to a ready cache", ylabel="bytes a token")
    axes.margins(0.08)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=90)


def run(setting: Setting) -> None:
    model = setting.models[0]
    profile: list[Word] = ["--profile", setting.profile(model, "lossy")]
    planes = read_planes(setting.workloads.document(model, 0))
    tokens, values = len(planes[0]), sum(plane.size for plane in planes)
    points = [ours(setting, "exact", f"level {n}", "--level", n, *profile) for n in (2, 6)]
    points += [ours(setting, "lossy", name, "--quality", name, *profile) for name in QUALITIES]
    points += [ours(setting, "model", f"level {n}", "--level", n, *profile) for n in (3, 6, 9)]
    points += [ours(setting, "tokens", f"level {n}", "--level", n) for n in (6, 9)]
    points += [rival := turboquant(setting, values), cold := prefill(setting)]
    rows = [["", "bytes a token", "times smaller than TurboQuant", "s", "over the prefill's time"]]
    rows[0].append("pack, s")
    for point in points:
        rows.append([f"{point.family}, {point.label}", f"{point.size / tokens:,.2f}"])
        rows[-1] += [f"{rival.size / point.size:,.1f}", f"{point.seconds:.2f}"]
        rows[-1].append(f"{point.seconds / cold.seconds:.3f}")
        rows[-1].append(f"{point.pack_seconds:.1f}" if point.pack_seconds else "")
    setting.report.text("![Bytes a token against the time to a ready cache](curve.png)")
    setting.report.table(f"{model.name}: {tokens:,} tokens of {values // tokens:,} values.", rows)
    plot(points, tokens, setting.report.folder / "curve.png")
