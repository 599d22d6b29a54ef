import functools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CURRENT_SERVER


def pytest_configure():
    # A script starts a background job with SIGINT ignored. Children inherit that, and kvtrie keeps
    # to it, so no test could interrupt one. A handler that does nothing is not inherited.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"current", "build"} & set(item.fixturenames):
            item.add_marker("current")


@pytest.fixture
def current():
    """A llama-server that writes ggsq 4."""
    if not CURRENT_SERVER:
        pytest.skip("NOT TESTED against a current llama-server; `./run test` builds one")
    return CURRENT_SERVER


@pytest.fixture(params=["9222", "current"])
def build(request):
    """Each llama-server in turn. The proxy's other tests run only with the current one."""
    return "llama-server" if request.param == "9222" else request.getfixturevalue("current")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(architecture, *flags) is the path of a model with random weights."""

    @functools.cache
    def make(architecture, *flags):
        path = tmp_path_factory.mktemp(architecture) / "model.gguf"
        script = Path(__file__).parent / "cli" / "tiny_gguf.py"
        subprocess.run([sys.executable, script, architecture, path, *flags], check=True)
        return path

    return make
