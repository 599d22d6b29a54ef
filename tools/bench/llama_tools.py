"""What the benchmark needs of conda-forge's llama.cpp programs: a slot, and quantised weights."""

import contextlib
import dataclasses
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from timing import ROOT, WORK
from workloads import Model

PROGRAMS = ROOT / ".pixi" / "envs" / "default" / "bin"
START_SECONDS = 120


def quantised(model: Model, kind: str) -> Model:
    path = WORK / f"{model.path.stem}-{kind}.gguf"
    if not path.exists():
        draft = path.with_suffix(".draft")
        command = [str(word) for word in (PROGRAMS / "llama-quantize", model.path, draft, kind)]
        subprocess.run(command, check=True, capture_output=True)
        draft.rename(path)
    return dataclasses.replace(model, name=f"{model.name}-{kind}", path=path)


def call(port: int, route: str, body: dict[str, Any] | None = None) -> None:
    data = json.dumps(body).encode() if body else None
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


def served_slot(model: Model, text: str, generated: int, path: Path) -> Path:
    """The slot that a stock llama-server saves after the text and so many tokens of its own."""
    if path.exists():
        return path
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [PROGRAMS / "llama-server", "-m", model.path, "--host", "127.0.0.1", "--port", port]
    words += ["-np", 1, "-c", model.positions, "--slot-save-path", path.parent, "--offline"]
    with subprocess.Popen([str(word) for word in words], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(10 * START_SECONDS):
                with contextlib.suppress(urllib.error.URLError, ConnectionError):
                    call(port, "/health")
                    break
                time.sleep(0.1)
            request = {"prompt": text, "n_predict": generated, "seed": 1, "ignore_eos": True}
            call(port, "/completion", request)
            call(port, "/slots/0?action=save", {"filename": path.name})
        finally:
            server.kill()
    return path
