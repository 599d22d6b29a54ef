"""Kills and concurrent processes. tests/packages runs these on the other systems too."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import STRESS, ask, names, run, slot, start, unpacked, write

KILLED = 1 if os.name == "nt" else -signal.SIGKILL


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
            assert process.wait() in (0, KILLED), process.stderr.read()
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
