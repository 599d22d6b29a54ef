"""Locks and temporary files on NFS and SMB, as network_file_system.c imitates them."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PROGRAM, names, refused, run, slot, stock_server, unpacked, wait_until, write
from serving import proxy_for

WITH_LOCKS = ["nfs", "smb", "nobrl"]
# Release 1.0 locks with a plain flock. This holds one until its input ends, or exits with 1.
OLD_WRITER = """
import fcntl, sys
with open("x.kvt", "r+b") as file:
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="session")
def mock_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("mock") / "network_file_system.so"
    source = Path(__file__).with_name("network_file_system.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


@pytest.fixture
def mount(mock_library, monkeypatch):
    """Makes x.kvt, and returns a function that puts later processes on a mock file system."""
    run("pack", "x.kvt", write("a", slot(300)))
    write("b", slot(300, seed=1))

    def choose(kind):
        monkeypatch.setenv("LD_PRELOAD", str(mock_library))
        monkeypatch.setenv("MOCK_FS", kind)

    return choose


@contextlib.contextmanager
def started(*words, stop_at=""):
    environment = os.environ | {"MOCK_STOP": stop_at}
    with subprocess.Popen([PROGRAM, *words, "--quiet"], env=environment) as process:
        try:
            if stop_at:
                assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            yield process
        finally:
            process.kill()


def old_writer():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", OLD_WRITER], **pipes)


def has_a_waiter(path):
    lines = Path("/proc/locks").read_text().splitlines()
    return any("->" in line and f":{os.stat(path).st_ino} " in line for line in lines)


def temporary_files():
    return set(Path().glob(".kvtrie-*"))


@pytest.mark.parametrize("kind", WITH_LOCKS)
def test_every_writing_command_works(mount, kind):
    mount(kind)
    run("pack", "y.kvt", "b")
    run("copy", "x.kvt", "a", "-o", "y.kvt", "--force")
    assert names("y.kvt") == ["a"]
    run("pack", "x.kvt", "b")
    run("repair", "x.kvt", "-o", "y.kvt", "--force")
    assert names("y.kvt") == ["a", "b"]
    run("remove", "y.kvt", "a")
    run("compact", "y.kvt")
    run("unpack", "y.kvt", "b", "-o", "out")
    run("unpack", "y.kvt", "b", "-o", "out.h5", "--as", "hdf5")
    assert Path("out").read_bytes() == slot(300, seed=1) and not temporary_files()


@pytest.mark.parametrize("kind", WITH_LOCKS)
def test_a_writer_keeps_out_old_and_new_writers_but_no_reader(mount, kind):
    mount(kind)
    with started("pack", "x.kvt", "b", stop_at="sync") as first:
        assert unpacked("x.kvt", "a") == slot(300)
        with old_writer() as old:
            assert old.stdout.readline() == b""
        with started("remove", "x.kvt", "a") as second:
            wait_until(lambda: has_a_waiter("x.kvt"), second)
            assert names("x.kvt") == ["a"]
            first.send_signal(signal.SIGCONT)
            assert first.wait() == 0 and second.wait() == 0
    assert names("x.kvt") == ["b"]


@pytest.mark.parametrize("kind", WITH_LOCKS)
def test_a_writer_waits_for_an_old_one(mount, kind):
    mount(kind)
    with old_writer() as old:
        assert old.stdout.readline() == b"locked\n"
        if kind == "smb":
            assert "on SMB stops readers" in refused("list", "x.kvt", status=1)
        with started("pack", "x.kvt", "b") as writer:
            wait_until(lambda: has_a_waiter("x.kvt"), writer)
            old.stdin.close()
            assert writer.wait() == 0
    assert names("x.kvt") == ["a", "b"]


def test_without_locks_a_writer_says_so_and_a_reader_works(mount):
    mount("nolocks")
    for archive in ("x.kvt", "new.kvt"):
        assert "gives no locks" in refused("pack", archive, "b", status=1)
    run("unpack", "x.kvt", "a", "-o", "out")
    assert Path("out").read_bytes() == slot(300) and not temporary_files()


@pytest.mark.parametrize("kind", [*WITH_LOCKS, "nolocks"])
def test_a_sweep_takes_only_the_files_of_dead_processes(mount, kind):
    mount(kind)
    # Nothing shows whether the process of an old release's file, or another machine's, lives.
    others = {write(name, b"") for name in (".kvtrie-aB3dE9", ".kvtrie-0123456789abcdef-aB3dE9")}
    with started("unpack", "x.kvt", "a", "-o", "live", stop_at="rename") as live:
        kept = temporary_files()
        with started("unpack", "x.kvt", "a", "-o", "dead", stop_at="rename"):
            (dead,) = temporary_files() - kept
        assert dead.exists() and len(kept - others) == 1
        run("unpack", "x.kvt", "a", "-o", "next")
        assert temporary_files() == (kept | {dead} if kind == "nolocks" else kept)
        live.send_signal(signal.SIGCONT)
        assert live.wait() == 0
    assert Path("live").read_bytes() == slot(300)


@pytest.mark.parametrize("kind", ["nfs", "smb"])
def test_serve_sweeps_the_slot_files_of_a_dead_proxy(mount, kind, tiny):
    with stock_server(tiny("llama"), "slots") as server:
        stale = write("slots/kvtrie-serve-0123.slot", b"left by a kill")
        mount(kind)
        with proxy_for(server) as proxy:
            proxy.complete("the tide rose and fell over a grey stone wall", 3)
    assert not stale.exists() and len(names("a.kvt")) == 1
