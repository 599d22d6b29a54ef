"""What the Python package does with a whole archive, beyond the scenarios of tests/front_ends."""

import os
import time
from pathlib import Path

import kvtrie
import numpy as np
import pytest
from harness import cache, kv, run, run_example, slot, write


@pytest.fixture
def archive():
    with kvtrie.open("a.kvt") as opened:
        for seed, name in enumerate("ab"):
            opened.add(name, kv(100, seed), tokens=np.arange(100) + seed)
        yield opened


def details(archive):
    return {session.name: session for session in archive.inspect().sessions}


def test_a_batch_keeps_the_mark_of_lossy_rows(archive):
    layers = [(keys[None], values[None]) for keys, values in kv(20, 5)]
    archive.add_batch(["c"], layers, tokens=[range(50, 70)], continues_lossy=True)
    assert details(archive)["c"].origin == "continued"
    assert archive.longest_prefix(range(50, 70), exact=True) is None


def test_only_reading_what_a_search_found_counts_as_a_use(archive):
    before = Path("a.kvt").read_bytes()
    archive.read("a")
    found = archive.longest_prefix(range(100))
    archive.read("b")
    assert Path("a.kvt").read_bytes() == before
    for _ in range(2):
        archive.read(found.name)
    archive.note_use("b")
    assert [session.uses for session in archive.inspect().sessions] == [1, 1]
    assert details(archive)["a"].last_used_s == pytest.approx(time.time(), abs=60)


def test_shared_bytes_are_no_sessions_own(archive):
    archive.add("longer", kv(120), tokens=range(120))
    found = details(archive)
    assert found["a"].own_bytes < 2000 < found["a"].stored_bytes < found["longer"].stored_bytes
    assert found["b"].own_bytes == found["b"].stored_bytes


def test_labels_are_set_and_removed(archive):
    archive.label("a", "b", labels={"user": "one", "n": 2}, model=kvtrie.Model.named("m"))
    (changed,) = archive.label("a", labels={"user": None})
    assert (changed.labels, changed.model_name) == ({"n": "2"}, "m")


def test_compacting_recodes_and_checking_takes_the_model(tiny):
    model = tiny("llama", "--layers", "2")
    with kvtrie.open("m.kvt") as archive:
        archive.add("m", cache(model, "m", 0, characters=60), model=model)
        assert archive.compact(codec="model", model=model, dry_run=True).sessions_kept == 1
        assert details(archive)["m"].codec == "exact"
        archive.compact("m", codec="model", model=model)
    with kvtrie.open("m.kvt") as archive:
        assert archive.check().without_model == ["m"]
        assert not archive.check()
        assert archive.check(quick=True).ok
        assert archive.verify(model=model) == []


def test_a_slot_is_converted_as_the_command_does_it(archive):
    archive.add("slot", write("slot", slot(40)))
    archive.convert("slot", "ours", format="ggsq3", streams=2, transpose_v=True, prefix=9)
    flags = ["--as", "ggsq3", "--streams", 2, "--transpose-v", "on", "--prefix", 9]
    run("unpack", "a.kvt", "slot", "-o", "theirs", *flags)
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()


def test_the_target_of_a_copy_may_be_open(archive):
    with kvtrie.open("b.kvt") as other:
        assert archive.copy_into(other, "b").names == ["b"]
        assert "b" in other
    with pytest.raises(kvtrie.InvalidArgumentError, match="is an archive"):
        archive.convert("a", "b.kvt", format="hdf5")


def test_the_librarys_warnings_are_pythons(archive):
    with pytest.warns(UserWarning, match=r"Archive\.copy_into"):
        kvtrie.open("b.kvt").add("whole", "a.kvt")
    with pytest.warns(UserWarning, match="never recorded"):
        assert archive.find_prefix(range(100), model=kvtrie.Model.named("m"), trust="any")


def test_an_archive_that_is_cut_short_is_read_with_a_warning(archive):
    write("cut.kvt", Path("a.kvt").read_bytes()[:-100])
    with pytest.warns(UserWarning, match=r"cut short.*Archive\.repair"):
        assert [session.name for session in kvtrie.open("cut.kvt").list()] == ["a"]


@pytest.mark.parametrize(
    "call",
    [
        lambda archive: archive.compact(max_bytes=-1),
        lambda archive: archive.compact(max_bytes="20G"),
        lambda archive: archive.compact(codec="zip"),
        lambda archive: archive.compact(quality="low"),
        lambda archive: archive.compact([], codec="tokens"),
        lambda archive: archive.copy("b.kvt", []),
        lambda archive: archive.label("a"),
        lambda archive: archive.label("a", origin="trusted"),
        lambda archive: archive.convert("a", "x", format="npz"),
        lambda archive: archive.convert("a", "a.kvt"),
        lambda archive: archive.find_prefix([1], trust="all"),
        lambda archive: archive.note_use("c"),
    ],
)
def test_a_bad_argument_changes_nothing(archive, call):
    before = Path("a.kvt").read_bytes()
    with pytest.raises(kvtrie.InvalidArgumentError):
        call(archive)
    assert Path("a.kvt").read_bytes() == before
    assert os.listdir() == ["a.kvt"]


def test_the_manuals_example_runs():
    kvtrie.open("chats.kvt").add("monday", kv(10))
    assert run_example("copy_into", kvtrie=kvtrie)["evicted"] == []
    assert kvtrie.open("backup.kvt").list()[0].labels == {"topic": "tides"}


def test_no_thread_outlives_a_call():
    before = len(os.listdir("/proc/self/task"))
    with kvtrie.open("a.kvt", threads=4) as archive:
        archive.add("big", kv(2000))
        deadline = time.monotonic() + 10
        while len(os.listdir("/proc/self/task")) > before:
            assert time.monotonic() < deadline
