"""Restoring into a stock llama-server, beside a prefill by the same server."""

import os
import signal
import time
from pathlib import Path

from llama_tools import call, free_port, stock_server
from serve_rig import TinyRig
from setting import QUALITIES, Setting
from timing import KVTRIE, Job, Word, ask, pinned, removing, seconds


def archives_of(setting: Setting, cache: Path) -> dict[str, Path]:
    model = setting.models[0]
    exact, lossy = (setting.profile(model, codec) for codec in ("exact", "lossy"))
    ways: dict[str, list[Word]] = {"level 1": ["--level", 1], "level 6, no profile": []}
    ways |= {f"level {level}": ["--level", level, "--profile", exact] for level in (3, 6, 9)}
    for quality in QUALITIES:
        flags: list[Word] = ["--codec", "lossy", "--quality", quality, "--no-measure"]
        ways[f"lossy, {quality}"] = [*flags, "--profile", lossy]
    archives = {way: setting.scratch / f"{number}.kvt" for number, way in enumerate(ways)}
    for way, archive in archives.items():
        ask("pack", archive, cache, "--name", "a", "--model", model.path, "--quiet", *ways[way])
    return archives


def by_commands(archive: Path, port: int, slot: Path) -> float:
    unpacking = seconds(Job([KVTRIE, "unpack", archive, "a", "-o", slot], removing(slot)))
    start = time.perf_counter()
    call(port, "/slots/0?action=restore", {"filename": slot.name})
    return unpacking + time.perf_counter() - start


def by_proxy(archive: Path, upstream: int, folder: Path, prompt: list[int]) -> float:
    """A new proxy has no profile loaded, and compares the first rows with the server's own."""
    call(upstream, "/slots/0?action=erase", {"id": 0})
    port = free_port()
    words: list[Word] = [KVTRIE, "serve", archive, "--upstream", f"127.0.0.1:{upstream}"]
    words += ["--slot-dir", folder, "--port", port, "--trust", "any", "--save-idle", 600]
    with TinyRig(archive.parent).running(words, port) as proxy:
        reused = call(port, "/completion", {"prompt": prompt, "n_predict": 1})["timings"]["cache_n"]
        if reused < len(prompt) - 1:
            raise RuntimeError(f"{archive} was not restored: {proxy.log.read_text()}")
        taken = proxy.counter("restore_seconds")
        # It is killed, so that it saves nothing.
        os.kill(proxy.pid, signal.SIGKILL)
    return taken


def column(setting: Setting, cache: Path, archives: dict[str, Path], cores: int) -> dict[str, str]:
    folder = setting.scratch / f"slots-{cores}"
    folder.mkdir(mode=0o700)
    flags: list[Word] = ["-np", 1, "-t", cores, "--cache-ram", 0]
    program = os.environ["KVTRIE_CURRENT_SERVER"]
    with pinned(cores), stock_server(setting.models[0], folder, *flags, program=program) as port:
        text = {"content": cache.with_suffix(".txt").read_bytes().decode(), "add_special": True}
        prompt = call(port, "/tokenize", text | {"parse_special": False})["tokens"]
        request = {"prompt": prompt, "n_predict": 1, "cache_prompt": False}
        prefills = []
        times: dict[str, list[tuple[float, float]]] = {way: [] for way in archives}
        for _ in range(setting.rounds):
            prefills.append(call(port, "/completion", request)["timings"]["prompt_ms"] / 1000)
            for way, archive in archives.items():
                commands = by_commands(archive, port, folder / "slot")
                times[way].append((commands, by_proxy(archive, port, folder, prompt)))
    return {f"the prefill of {len(prompt):,} tokens, s": f"{min(prefills):.1f}"} | {
        way: "; ".join(f"{min(prefills) / min(each):.0f}" for each in zip(*pairs, strict=True))
        for way, pairs in times.items()
    }


def run(setting: Setting) -> None:
    cache = setting.workloads.document(setting.models[0], 0)
    archives = archives_of(setting, cache)
    setting.report.columns(
        f"{setting.models[0].name}: the prefill's time over the restore's. Two figures are for"
        " `unpack` with the server's restore route, and for the first restore of a new `serve`,"
        " by its own counter.",
        {
            name: column(setting, cache, archives, cores)
            for name, cores in (("one core", 1), ("two cores", 2))
        },
    )
