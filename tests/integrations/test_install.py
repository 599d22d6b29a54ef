"""What users install works outside the checkout. Each wheel takes minutes to build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT

CACHES = [ROOT / "samples" / "caches" / name for name in ("loans.slot", "loans-then-fines.slot")]
USES_MODULES = """
import numpy as np, kvtrie
rows = np.random.default_rng(0).standard_normal((2, 2, 2, 3000, 16)).astype("f2")
with kvtrie.open("b.kvt") as archive:
    archive.add("s", rows)
    archive.train("p.kvp")
    assert archive.add("h", "s.h5").format == "hdf5"
"""


def call(*words, **more):
    """With nothing of the tests' environment."""
    kept = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("CONDA", "PIXI", "PYTHON", "CMAKE", "XDG"))
    }
    kept["PATH"] = ":".join(p for p in kept["PATH"].split(":") if not p.startswith(str(ROOT)))
    return subprocess.check_output([*map(str, words)], env=kept | more, text=True)


def check_program(program):
    call(program, "pack", "a.kvt", *CACHES)
    call(program, "verify", "a.kvt")
    call(program, "unpack", "a.kvt", "-o", "out")
    assert all(Path("out", cache.name).read_bytes() == cache.read_bytes() for cache in CACHES)
    call(
        program, "unpack", "a.kvt", CACHES[0].name, "-o", "s.h5", "--as", "hdf5", "--kv-heads", "1"
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_gives_the_module_and_the_command(source, tiny):
    # The system's Python, if it will do, has the system's older libstdc++.
    own = shutil.which("python3", path="/usr/bin:/usr/local/bin")
    fits = (
        own
        and subprocess.run(
            [own, "-c", "import sys, ensurepip; sys.exit(sys.version_info < (3, 11))"]
        ).returncode
        == 0
    )
    call(own if fits else sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        call("venv/bin/pip", "wheel", "--no-deps", ROOT)
    call("venv/bin/pip", "install", next(Path().glob("*.whl"), f"git+file://{ROOT}"))
    package = next(Path("venv").glob("lib/*/site-packages/kvtrie"))
    for binary in [
        package / "bin" / "kvtrie",
        *package.glob("_native*.so"),
        *package.glob("lib/kvtrie/*kvtrie*"),
    ]:
        assert ".pixi" not in call("ldd", binary)
    check_program("venv/bin/kvtrie")
    call("venv/bin/python", "-c", USES_MODULES)
    engine = str(ROOT / "build" / "lib" / "libkvtrie_llama.so")
    words = [
        "venv/bin/kvtrie",
        "resume",
        "a.kvt",
        "-m",
        tiny("llama"),
        "--prompt",
        "Hello",
        "-n",
        "4",
        "--ignore-eos",
    ]
    assert call(*words, KVTRIE_ENGINE=engine)


def test_another_cmake_project_links_the_installed_library():
    call(ROOT / "run", "install", "prefix")
    check_program("prefix/bin/kvtrie")
    assert "_kvtrie" in Path("prefix/share/bash-completion/completions/kvtrie").read_text()
    shutil.copytree(ROOT / "samples" / "cpp", "project")
    tools = ROOT / ".pixi" / "envs" / "default" / "bin"
    flags = [
        f"-DCMAKE_PREFIX_PATH={Path('prefix').resolve()}",
        f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}",
    ]
    flags.append(
        f"-DCMAKE_CXX_COMPILER={shutil.which('g++') or tools / 'x86_64-conda-linux-gnu-g++'}"
    )
    call(tools / "cmake", "-S", "project", "-B", "built", "-G", "Ninja", *flags)
    call(tools / "cmake", "--build", "built")
    assert "loans-then-fines.slot has" in call("built/kvtrie_sample", "c.kvt", *CACHES)
