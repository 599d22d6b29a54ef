"""What the benchmark needs of llama.cpp's programs: a server, a slot, and quantised weights."""

import contextlib
import dataclasses
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timing import ROOT, WORK, Word
from workloads import Model

PROGRAMS = ROOT / ".pixi" / "envs" / "default" / "bin"
SERVER = PROGRAMS / "llama-server"
START_SECONDS = 120


def quantised(model: Model, kind: str) -> Model:
    path = WORK / f"{model.path.stem}-{kind}.gguf"
    if not path.exists():
        draft = path.with_suffix(".draft")
        command = [str(word) for word in (PROGRAMS / "llama-quantize", model.path, draft, kind)]
        subprocess.run(command, check=True, capture_output=True)
        draft.rename(path)
    return dataclasses.replace(model, name=f"{model.name}-{kind}", path=path)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def call(port: int, route: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.loads(reply.read().decode(errors="replace"))


@contextlib.contextmanager
def stock_server(model: Model, folder: Path, *flags: Word, program: Word = SERVER) -> Iterator[int]:
    """Its port, once it answers."""
    port = free_port()
    words = [program, "-m", model.path, "--host", "127.0.0.1", "--port", port, "--offline"]
    words += ["-c", model.positions, "--slot-save-path", folder, *flags]
    with subprocess.Popen([str(word) for word in words], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(10 * START_SECONDS):
                with contextlib.suppress(urllib.error.URLError, ConnectionError):
                    call(port, "/health")
                    break
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def served_slot(model: Model, text: str, generated: int, path: Path) -> Path:
    """The slot that a stock llama-server saves after the text and so many tokens of its own."""
    if not path.exists():
        with stock_server(model, path.parent, "-np", 1) as port:
            request = {"prompt": text, "n_predict": generated, "seed": 1, "ignore_eos": True}
            call(port, "/completion", request)
            call(port, "/slots/0?action=save", {"filename": path.name})
    return path
