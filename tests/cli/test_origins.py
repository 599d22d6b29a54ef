"""Doubts about rows outlast packing, and eviction knows which sessions can stand for others."""

from pathlib import Path

import kvtrie
import pytest
from harness import STATES, ask, cache, flip, names, run, slot, unpacked, write


def origins():
    return {session["name"]: session["origin"] for session in ask("list", "a.kvt")["sessions"]}


def pack_as(origin, name, content, *flags):
    run("pack", "a.kvt", write(name, content), *flags)
    run("label", "a.kvt", name, "--origin", origin)


def test_a_shifted_session_stays_so_under_another_name_and_in_its_next_turn():
    pack_as("shifted", "s", slot(100))
    run("pack", "a.kvt", "s", "--name", "copy")
    run("pack", "a.kvt", write("next", slot(120)), write("start", slot(50)))
    assert origins() == dict.fromkeys(["s", "copy", "next"], "shifted") | {"start": "imported"}


def test_a_shifted_session_clears_no_other_doubt():
    pack_as("continued", "c", slot(100))
    pack_as("shifted", "s", slot(110))
    run("pack", "a.kvt", write("start", slot(70)))
    assert origins()["start"] == "continued"


def test_a_doubt_outlasts_a_change_of_codec(tiny):
    model = tiny("llama", "--layers", "2")
    content = cache(model, "m", 0, characters=60).read_bytes()
    pack_as("continued", "m", content, "--codec", "model", "-m", model)
    run("pack", "a.kvt", "m", "--name", "exact", "-m", model)
    run("pack", "a.kvt", "m", "--replace")
    assert set(origins().values()) == {"continued"}


def test_a_next_turn_heals_old_damage():
    for turn in range(40):
        write(f"turns/{turn:02}", slot(100 + 40 * turn))
    run("pack", "a.kvt", "turns")
    flip("a.kvt", 28_000)
    run("verify", "a.kvt", status=3)
    run("pack", "a.kvt", write("next", slot(1700)))
    assert unpacked("a.kvt", "next") == slot(1700)


def plan():
    return run("compact", "a.kvt", "--max-size", "9K", "--dry-run").stdout.decode()


@pytest.mark.parametrize(("factors", "supersedes"), [("short", True), ("long", False)])
def test_only_equal_rope_factors_supersede(factors, supersedes):
    run("pack", "a.kvt", write("start", slot(300)), "--meta", "rope-factors=short")
    run("pack", "a.kvt", write("later", slot(600)), "--meta", f"rope-factors={factors}")
    assert ("superseded" in plan()) == supersedes


def test_states_of_unrecorded_models_do_not_supersede_each_other():
    state = (STATES / "b9222-mamba.slot").read_bytes()
    run("pack", "a.kvt", write("one", state), write("other", state[:-4] + b"\1\2\3\4"))
    assert "Would evict" in plan()
    assert "superseded" not in plan()


def test_the_uses_of_a_superseded_session_pass_to_its_successor():
    run("pack", "a.kvt", write("later", slot(600)), write("start", slot(300)))
    run("pack", "a.kvt", write("other", slot(300, 1)))
    kvtrie.open("a.kvt").note_use("start")
    run("compact", "a.kvt", "--max-size", Path("a.kvt").stat().st_size - 50_000)
    assert names("a.kvt") == ["later"]
    assert ask("inspect", "a.kvt")["sessions"][0]["uses"] == 1
