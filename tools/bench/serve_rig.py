"""Tiny random models behind the current llama-server, alone or with `kvtrie serve`."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_tools import call, free_port
from report import Report
from timing import KVTRIE, ROOT, WORK, Word, describe_run

START_SECONDS = 120


@dataclass
class Running:
    port: int
    pid: int
    log: Path

    def counter(self, name: str) -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/metrics") as reply:
            (value,) = re.findall(rf"^kvtrie_{name}_total (.*)", reply.read().decode(), re.M)
        return float(value)

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


@dataclass
class TinyRig:
    folder: Path

    @property
    def archive(self) -> Path:
        return self.folder / "chats.kvt"

    def model(self, architecture: str, layers: int = 3, *flags: Word) -> Path:
        path = self.folder / f"{architecture}-{layers}.gguf"
        if not path.exists():
            script = ROOT / "tests" / "cli" / "tiny_gguf.py"
            words = [sys.executable, script, architecture, path, "--layers", layers, *flags]
            subprocess.run([str(word) for word in words], check=True)
        return path

    @contextlib.contextmanager
    def running(self, words: Sequence[Word], port: int) -> Iterator[Running]:
        path = self.folder / "server.log"
        with (
            path.open("w") as log,
            subprocess.Popen([*map(str, words)], stdout=log, stderr=log) as process,
        ):
            try:
                deadline = time.monotonic() + START_SECONDS
                while True:
                    with contextlib.suppress(urllib.error.URLError, ConnectionError):
                        call(port, "/health")
                        break
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(path.read_text())
                    time.sleep(0.02)
                yield Running(port, process.pid, path)
            finally:
                process.terminate()

    def alone(self, model: Path, *flags: Word) -> contextlib.AbstractContextManager[Running]:
        port = free_port()
        words: list[Word] = [os.environ["KVTRIE_CURRENT_SERVER"], "-m", model, "--port", port]
        return self.running([*words, "--offline", "-t", 1, *flags], port)

    def proxied(
        self, model: Path, *flags: Word, own: Sequence[Word] = ()
    ) -> contextlib.AbstractContextManager[Running]:
        """kvtrie starts the server, as it does by default."""
        port = free_port()
        words: list[Word] = [
            KVTRIE,
            "serve",
            self.archive,
            "--model",
            model,
            "--port",
            port,
            "-t",
            1,
        ]
        words += ["--server", os.environ["KVTRIE_CURRENT_SERVER"], *own]
        return self.running([*words, "--", "--offline", "-t", 1, *flags], port)


@contextlib.contextmanager
def tiny_rig() -> Iterator[TinyRig]:
    """Its folder is on the disk, since that is where archives lie."""
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK, prefix="serve-") as folder:
        yield TinyRig(Path(folder))


def run_alone(
    part: str, parser: argparse.ArgumentParser, run: Callable[[Report, argparse.Namespace], None]
) -> None:
    """Runs one part as a program, with none of the benchmark's other needs."""
    parser.add_argument("--write", action="store_true", help="put the tables in docs/results.md")
    args = parser.parse_args()
    if "KVTRIE_CURRENT_SERVER" not in os.environ:
        parser.error("set KVTRIE_CURRENT_SERVER to what tools/bench/native_server.sh prints")
    page = (ROOT / "docs" / "results.md").read_text().splitlines()
    parts = [line.removeprefix("## ") for line in page if line.startswith("## ")]
    if part not in parts:
        parts.insert(parts.index("lossy"), part)
    report = Report(ROOT / "docs", describe_run(), parts)
    report.begin_part(part)
    run(report, args)
    if args.write:
        report.close_part(part)
