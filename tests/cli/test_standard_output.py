"""`unpack -o -`, to each kind of stream."""

import os
import resource
import socket
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, flip, refused, run, slot, write

TO_STDOUT = ["unpack", "x.kvt", "a", "-o", "-", "-t", "1"]


def limit_memory():
    """Leaves less than a large session takes."""
    resource.setrlimit(resource.RLIMIT_DATA, (32 << 20, 32 << 20))


def pack(content):
    run("pack", "x.kvt", write("a", content), "--level", 1)
    return content


@pytest.fixture
def large():
    return pack(slot(2500, layers=4, width=1024))


def test_a_small_session_touches_no_disk(monkeypatch):
    content = pack(slot(3000))
    monkeypatch.setenv("TMPDIR", "missing")
    assert run(*TO_STDOUT).stdout == content


def test_a_large_session_passes_through_tmpdir_in_little_memory(large, monkeypatch):
    monkeypatch.setenv("TMPDIR", "scratch")
    assert "scratch" in refused(*TO_STDOUT, status=1, preexec_fn=limit_memory)
    os.mkdir("scratch")
    assert run(*TO_STDOUT, preexec_fn=limit_memory).stdout == large
    # The kernel cannot copy between files if the target is open for appending.
    with open("out", "ab") as out:
        run(*TO_STDOUT, stdout=out, preexec_fn=limit_memory)
    assert Path("out").read_bytes() == large and not os.listdir("scratch")


def test_an_empty_file_is_written_in_place(large, monkeypatch):
    monkeypatch.setenv("TMPDIR", "missing")
    with open("out", "wb", buffering=0) as out:
        run(*TO_STDOUT, stdout=out, preexec_fn=limit_memory)
        out.write(b"after")
    assert Path("out").read_bytes() == large + b"after"


def test_a_limit_on_the_size_of_files_does_not_bind_a_pipe():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    content = pack(slot(300))
    assert run(*TO_STDOUT, preexec_fn=limit).stdout == content


def test_a_file_keeps_what_was_written_before():
    content = pack(slot(300))
    with open("out", "wb") as out:
        run(*TO_STDOUT, stdout=out)
        run(*TO_STDOUT, stdout=out)
    assert Path("out").read_bytes() == content * 2


def test_a_damaged_session_leaves_no_output():
    pack(slot(3000))
    flip("x.kvt", os.path.getsize("x.kvt") * 3 // 4)
    assert run(*TO_STDOUT, status=3).stdout == b""
    with open("out", "wb") as out:
        run(*TO_STDOUT, stdout=out, status=3)
    assert Path("out").read_bytes() == b""


@pytest.mark.parametrize("kind", ["socket", "non-blocking pipe", "named pipe"])
def test_other_streams_get_every_byte(kind):
    content = pack(slot(3000, width=256))
    if kind == "named pipe":
        os.mkfifo("pipe")
        source, process = "pipe", subprocess.Popen([PROGRAM, "unpack", "x.kvt", "a", "-o", "pipe"])
    else:
        source, end = [s.detach() for s in socket.socketpair()] if kind == "socket" else os.pipe()
        os.set_blocking(end, kind == "socket")
        process = subprocess.Popen([PROGRAM, *TO_STDOUT], stdout=end)
        os.close(end)
    with process, open(source, "rb") as stream:
        assert stream.read() == content
    assert process.returncode == 0


def test_a_reader_that_leaves_early_is_an_error():
    pack(slot(3000, width=256))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([PROGRAM, *TO_STDOUT], **pipes) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert b"cannot write to standard output" in process.stderr.read()
    assert process.returncode == 1
