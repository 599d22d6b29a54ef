"""How many tokens of unrelated conversations `kvtrie serve --codec lossy` keeps under a limit."""

import os
import shutil
import statistics
from dataclasses import dataclass

from disk_watch import sizes_seen
from llama_tools import free_port, quantised, stock_server
from self_training import SelfTrained, chat, chat_texts, self_trained, wait_for
from serve_rig import TinyRig, tiny_rig
from setting import Setting
from timing import KVTRIE, Word, ask
from workloads import MEASURING_FILES, Workloads

LIMIT_PROFILES = 10
# The chats stop at this many times the tokens that the limit holds as slot files.
OFFERED = 21


@dataclass
class Bench:
    workloads: Workloads
    trained: SelfTrained
    rig: TinyRig
    proxy_flags: list[Word]

    def column(self, quality: str) -> dict[str, str]:
        """Each column begins with the archive in which the proxy has trained its profile."""
        archive, port = self.rig.archive, free_port()
        shutil.copyfile(self.trained.archive, archive)
        first = ask("list", archive)["sessions"][0]
        limit = LIMIT_PROFILES * self.trained.profile_bytes
        raw_tokens = limit * first["tokens"] / first["source_bytes"]
        words: list[Word] = [KVTRIE, "serve", archive, "--port", port, *self.proxy_flags]
        words += ["--codec", "lossy", "--quality", quality, "--max-size", limit]
        held_when_full: list[int] = []
        offered = held = 0
        with (
            self.rig.running(words, port) as proxy,
            sizes_seen(archive, proxy.pid, interval_seconds=0.2) as sizes,
        ):
            for count, text in enumerate(chat_texts(self.workloads, MEASURING_FILES[:2]), 1):
                timings = chat(proxy, text)
                offered += int(timings["prompt_n"] + timings["cache_n"])
                wait_for(proxy, lambda: proxy.counter("saves") >= count)  # noqa: B023
                held = sum(session["tokens"] for session in ask("list", archive)["sessions"])
                if proxy.counter("evicted_sessions"):
                    held_when_full.append(held)
                if offered > OFFERED * raw_tokens:
                    break
            evicted = proxy.counter("evicted_sessions")
        ask("verify", archive)
        times = statistics.mean(held_when_full or [held]) / raw_tokens
        return {
            "the limit, MB; tokens of slot files in it": f"{limit / 1e6:.0f}; {raw_tokens:,.0f}",
            "tokens sent; sessions evicted": f"{offered:,}; {evicted:.0f}",
            "**times those tokens that it holds**": f"{times:.1f}{'' if evicted else ', not full'}",
            "most disk allocated, share of the limit": f"{max(sizes) / limit:.1%}",
        }


def run(setting: Setting) -> None:
    """One server serves both columns, and its cache in RAM saves the second one's prefill."""
    model, qualities = quantised(setting.models[0], "Q4_K_M"), ["high", "medium"]
    workloads = setting.workloads.of(model)
    trained, program = self_trained(workloads, model), os.environ["KVTRIE_CURRENT_SERVER"]
    slots = setting.scratch  # in memory, as they are with a server that the proxy starts
    with (
        tiny_rig() as rig,
        stock_server(model, slots, "-np", 1, "--cache-ram", 8192, program=program) as port,
    ):
        flags: list[Word] = ["--upstream", f"http://127.0.0.1:{port}", "--slot-dir", slots]
        bench = Bench(
            workloads, trained, rig, [*flags, "--model", model.path, "--save-idle", "0.2"]
        )
        columns = [bench.column(quality) for quality in qualities]
    rows = ([row, *(cells[row] for cells in columns)] for row in columns[0])
    title = f"**{model.name}**, under a limit of {LIMIT_PROFILES} profiles."
    setting.report.table(title, [["", *qualities], *rows])
