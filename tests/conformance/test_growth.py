"""format.md, "How the format grows": what this release does with a later one's additions,
and release 1.0 with this one's."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from decoding import by_product, by_reference
from generators.container import index_key
from generators.draft import Draft, shape, track
from generators.wire import counted, text, u, v
from harness import ROOT, ask, names, refused, run, write
from reference import Archive
from reference.elements import F8_E4M3
from reference.index import Table
from reference.slots import FP8_FEATURE
from vectors import VALID

LATER = b"from a later version"
RELEASE_1_0 = Path(os.environ.get("KVTRIE_PROGRAM_1_0", ROOT / "build" / "old" / "kvtrie"))


@pytest.fixture
def draft():
    """With a session of version 1.0, and a file to add to it."""
    write("more", b"more")
    made = Draft("growth")
    made.session(name=b"old", more_bytes=4)
    return made


@pytest.mark.parametrize("slot", [0, 4096])
@pytest.mark.parametrize(
    "field", [{"version": u(32, 2)}, {"features": u(32, 2**31)}], ids=["version", "feature"]
)
def test_a_version_or_a_feature_in_either_slot_leaves_the_archive_untouched(draft, field, slot):
    draft.commit()
    draft.commit(slots=(slot,), **field)
    before = write("x.kvt", draft.finish()).read_bytes()
    for verb, *words in (
        ["list"],
        ["pack", "more"],
        ["remove", "old"],
        ["compact"],
        ["repair", "-o", "y.kvt"],
    ):
        assert "upgrade" in refused(verb, "x.kvt", *words, status=4)
    assert Path("x.kvt").read_bytes() == before


@pytest.mark.parametrize("enumeration", ["codec", "coding"])
def test_a_new_value_costs_only_the_sessions_that_use_it(draft, enumeration):
    rows = track(draft.segment(edits={"coding": v(7)} if enumeration == "coding" else {}))
    draft.session(rows, name=b"new", edits={"codec": v(5)} if enumeration == "codec" else {})
    write("x.kvt", draft.finish())
    assert len(by_product("x.kvt", "old")) == 4
    run("pack", "x.kvt", "more")
    assert ask("verify", "x.kvt", status=3)["damaged"] == ["new"]
    before = Path("x.kvt").read_bytes()
    run("compact", "x.kvt", status=3)
    assert Path("x.kvt").read_bytes() == before
    run("repair", "x.kvt", "-o", "y.kvt")
    assert names("y.kvt") == ["more", "old"]


def test_a_feature_is_read_from_the_newer_slot(draft):
    """As after a crash between the two slots of the commit that first needs it."""
    draft.commit()
    draft.features = FP8_FEATURE
    draft.session(track(draft.segment([shape(F8_E4M3)])), name=b"new")
    draft.commit(slots=(4096,))
    write("x.kvt", draft.finish())
    assert by_product("x.kvt", "new") == by_reference("x.kvt")["new"]
    run("pack", "x.kvt", "more")
    assert by_reference("x.kvt").keys() == {"old", "new", "more"}


def test_a_new_kind_of_record_lasts_until_compaction(draft):
    draft.append(255, 1, LATER)
    write("x.kvt", draft.finish())
    run("pack", "x.kvt", "more")
    assert ask("verify", "x.kvt")["ok"] and LATER in Path("x.kvt").read_bytes()
    assert by_reference("x.kvt").keys() == {"old", "more"}
    run("compact", "x.kvt")
    assert LATER not in Path("x.kvt").read_bytes()


def test_rebuilding_passes_over_a_new_kind_of_record(draft):
    draft.append(255, 1, LATER)
    draft.session(name=b"after", more_bytes=4)
    draft.node_edits[""] = {"checksum": bytes(4)}
    result = ask("verify", write("x.kvt", draft.finish()), status=3)
    assert result["index_damaged"] and not result["records_lost"] and not result["damaged"]
    assert sorted(by_reference("x.kvt", salvage=True)) == names("x.kvt") == ["after", "old"]


def test_a_new_table_lasts_until_compaction(draft):
    draft.index[index_key(15, 1)] = LATER
    size = len(write("x.kvt", draft.finish()).read_bytes())
    run("pack", "x.kvt", "more")
    # The root is written anew, and holds the leaf.
    assert ask("verify", "x.kvt")["ok"] and LATER in Path("x.kvt").read_bytes()[size:]
    run("compact", "x.kvt")
    assert LATER not in Path("x.kvt").read_bytes()


def test_a_new_format_and_a_label_are_kept(draft):
    edits = {"format": text(LATER), "labels": counted([text(b"key") + text(b"value")])}
    draft.session(name=b"new", more_bytes=4, edits=edits)
    run("compact", write("x.kvt", draft.finish()))
    (session,) = ask("list", "x.kvt", "new")["sessions"]
    assert (session["format"], session["meta"]) == (LATER.decode(), {"key": "value"})


def ask_release_1_0(*words):
    done = subprocess.run([RELEASE_1_0, *words, "--json"], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def notes_in(path):
    return sorted(Archive(Path(path).read_bytes()).keys(Table.NOTES))


@pytest.mark.skipif(not RELEASE_1_0.exists(), reason="KVTRIE_PROGRAM_1_0 names no program")
@pytest.mark.parametrize("vector", [v for v in VALID if v.name.startswith("v1_6_")], ids=repr)
def test_release_1_0_keeps_notes_until_it_compacts(vector):
    shutil.copy(vector.path, "x.kvt")
    sessions, notes = by_reference("x.kvt"), notes_in("x.kvt")
    listed = ask_release_1_0("list", "x.kvt")["sessions"]
    assert {session["name"] for session in listed} == sessions.keys()
    assert ask_release_1_0("verify", "x.kvt")["ok"]

    ask_release_1_0("pack", "x.kvt", write("more", b"more"))
    sessions["more"] = b"more"
    assert notes_in("x.kvt") == notes != [] and ask("verify", "x.kvt")["ok"]
    assert ask("stats", "x.kvt")["requests"] == vector.entry.get("requests", 0)
    for session in vector.sessions:
        assert session.text is None or ask("show", "x.kvt", session.name)["text"] == session.text

    ask_release_1_0("compact", "x.kvt")
    assert notes_in("x.kvt") == [] and ask("verify", "x.kvt")["ok"]
    assert {name: by_product("x.kvt", name) for name in names("x.kvt")} == sessions
