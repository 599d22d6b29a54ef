"""remove, copy, compact, repair and --remove-source."""

import os
import stat
from pathlib import Path

import pytest
from harness import ask, flip, names, refused, run, slot, unpacked, write

FILES = {"early": slot(200), "late": slot(400), "other": slot(400, 1), "third": slot(400, 2)}


@pytest.fixture
def archive():
    run("pack", "x.kvt", *(write(name, content) for name, content in FILES.items()))
    return Path("x.kvt")


def test_remove_is_all_or_none_and_compact_frees_the_space(archive):
    refused("remove", archive, "other", "missing", status=2)
    assert names(archive) == sorted(FILES)
    size = archive.stat().st_size
    run("remove", archive, "other", "early")
    assert ask("inspect", archive)["bytes"]["reclaimable"] > size / 4
    archive.chmod(0o640)
    os.symlink(archive, "link")
    assert "needs about" in run("compact", "link").errors
    assert os.path.islink("link") and stat.S_IMODE(archive.stat().st_mode) == 0o640
    assert archive.stat().st_size < size * 0.7 and b"other" not in archive.read_bytes()
    assert unpacked(archive, "late") == FILES["late"]


def test_copy_takes_those_sessions_and_nothing_else(archive):
    run("label", archive, "early", "--meta", "k=v")
    run("copy", archive, "early", "-o", "y.kvt")
    assert ask("list", "y.kvt")["sessions"] == ask("list", archive, "early")["sessions"]
    assert unpacked("y.kvt", "early") == FILES["early"]
    assert os.path.getsize("y.kvt") < len(FILES["early"])
    assert "--into" in refused("copy", archive, "late", "-o", "y.kvt", status=2)
    assert "itself" in refused("copy", archive, "late", "-o", archive, "--force", status=2)
    run("copy", archive, "late", "-o", "y.kvt", "--force")
    assert names("y.kvt") == ["late"]


def test_max_size_evicts_as_the_dry_run_said(archive):
    before = archive.read_bytes()
    flags = ["--max-size", "400kB", "--pin", "other"]
    plan = ask("compact", archive, *flags, "--dry-run")
    assert archive.read_bytes() == before
    assert plan["evicted"][0] == "early" and len(plan["evicted"]) == 2
    assert ask("compact", archive, *flags)["evicted"] == plan["evicted"]
    assert archive.stat().st_size <= 400_000 and "other" in names(archive)
    assert abs(archive.stat().st_size / plan["archive_bytes"] - 1) < 0.02
    assert ask("compact", archive, "--max-size", archive.stat().st_size)["evicted"] == []


def test_a_size_that_cannot_be_met_evicts_nothing(archive):
    before = archive.read_bytes()
    assert "pinned" in refused("compact", archive, "--max-size", "50K", "--pin", "late", status=4)
    refused("compact", archive, "--max-size", "lots", status=2)
    refused("compact", archive, "--max-size", "50K", "--pin", "typo", status=2)
    assert archive.read_bytes() == before


def test_repair_saves_all_but_the_damaged(archive):
    flip(archive, 50_000)  # in rows that "early" and "late" share
    flip(archive, archive.stat().st_size - 90)  # in the index's root
    before = archive.read_bytes()
    verdict = ask("verify", archive, status=3)
    assert verdict["damaged"] == ["early", "late"] and verdict["index_damaged"]
    assert "'early', 'late' are damaged" in run("compact", archive, status=3).errors
    assert ask("repair", archive, "-o", "y.kvt")["damaged"] == ["early", "late"]
    assert archive.read_bytes() == before
    assert ask("verify", "y.kvt", "--against", ".")["ok"] and names("y.kvt") == ["other", "third"]


def test_a_cut_archive_is_read_with_a_warning_and_not_written(archive):
    run("pack", archive, write("last", slot(50, 3)))
    os.truncate(archive, archive.stat().st_size - 1000)
    assert "cut short" in run("list", archive).errors and names(archive) == sorted(FILES)
    assert unpacked(archive, "late") == FILES["late"]
    assert not ask("verify", archive, status=3)["ok"]
    assert "repair" in refused("pack", archive, "last", status=3)
    run("repair", archive, "-o", "y.kvt")
    run("pack", "y.kvt", "last")
    assert ask("verify", "y.kvt")["sessions_checked"] == 5


def test_remove_source_deletes_only_what_was_committed(archive):
    write("in/new", slot(30, 4))
    write("in/early", slot(30, 5))
    refused("pack", archive, "in", "--remove-source", status=2)
    assert len(os.listdir("in")) == 2
    run("pack", archive, "in", "--remove-source", "--replace")
    assert os.listdir("in") == [] and unpacked(archive, "new") == slot(30, 4)


def test_the_limit_on_a_session_is_named_and_can_be_raised(archive):
    words = ["unpack", archive, "late", "-o", "out", "--max-session-size"]
    assert "--max-session-size" in refused(*words, "100K", status=4)
    run(*words, "1M")
