"""What users install works outside the checkout. tests/packages has the wheel of a release."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT

CACHES = [ROOT / "samples" / "caches" / name for name in ("loans.slot", "loans-then-fines.slot")]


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


def check_resuming(program, model, *flags, **variables):
    words = ["-m", model, "--prompt", "Hello", "-n", "4", "--ignore-eos", *flags]
    assert call(program, "resume", "a.kvt", *words, **variables)


def test_pip_builds_the_module_and_the_command(tiny):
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
    call("venv/bin/pip", "install", f"git+file://{ROOT}")
    package = next(Path("venv").glob("lib/*/site-packages/kvtrie"))
    for binary in [
        package / "bin" / "kvtrie",
        *package.glob("_native*.so"),
        *package.glob("lib/kvtrie/*kvtrie*"),
    ]:
        assert ".pixi" not in call("ldd", binary)
    check_program("venv/bin/kvtrie")
    call("venv/bin/python", ROOT / "tests" / "packages" / "uses_module.py")
    server = ROOT / "build" / "lib" / "llama-server"
    check_resuming("venv/bin/kvtrie", tiny("llama"), "--server", server)


def test_an_installation_needs_no_checkout_and_another_project_links_its_library(tiny):
    call(ROOT / "run", "install", "a prefix")
    Path("a prefix").rename("prefix")
    for binary in [*Path("prefix").glob("lib/*.so"), *Path("prefix").glob("*/**/*kvtrie*")]:
        if binary.is_file() and binary.read_bytes().startswith(b"\x7fELF"):
            assert str(ROOT) not in call("ldd", binary)
    assert str(ROOT) not in call("ldd", "prefix/lib/kvtrie/llama-server")
    check_program("prefix/bin/kvtrie")
    check_resuming("prefix/bin/kvtrie", tiny("llama"))
    check_resuming("prefix/bin/kvtrie", tiny("llama"), KVTRIE_ENGINE="none")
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
