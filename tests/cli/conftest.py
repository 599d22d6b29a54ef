import functools
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(architecture, *flags) is the path of a model with random weights."""

    @functools.cache
    def make(architecture, *flags):
        path = tmp_path_factory.mktemp(architecture) / "model.gguf"
        script = Path(__file__).with_name("tiny_gguf.py")
        subprocess.run([sys.executable, script, architecture, path, *flags], check=True)
        return path

    return make
