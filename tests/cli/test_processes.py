"""Real processes: kills, signals, locks, and files past 32 bits."""

import fcntl
import os
import random
import resource
import signal
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import PROGRAM, STRESS, ask, names, run, slot, unpacked, write


def start(*words):
    return subprocess.Popen([PROGRAM, *map(str, words), "--quiet"], stderr=subprocess.PIPE)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_waiting_for_lock(process):
    lines = Path("/proc/locks").read_text().splitlines()
    return any("->" in line and str(process.pid) in line.split() for line in lines)


def contents(archive):
    return {s["name"]: (s["source_bytes"], s["meta"]) for s in ask("list", archive)["sessions"]}


@pytest.mark.stress
def test_kills_lose_no_acknowledged_commit():
    rng = random.Random(1)
    files = [write(f"in/{n}", slot(300 * (1 + n % 4), seed=n // 4, layers=6)) for n in range(12)]
    run("pack", "x.kvt", files[0], "--name", "0")
    state, kills, landed, longest_delay = contents("x.kvt"), 0, 0, 0.02
    while kills < (1000 if STRESS else 40):
        name, file, after = str(rng.randrange(5)), rng.choice(files), dict(state)
        action = rng.choice(["pack", "pack", "compact", "remove", "label"])
        if action == "compact":
            words = []
        elif action == "pack" or name not in state:
            action, words = "pack", [file, "--name", name, "--replace", "--meta", f"k={file.name}"]
            after[name] = (file.stat().st_size, {"k": file.name})
        elif action == "remove":
            words = [name]
            del after[name]
        else:
            words = [name, "--meta", f"k={kills}"]
            after[name] = (state[name][0], {"k": str(kills)})
        with start(action, "x.kvt", *words) as process:
            time.sleep(rng.uniform(0, longest_delay))
            process.kill()
            assert process.wait() in (0, -signal.SIGKILL), process.stderr.read()
        # The delay settles where half of the commands finish, on a machine of any speed.
        longest_delay *= 0.9 if process.returncode == 0 else 1.1
        kills += process.returncode != 0
        now = contents("x.kvt")
        assert now == after or (now == state and process.returncode != 0)
        landed += now != state
        state = now
        assert run("verify", "x.kvt").errors == ""
    run("compact", "x.kvt")
    assert landed > 0 and sorted(os.listdir()) == ["in", "x.kvt"]


@pytest.mark.stress
def test_writers_readers_and_a_compactor_at_once():
    rounds = 40 if STRESS else 3
    versions = [slot(100), slot(700)]
    for number, content in enumerate(versions):
        write(f"version{number}", content)

    def writer(number):
        for turn in range(rounds):
            run("pack", "x.kvt", write(f"w{number}-{turn}", slot(20 + turn, seed=number)))
            run("pack", "x.kvt", f"version{turn % 2}", "--name", "shared", "--replace")

    def reader(_):
        for _ in range(rounds):
            assert unpacked("x.kvt", "shared") in versions
            assert run("verify", "x.kvt").errors == ""

    def compactor(_):
        for _ in range(2 * rounds):
            run("compact", "x.kvt")

    run("pack", "x.kvt", "version0", "--name", "shared")
    with ThreadPoolExecutor(17) as pool:
        jobs = [pool.submit(job, n) for job in (writer, reader) for n in range(8)]
        for job in [*jobs, pool.submit(compactor, 0)]:
            job.result()
    written = [f"w{number}-{turn}" for number in range(8) for turn in range(rounds)]
    assert names("x.kvt") == sorted([*written, "shared"])
    run("verify", "x.kvt", *written, "--against", ".")


def test_writers_race_to_create_an_archive():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: run("pack", "x.kvt", write(str(n), slot(9, n))), range(8)))
    assert len(names("x.kvt")) == 8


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
