"""`copy --into`, `copy` with no names, and what `compact` says of a profile."""

import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, ask, cache, flip, names, prose, refused, run, slot, unpacked, write


def size(path):
    return Path(path).stat().st_size


def sessions(archive):
    return {session["name"]: session for session in ask("list", archive)["sessions"]}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    model, folder = tiny("llama", "--layers", "2"), tmp_path_factory.mktemp("profile")
    text = write(folder / "training.txt", prose(1, 1590).encode())
    run("train", "-o", folder / "p.kvp", "--model", model, text, "-c", 800, "--codec", "lossy")
    return model, folder / "p.kvp"


def test_exact_rows_are_shared_with_the_target():
    run("pack", "a.kvt", write("long", slot(1000)), write("other", slot(500, 1)), "--meta", "k=v")
    run("pack", "b.kvt", write("short", slot(900)))
    added = ask("copy", "a.kvt", "long", "--into", "b.kvt")["bytes_added"]
    assert added < 0.15 * size("long")
    assert names("b.kvt") == ["long", "short"]
    assert unpacked("b.kvt", "long") == slot(1000)
    assert sessions("b.kvt")["long"] == sessions("a.kvt")["long"]


def test_copying_again_adds_only_what_is_new_and_heals():
    run("pack", "a.kvt", write("one", slot(300)))
    run("copy", "a.kvt", "--into", "b.kvt")
    again = ask("copy", "a.kvt", "--into", "b.kvt")
    assert (again["bytes_added"], again["already_there"]) == (0, 1)
    write("one.ckpt", b"only the target has this")
    run("pack", "b.kvt", "one", "--meta", "own=yes")
    run("label", "b.kvt", "one", "--origin", "shifted")
    before = sessions("b.kvt")
    flip("b.kvt", 20_000)
    run("verify", "b.kvt", status=3)
    run("copy", "a.kvt", "--into", "b.kvt")
    run("verify", "b.kvt")
    assert sessions("b.kvt") == before


def test_origins_are_kept():
    run("pack", "a.kvt", write("start", slot(100)), write("later", slot(200)))
    run("label", "a.kvt", "later", "--origin", "continued")
    run("copy", "a.kvt", "--into", "b.kvt")
    assert sessions("b.kvt") == sessions("a.kvt")


def test_a_conflict_copies_nothing_unless_it_may_replace():
    write("x.ckpt", b"the old save's checkpoint")
    run("pack", "b.kvt", write("x", slot(50, 2)))
    Path("x.ckpt").unlink()
    run("pack", "a.kvt", write("w", slot(50)), write("x", slot(50, 1)))
    before = Path("b.kvt").read_bytes()
    assert "'x'" in refused("copy", "a.kvt", "--into", "b.kvt", status=2)
    assert Path("b.kvt").read_bytes() == before
    run("copy", "a.kvt", "--into", "b.kvt", "--replace")
    assert names("b.kvt") == ["w", "x"]
    assert unpacked("b.kvt", "x") == slot(50, 1)


def test_nothing_of_another_session_comes_along():
    run("pack", "a.kvt", write("private", slot(500)), write("start", slot(20)))
    run("copy", "a.kvt", "start", "--into", "b.kvt")
    assert size("b.kvt") < 2 * size("start") + 10_000


@pytest.mark.parametrize("codec", ["lossy", "model", "tokens"])
def test_coded_sessions_arrive_as_they_are(trained, codec):
    model, profile = trained
    flags = ["--codec", codec, "-m", model, "--no-measure"]
    flags += ["--profile", profile] if codec == "lossy" else []
    run("pack", "a.kvt", cache(model, "first", 2, characters=300), *flags)
    run("pack", "a.kvt", "first", "--name", "twin", *flags)
    run("pack", "b.kvt", write("own", slot(30)))
    run("copy", "a.kvt", "first", "--into", "b.kvt")
    assert ask("copy", "a.kvt", "twin", "--into", "b.kvt")["bytes_added"] < 3000
    assert sessions("b.kvt").items() >= sessions("a.kvt").items()
    for archive in "ab":
        run("unpack", f"{archive}.kvt", "twin", "-o", archive, "-m", model)
    assert Path("a").read_bytes() == Path("b").read_bytes()
    run("compact", "b.kvt")


@pytest.mark.parametrize(
    "words",
    [
        ["--into", "a.kvt"],
        ["--into", "b.kvt", "-o", "c.kvt"],
        [],
        ["--into", "b.kvt", "--force"],
        ["nameless", "--into", "b.kvt"],
    ],
)
def test_a_slip_writes_nothing(words):
    run("pack", "a.kvt", write("one", slot(30)))
    refused("copy", "a.kvt", *words, status=2)
    assert sorted(path.name for path in Path().iterdir()) == ["a.kvt", "one"]


def test_packing_an_archive_points_to_copying():
    run("pack", "other.kvt", write("one", slot(30)))
    assert "--into" in run("pack", "mine.kvt", "other.kvt").errors
    assert "--force" not in refused("copy", "other.kvt", "-o", "mine.kvt", status=2)


def test_a_backup_is_whole_while_sessions_are_added():
    for turn in range(40):
        write(f"in/{turn:02}", slot(100, turn))
    run("pack", "a.kvt", "in/00")
    script = f'for file in in/*; do "{PROGRAM}" pack a.kvt "$file" --quiet; done'
    with subprocess.Popen(["sh", "-c", script]) as writer:
        while writer.poll() is None:
            run("copy", "a.kvt", "-o", "backup.kvt", "--force")
            saved = names("backup.kvt")
            assert saved == [f"{turn:02}" for turn in range(len(saved))]
            run("verify", "backup.kvt", "--against", "in")


def test_a_backup_does_not_hide_lost_records():
    run("pack", "a.kvt", write("one", slot(30)))
    run("pack", "a.kvt", write("two", slot(30, 1)))
    write("a.kvt", Path("a.kvt").read_bytes()[:-100])
    assert "repair" in run("copy", "a.kvt", "-o", "b.kvt", status=3).errors
    assert not Path("b.kvt").exists()
    assert "more sessions may be lost" in run("repair", "a.kvt", "-o", "b.kvt").errors


def test_a_plan_counts_the_profile_and_warns_before_the_archive_grows(trained):
    model, profile = trained
    run("pack", "a.kvt", cache(model, "small", 2, characters=100), "-m", model)
    before = size("a.kvt")
    assert "may grow" in run("compact", "a.kvt", "--profile", profile, "--dry-run").errors
    planned = ask("compact", "a.kvt", "--profile", profile, "--dry-run")["archive_bytes"]
    assert "may grow" in run("compact", "a.kvt", "--profile", profile).errors
    assert 2 * before < size("a.kvt") == pytest.approx(planned, rel=0.1)
    assert "may grow" not in run("compact", "a.kvt", "--profile", profile, "--dry-run").errors


def test_a_profile_that_repays_itself_evicts_nothing(trained):
    model, profile = trained
    for seed in range(6):
        run("pack", "a.kvt", cache(model, f"s{seed}", seed, characters=1900), "-m", model)
    flags = ["--profile", profile, "--max-size", size("a.kvt") + 1000]
    assert ask("compact", "a.kvt", *flags)["evicted"] == []


def test_a_profile_that_does_not_repay_itself_costs_no_session(trained):
    model, profile = trained
    run("pack", "a.kvt", cache(model, "small", 2, characters=100), "-m", model)
    before = Path("a.kvt").read_bytes()
    flags = ["--profile", profile, "--max-size", 2 * len(before)]
    assert "do not repay" in run("compact", "a.kvt", *flags, status=4).errors
    assert Path("a.kvt").read_bytes() == before


def test_the_targets_labels_and_doubts_stay_unless_they_are_replaced():
    run("pack", "a.kvt", write("one", slot(30)), "--meta", "topic=source", "--meta", "new=yes")
    run("pack", "b.kvt", "one", "--meta", "topic=target")
    run("label", "b.kvt", "one", "--origin", "shifted")
    (copied,) = ask("copy", "a.kvt", "--into", "b.kvt")["sessions"]
    assert copied == sessions("b.kvt")["one"]
    assert (copied["meta"], copied["origin"]) == ({"topic": "target", "new": "yes"}, "shifted")
    (copied,) = ask("copy", "a.kvt", "--into", "b.kvt", "--replace")["sessions"]
    assert (copied["meta"], copied["origin"]) == ({"topic": "source", "new": "yes"}, "imported")
