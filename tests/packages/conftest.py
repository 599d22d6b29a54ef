"""Runs each test with each package in dist/ that this machine can run, itself or by an emulator."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import harness
import pytest
from harness import ROOT

sys.path += [str(ROOT / "tests" / "conformance"), str(ROOT / "spec" / "vectors")]

SYSTEM = {"Darwin": "macos"}.get(platform.system(), platform.system().lower())
NATIVE = f"{SYSTEM}-{platform.machine().lower().replace('amd64', 'x86_64')}"
# The first word of each is a program, from the Debian package of the second entry.
EMULATORS = {
    "linux-aarch64": ("qemu-aarch64 -L /usr/aarch64-linux-gnu", "qemu-user libc6-arm64-cross"),
    "windows-x86_64": ("wine", "wine wine64"),
}
TARGETS = [NATIVE, *EMULATORS] if NATIVE == "linux-x86_64" else [NATIVE]


class Packages:
    def __init__(self, folder):
        self.folder = folder
        self.targets = TARGETS
        # Once in some thousands of runs, wine 8 cannot map its own data and starts no program. This
        # leaves on the one channel in which it says so.
        self.wine = {
            "WINEPREFIX": str(folder / "wine"),
            "WINEDEBUG": "-all,err+virtual",
            "LC_ALL": "C.UTF-8",
        }

    def file(self, target):
        found = sorted(ROOT.glob(f"dist/kvtrie-*-{target}.*"), key=os.path.getmtime)
        if not found:
            pytest.skip(f"NOT TESTED: `./run release {target}` has not been run")
        return found[-1]

    def tree(self, target):
        if not (self.folder / target).exists():
            options = {} if target.startswith("windows") else {"filter": "data"}
            shutil.unpack_archive(self.file(target), self.folder / target, **options)
        return next((self.folder / target).iterdir())

    def program(self, target):
        """Returns a program that takes kvtrie's arguments."""
        program = next(self.tree(target).glob("bin/kvtrie*"))
        if target == NATIVE:
            return program
        # qemu starts a child without itself, unless the kernel has been told of it.
        helper = self.tree(target) / "lib" / "kvtrie" / "kvtrie-hdf5"
        if helper.exists() and not helper.is_symlink():
            helper.symlink_to(self.emulated(target, helper.rename(helper.with_name("real-hdf5"))))
        return self.emulated(target, program)

    def hdf5_helper(self, target):
        """Call `program` first, which puts qemu before the helper."""
        helper = next(self.tree(target).glob("lib/kvtrie/kvtrie-hdf5*"))
        return helper if target == NATIVE or helper.is_symlink() else self.emulated(target, helper)

    def emulated(self, target, program):
        emulator, packages = EMULATORS[target]
        if not shutil.which(emulator.split()[0]):
            pytest.skip(f"NOT TESTED on {target}: apt-get install {packages}")
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.wine.items())
        if emulator == "wine" and not (self.folder / "wine").exists():
            (self.folder / "wine").mkdir()
            # One server then serves all the runs, and no run waits for it to start or end.
            self.control_wine("wineserver", "--persistent")
            self.control_wine("wineboot", "--init")
        script = self.folder / f"{target}-{program.stem}.sh"
        command = f'{settings} exec {emulator} {shlex.quote(str(program))} "$@"'
        script.write_text(f"#!/bin/sh\n{command}\n")
        script.chmod(0o755)
        return script

    def control_wine(self, *words):
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(words, env=os.environ | self.wine, timeout=300, **silent)


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    folder = Path(tmp_path_factory.mktemp("packages"), "a földer with 空白")
    folder.mkdir()
    found = Packages(folder)
    yield found
    if (folder / "wine").exists():
        found.control_wine("wineserver", "--kill")


@pytest.fixture
def use(packages, monkeypatch):
    """use(target) makes the harness run that package's program."""
    return lambda target: monkeypatch.setattr(harness, "PROGRAM", packages.program(target))


@pytest.fixture(params=TARGETS)
def target(request, use):
    use(request.param)
    return request.param
