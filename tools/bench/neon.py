"""How many instructions AArch64 takes to decode a value. qemu can count them, but not time them."""

import dataclasses
import subprocess
from pathlib import Path

from setting import Setting
from timing import KVTRIE, ROOT, Word, ask

HOST = ROOT / "tests" / "conformance" / "aarch64" / ".pixi" / "envs" / "host"
REPEAT = ROOT / "build" / "matrix" / "aarch64" / "bin" / "kvtrie_repeat"
COUNTER = KVTRIE.parents[1] / "lib" / "libkvtrie_instruction_counter.so"
CPUS = {"neoverse-n1": "with the dot product", "cortex-a72": "without it"}
TOKENS = 512


def instructions(archive: Path, cpu: str, times: int) -> int:
    words: list[Word] = [HOST / "bin" / "qemu-execve-aarch64", "-cpu", cpu, "-plugin", COUNTER]
    words += ["-L", HOST / "aarch64-conda-linux-gnu" / "sysroot", REPEAT, archive, "a", times]
    return int(subprocess.run([*map(str, words)], check=True, capture_output=True).stderr)


def run(setting: Setting) -> None:
    if not REPEAT.exists():
        raise RuntimeError("this part needs the programs that `./run matrix` builds")
    model = setting.models[0]
    cache = setting.workloads.document(dataclasses.replace(model, tokens=TOKENS), 0)
    values = cache.stat().st_size / 2
    ways: dict[str, list[Word]] = {
        "level 6, no profile": [],
        "level 7, no profile": ["--level", 7],
        "level 6": ["--profile", setting.profile(model)],
        "lossy, high": ["--codec", "lossy", "--profile", setting.profile(model, "lossy")],
    }
    rows = [["", *(f"{cpu}, {note}" for cpu, note in CPUS.items())]]
    for number, (way, flags) in enumerate(ways.items()):
        archive = setting.scratch / f"{number}.kvt"
        ask("pack", archive, cache, "--name", "a", "--quiet", *flags)
        # A second decoding loads no profile.
        counts = [instructions(archive, cpu, 2) - instructions(archive, cpu, 1) for cpu in CPUS]
        rows.append([way, *(f"{count / values:.1f}" for count in counts)])
    setting.report.table(f"{model.name}, f16: instructions for each value, with all checks.", rows)
