"""Each situation ends with the exit status that it had in release 1.0."""

import fcntl
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, flip, run, slot, wait_until, write

# The fixture below describes the files that these commands name.
STATUSES = {
    0: ["list x.kvt", "pack x.kvt a", "verify x.kvt a --against a", "unpack x.kvt a -o b --force"],
    1: ["list missing.kvt", "pack x.kvt missing", "unpack x.kvt a -o missing/folder/a"],
    2: [
        "",
        "no-such-command",
        "list",
        "list x.kvt --no-such-flag",
        "pack x.kvt b --codec no-such-codec",
        "pack x.kvt b --name a",
        "unpack x.kvt no-such-session -o out",
        "unpack x.kvt a -o b",
    ],
    3: ["list b", "pack x.kvt empty", "verify damaged.kvt", "verify x.kvt a --against b"],
    4: ["unpack x.kvt a -o out --max-session-size 1K", "compact x.kvt --max-size 20K --pin a"],
}


@pytest.fixture
def files():
    """Writes the slot files a and b, an empty file, an archive of a, and a damaged copy of it."""
    write("b", slot(100, seed=1))
    write("empty", b"")
    run("pack", "x.kvt", write("a", slot(100)))
    content = Path("x.kvt").read_bytes()
    flip(write("damaged.kvt", content), len(content) // 2)


@pytest.mark.parametrize(
    ("status", "line"), [(status, line) for status, lines in STATUSES.items() for line in lines]
)
def test_status(files, status, line):
    result = run(*shlex.split(line), status=status)
    assert status == 0 or result.errors


def test_a_full_disk_is_status_1(files):
    with open("/dev/full", "wb") as full:
        run("unpack", "x.kvt", "a", "-o", "-", stdout=full, status=1)


def test_a_wrong_or_missing_model_is_status_5(tiny):
    model, other = tiny("llama", "--layers", "2"), tiny("llama", "--layers", "1")
    run("capture", "x.kvt", "-m", model, "--name", "a", "-p", "the tide rose", "--codec", "model")
    run("resume", "x.kvt", "a", "-m", other, "-n", 1, status=5)
    run("unpack", "x.kvt", "a", "-o", "out", status=5)
    run("pack", "x.kvt", write("b", slot(10, layers=5)), "-m", model, status=5)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_ends_by_its_signal(files, how):
    """A shell then reports 128 plus the signal's number, and a calling script stops too."""

    def waits_for_the_lock():
        lines = Path("/proc/locks").read_text().splitlines()
        return any("->" in line and str(process.pid) in line.split() for line in lines)

    with open("x.kvt") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        process = subprocess.Popen([PROGRAM, "remove", "x.kvt", "a"])
        wait_until(waits_for_the_lock, process)
        process.send_signal(how)
        assert process.wait(60) == -how
