"""A Valkey server on 127.0.0.1, and LMCache processes that share chunks through it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import redis
from timing import ROOT


@contextlib.contextmanager
def valkey() -> Iterator[Any]:
    """A client of a new server."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["valkey-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            client = redis.Redis("127.0.0.1", port)
            client.port = port
            for _ in range(100):
                with contextlib.suppress(redis.ConnectionError):
                    client.ping()
                    break
                time.sleep(0.05)
            yield client
        finally:
            server.kill()


def connector(port: int) -> dict[str, Any]:
    plugin: dict[str, Any] = {
        "type": "native_plugin",
        "module_path": "kvtrie.lmcache",
        "class_name": "RedisConnector",
    }
    return plugin | {"adapter_params": {"url": f"redis://127.0.0.1:{port}"}}


def peer(job: str, adapters: list[dict[str, Any]], chunks: Path, rounds: int = 1) -> Any:
    """Runs lmcache_peer.py, and returns its result for each adapter."""
    script = Path(__file__).with_name("lmcache_peer.py")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build" / "python")}
    command = [sys.executable, str(script), job, json.dumps(adapters), str(chunks), str(rounds)]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
