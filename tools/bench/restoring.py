"""Restoring into the engine, beside a prefill by the same engine."""

from setting import QUALITIES, Setting
from timing import Word, ask


def run(setting: Setting) -> None:
    model = setting.models[0]
    cache = setting.workloads.document(model, 0)
    engine: list[Word] = ["--model", model.path]
    profile = setting.profile(model, "lossy")
    levels = (1, 2, 3, 6, 9)
    archives = [setting.scratch / f"{level}.kvt" for level in levels]
    for level, archive in zip(levels, archives, strict=True):
        archive.unlink(missing_ok=True)
        flags: list[Word] = ["--profile", profile] if level > 2 else []
        ask("pack", archive, cache, "--name", "a", "--level", level, *engine, *flags)
    ways = [f"level {level}" for level in levels]
    for quality in QUALITIES:
        archives.append(setting.scratch / f"{quality}.kvt")
        flags = ["--codec", "lossy", "--quality", quality, "--profile", profile]
        ask("pack", archives[-1], cache, "--name", "a", "--no-measure", "--quiet", *engine, *flags)
        ways.append(f"lossy, {quality}")
    cold = setting.scratch / "cold.kvt"
    prefills, restores = [], []
    for _ in range(setting.rounds):
        cold.unlink(missing_ok=True)
        prefills.append(
            ask("capture", cold, *engine, "--file", cache.with_suffix(".txt"), "--no-surprisal")
        )
        restores.append([ask("resume", archive, "a", *engine, "-n", 0) for archive in archives])
    prefill = min(result["prefill_seconds"] for result in prefills)
    rows = [["", "restore, s", "the prefill's time over it"]]
    for way, results in zip(ways, zip(*restores, strict=True), strict=True):
        best = min(result["restore_seconds"] for result in results)
        rows.append([way, f"{best:.3f}", f"{prefill / best:.0f}"])
    tokens = prefills[0]["prefilled_tokens"]
    setting.report.table(f"{model.name}: {tokens:,} tokens, prefilled in {prefill:.2f} s.", rows)
