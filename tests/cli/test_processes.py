"""Real processes: signals, locks, and files past 32 bits."""

import fcntl
import os
import random
import resource
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
from harness import STRESS, names, run, slot, start, unpacked, write


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_waiting_for_lock(process):
    lines = Path("/proc/locks").read_text().splitlines()
    return any("->" in line and str(process.pid) in line.split() for line in lines)


def test_a_waiting_writer_follows_a_rename_and_can_be_interrupted():
    run("pack", "x.kvt", write("a", slot(9)))
    run("pack", "compacted.kvt", "a", "--name", "renamed")
    with open("x.kvt") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        patient = start("pack", "x.kvt", write("b", slot(9, 1)))
        impatient = start("remove", "x.kvt", "a")
        wait_until(lambda: is_waiting_for_lock(patient) and is_waiting_for_lock(impatient))
        assert names("x.kvt") == ["a"]  # readers do not wait
        impatient.send_signal(signal.SIGINT)
        assert impatient.wait() == -signal.SIGINT
        os.rename("compacted.kvt", "x.kvt")
    assert patient.wait() == 0 and names("x.kvt") == ["b", "renamed"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_writer_leaves_no_lock_and_a_whole_archive(stop, monkeypatch):
    run("pack", "x.kvt", write("a", slot(9)))
    before = Path("x.kvt").read_bytes()
    monkeypatch.setenv("KVTRIE_SIMD", "scalar")  # slow enough to be caught in the act
    process = start("pack", "x.kvt", write("big", slot(4000, 1, layers=8, width=512)), "-t", 1)
    wait_until(lambda: os.path.getsize("x.kvt") > len(before))
    process.send_signal(stop)
    assert process.wait() == -stop
    assert stop == signal.SIGKILL or Path("x.kvt").read_bytes() == before
    run("pack", "x.kvt", write("b", slot(9, 2)))
    assert names("x.kvt") == ["a", "b"] and os.path.getsize("x.kvt") < 3 * len(before)


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))


@pytest.mark.stress
@pytest.mark.skipif(not STRESS, reason="NOT RUN: needs 14 GB of disk; `./run stress` runs it")
def test_sizes_around_32_bits():
    for size in (2**31 - 1, 2**31 + 1, 2**32 + 1):
        with open("big", "wb") as file:
            while file.tell() < size:
                # The largest is noise throughout, so that the archive too passes 4 GiB.
                piece = random.Random(file.tell() if size > 2**32 else 0).randbytes(1 << 24)
                file.write(piece[: size - file.tell()])
        run("pack", "x.kvt", "big", "--replace", "-t", 2, preexec_fn=limit_memory)
        run("unpack", "x.kvt", "big", "-o", "out", "-t", 2, preexec_fn=limit_memory)
        subprocess.run(["cmp", "big", "out"], check=True)
        os.remove("out")
    os.remove("big")
    assert os.path.getsize("x.kvt") > 2**32
    run("pack", "x.kvt", write("after", slot(600)))
    run("compact", "x.kvt", "-t", 2, preexec_fn=limit_memory)
    assert unpacked("x.kvt", "after") == slot(600)
    os.remove("x.kvt")


def test_a_header_that_claims_billions_is_refused_in_little_memory():
    lies = [struct.pack("<4sII", b"qsgg", 2, 2**32 - 1), slot(0)[:-4] + struct.pack("<I", 2**24)]
    for lie in lies:
        result = run("pack", "x.kvt", write("f", lie), "--replace", preexec_fn=limit_memory)
        assert "opaque" in result.errors
