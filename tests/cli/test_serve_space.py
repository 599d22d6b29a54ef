"""`kvtrie serve --max-size` keeps within the limit, and fills it with sessions."""

import contextlib
import fcntl
import http.client
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from disk_watch import sizes_seen
from harness import ask, names, run, slot, wait_until, write
from serving import (
    ARCHIVE,
    conversation,
    proxy_for,
    served,
    stock_server,
    supervising,
    warnings,
)

MIB = 1 << 20


def tokens(seed, count=100):
    return np.random.default_rng(seed).integers(35, 129, count).tolist()


def fill(proxy, seeds):
    for seed in seeds:
        proxy.complete(tokens(seed), 1)


def peak_of(proxy):
    return sizes_seen(Path(ARCHIVE), proxy.process.pid, interval_seconds=0.002)


@pytest.fixture
def no_holes(tmp_path):
    library, source = tmp_path.parent / "no_holes.so", Path(__file__).with_name("no_holes.c")
    subprocess.run(
        [os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", library], check=True
    )
    return ["env", f"LD_PRELOAD={library}"]


@pytest.mark.parametrize(("kind", "holes"), [("llama", True), ("qwen35", True), ("llama", False)])
def test_max_size_bounds_the_peak(tiny, request, kind, holes):
    limit = (10 if kind == "llama" else 6) * MIB
    before = [] if holes else request.getfixturevalue("no_holes")
    run("pack", ARCHIVE, write("mine", slot(100)))
    with stock_server(tiny(kind), "slots", "-np", "1") as server:
        with (
            proxy_for(server, "--max-size", limit, before=before) as proxy,
            peak_of(proxy) as sizes,
        ):
            for seed in range(1, 20):
                known = proxy.chat(conversation(seed, 2)).usage.prompt_tokens
            proxy.chat(conversation(20))
            proxy.wait_for_saves(19)
            assert proxy.chat(conversation(seed, 3)).reused >= known - 40
            assert proxy.counter("evicted_sessions") > 0
        assert not list(Path("slots").iterdir())
    assert limit * 0.7 < max(sizes) <= limit
    assert "mine" in names(ARCHIVE) and not warnings()
    assert ("compacted the archive" in Path("proxy.log").read_text()) == (not holes)
    run("verify", ARCHIVE)


def test_saves_that_queue_leave_room_for_the_copy_without_holes(tiny, no_holes):
    limit = 10 * MIB
    run("pack", ARCHIVE, write("mine", slot(100)))
    with (
        stock_server(tiny("llama"), "slots", "-np", "1") as server,
        proxy_for(server, "--max-size", limit, before=no_holes) as proxy,
        peak_of(proxy) as sizes,
    ):
        for seed in range(6):
            proxy.chat(conversation(seed, 2))
            proxy.wait_for_saves(seed)
        # The archive is nearly full, and while another writer has it, the slot files queue.
        with open(ARCHIVE, "rb") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            for seed in range(6, 10):
                proxy.chat(conversation(seed, 2))
        wait_until(lambda: "compacted the archive" in Path("proxy.log").read_text())
    assert max(sizes) <= limit
    # With no room for a copy, all five of the stored chats would have to go.
    assert int(re.search(r"evicted (\d+) of", Path("proxy.log").read_text())[1]) < 5
    run("verify", ARCHIVE)


def test_the_limit_is_filled_with_sessions_while_other_commands_read(tiny):
    limit, live = 8 * MIB, tokens(0)
    with supervising(tiny("llama"), "--max-size", limit, server_flags=["-np", "1"]) as proxy:
        proxy.complete(live, 1)
        for turn in range(1, 15):
            fill(proxy, range(10 * turn, 10 * turn + 10))
            live += tokens(1000 + turn, 10)
            assert proxy.complete(live, 1)["timings"]["cache_n"] >= len(live) - 11
            if turn > 5:
                run("verify", ARCHIVE, "-t", 1)
                run("copy", ARCHIVE, "-o", "copy.kvt", "--force", "-t", 1)
        written = proxy.counter("archive_written_bytes")
        assert written > 2 * limit and proxy.counter("housekeeping_written_bytes") < written / 6
    assert os.stat(ARCHIVE).st_blocks * 512 <= limit
    assert 0.8 * limit < ask("copy", ARCHIVE, "-o", "last.kvt")["archive_bytes"]
    assert not warnings()


def test_the_apparent_size_is_bounded_by_a_copy(tiny):
    run("pack", ARCHIVE, write("mine", slot(100)))
    run("pack", ARCHIVE, write("large", np.random.default_rng(1).bytes(70 * MIB)), "--level", 1)
    run("remove", ARCHIVE, "large")
    run("compact", ARCHIVE, "--in-place")
    with supervising(tiny("llama"), "--max-size", "1M"):
        wait_until(lambda: os.stat(ARCHIVE).st_size < MIB)
    assert names(ARCHIVE) == ["mine"] and not warnings()


@pytest.mark.parametrize("how", ["cancelled", "no counts", "too large"])
def test_a_slot_of_unknown_or_too_great_a_size_costs_no_session(tiny, how):
    flags = ["-np", "1", "-c", "32768"]
    with served(tiny("llama", "--layers", "1"), *flags, flags=["--max-size", "3M"]) as proxy:
        fill(proxy, range(12))
        if how == "cancelled":
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as link:
                link.request(
                    "POST", "/completion", json.dumps({"prompt": tokens(99), "ignore_eos": True})
                )
                wait_until(lambda: proxy.call("/slots")[0]["is_processing"])
        elif how == "no counts":
            proxy.complete(tokens(99), 1, response_fields=["content"])
        else:
            proxy.complete(tokens(99, 7000), 1)
        fill(proxy, [100])
    assert len(names(ARCHIVE)) == (13 if how == "too large" else 14)
    assert ["leaves no room" in line for line in warnings()] == (
        [True] if how == "too large" else []
    )


def test_packed_sessions_in_most_of_the_limit_do_not_stop_saving(tiny):
    run("pack", ARCHIVE, write("mine", np.random.default_rng(1).bytes(3 * MIB)))
    with supervising(tiny("llama"), "--max-size", "4M", server_flags=["-np", "1"]) as proxy:
        fill(proxy, range(15))
        proxy.wait_for_saves(14)
    assert "mine" in names(ARCHIVE) and len(names(ARCHIVE)) > 3 and not warnings()


def test_too_small_a_max_size_is_named(tiny):
    with stock_server(tiny("llama"), "slots") as server:
        with proxy_for(server, "--max-size", "100K") as proxy:
            assert proxy.chat(conversation(1)).text and proxy.chat(conversation(2)).text
            assert proxy.stop() == 1
        assert "--max-size leaves no room" in warnings()[0]


def test_a_slot_file_does_not_crowd_out_its_own_session(tiny):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("NOT TESTED: slot files in memory, for want of /dev/shm")
    with supervising(tiny("llama"), "--slot-dir", "slots", "--max-size", "900K") as proxy:
        proxy.complete(tokens(1, 150), 1)
    assert len(names(ARCHIVE)) == 1 and not warnings()


def test_saving_goes_on_when_the_archive_and_the_slot_folder_are_removed(tiny):
    Path("disk").mkdir()
    Path(ARCHIVE).symlink_to("disk/real.kvt")
    with supervising(tiny("llama"), "--save-idle", "0") as proxy:
        fill(proxy, [1])
        proxy.wait_for_saves(1)
        wait_until(lambda: not os.listdir(ARCHIVE + ".slots"))
        Path(ARCHIVE + ".slots").rmdir()
        Path("disk/real.kvt").unlink()
        fill(proxy, [2])
    (warning,) = warnings()
    assert "is gone" in warning and Path(ARCHIVE).is_symlink() and len(names("disk/real.kvt")) == 1


@pytest.mark.parametrize("is_named", [False, True])
def test_slot_files_lie_in_memory_unless_a_folder_is_named(tiny, is_named):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("NOT TESTED: slot files in memory, for want of /dev/shm")
    run("pack", ARCHIVE, write("mine", slot(100)))
    folder = Path("slots" if is_named else ARCHIVE + ".slots")
    flags = ["--save-idle", "0", *(["--slot-dir", folder] if is_named else [])]
    # While another writer has the archive, the file stays.
    with supervising(tiny("llama"), *flags) as proxy, open(ARCHIVE) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        fill(proxy, [1])
        wait_until(warnings)
        (file,) = (path.resolve() for path in folder.iterdir())
        assert (file.parent == Path("/dev/shm")) != is_named
        assert file.stat().st_mode & 0o777 == 0o600
    assert not file.exists() and len(names(ARCHIVE)) == 2
