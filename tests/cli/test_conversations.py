"""Listing, showing, searching, copying and forgetting conversations, with no proxy."""

import json
import struct
import time
from pathlib import Path

import pytest
from harness import ask, cache, names, prose, refused, run, slot, unpacked, write
from remains import has_word
from serving import ARCHIVE, conversations

HOSTILE = "\x1b[2J</pre><script>alert(1)</script> café"


def chat(name, *questions):
    messages = [{"role": "system", "content": prose(0, 200)}]
    for question in questions:
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "Yes."},
        ]
    return {"name": name, "messages": messages}


@pytest.fixture
def model(tiny):
    model = tiny("llama", "--layers", "2")
    secret = ["What is my diagnosis?", f"It is xanthopsia. {prose(1, 700)}", "Is it bad?"]
    chats = [chat(f"private-{turns}", *secret[:turns]) for turns in (3, 1, 2)]
    chats += [chat("garden", "What is my best soil?"), chat("odd", HOSTILE)]
    write("chats.jsonl", "\n".join(map(json.dumps, chats)).encode())
    run("capture", ARCHIVE, "--model", model, "--file", "chats.jsonl")
    return model


def test_turns_are_listed_and_shown_as_one_conversation(model):
    listed = {one["title"]: one for one in conversations()}
    assert set(listed) == {"What is my diagnosis?", "What is my best soil?", HOSTILE}
    private = listed["What is my diagnosis?"]
    assert private["sessions"] == ["private-1", "private-2", "private-3"]
    assert private["turns"] == 3 and private["model"] == "tiny"
    assert abs(private["last_used_s"] - time.time()) < 600
    assert 1000 * private["tokens"] / 2 < private["stored_bytes"] < Path(ARCHIVE).stat().st_size

    for word in (private["id"], private["id"][:4], "private-3"):
        assert b"Is it bad?" in run("show", ARCHIVE, word).stdout
    assert "xanthopsia" not in ask("show", ARCHIVE, "private-1")["text"]
    assert HOSTILE in ask("show", ARCHIVE, "odd")["text"]
    for words in (["show", ARCHIVE, "odd"], ["list", ARCHIVE, "--conversations"]):
        printed = run(*words).stdout.decode()
        assert "\x1b" not in printed and "café" in printed
    assert "no conversation" in refused("show", ARCHIVE, "0000000", status=2)


def test_selectors_select_whole_conversations(model):
    def titles(*selectors):
        return [one["title"] for one in conversations(*selectors)]

    assert titles("--grep", "XANTHOPSIA") == ["What is my diagnosis?"]
    assert titles("--grep", "CAFÉ") == [HOSTILE]
    assert titles("--grep", " my\n best  soil") == ["What is my best soil?"]
    assert len(titles("--grep", "What is my", "--of-model", "model.gguf")) == 2
    assert (
        titles("--grep", "x.*a")
        == titles("--of-model", "tin")
        == titles("--older-than", "1h")
        == []
    )
    assert len(titles("--older-than", "0s", "--of-model", "tiny")) == 3
    assert len(ask("list", ARCHIVE, "--grep", "it bad")["sessions"]) == 3
    assert "7d" in refused("list", ARCHIVE, "--older-than", "7", status=2)

    run("copy", ARCHIVE, "--grep", "xanthopsia", "-o", "b.kvt")
    assert sorted(names("b.kvt")) == ["private-1", "private-2", "private-3"]
    (garden,) = conversations("--grep", "soil")
    run("copy", ARCHIVE, garden["id"], "--into", "c.kvt")
    assert "best soil" in ask("show", "c.kvt", garden["id"])["text"]
    assert "nothing was copied" in refused("copy", ARCHIVE, "--grep", "zz", "-o", "d.kvt", status=2)


def test_forget_does_nothing_unless_it_is_told_what(model):
    before = Path(ARCHIVE).read_bytes()
    for words in ([], ["--grep", ""], ["ffffffffffff"], ["--older-than", "0s", "--model", model]):
        refused("forget", ARCHIVE, *words, status=2)
    assert len(ask("forget", ARCHIVE, "--grep", "soil", "--dry-run")["conversations"]) == 1
    assert ask("forget", ARCHIVE, "--older-than", "7d")["conversations"] == []
    assert Path(ARCHIVE).read_bytes() == before
    refused("forget", "none.kvt", "--grep", "soil", status=1)
    assert not list(Path().glob("none.kvt*"))


@pytest.mark.parametrize("has_holes", [False, True])
def test_forget_erases_what_only_that_conversation_held(model, has_holes):
    if has_holes:
        run("capture", ARCHIVE, "--model", model, "--name", "x", "--prompt", prose(5, 300))
        run("remove", ARCHIVE, "x")
        run("compact", ARCHIVE, "--in-place")
    kept = {name: unpacked(ARCHIVE, name) for name in ("garden", "odd")}
    assert has_word(ARCHIVE, "diagnosis") and has_word(ARCHIVE, "xanthopsia")
    scratch = write(f"{ARCHIVE}.training.json", b"{}")
    report = ask("forget", ARCHIVE, "--grep", "xanthopsia")
    assert len(report["conversations"]) == 1 and report["bytes_freed"] > 400_000
    assert report["remains"] == [] and not scratch.exists()
    # The first of these lay in a segment whose start the chat on the garden needs.
    assert not has_word(ARCHIVE, "diagnosis")
    assert not has_word(ARCHIVE, "xanthopsia")
    assert b"private-" not in Path(ARCHIVE).read_bytes()
    assert {name: unpacked(ARCHIVE, name) for name in names(ARCHIVE)} == kept
    assert "best soil" in ask("show", ARCHIVE, "garden")["text"]


def test_text_that_cannot_be_searched_is_told_of_and_read_with_its_model(tiny):
    model = tiny("llama", "--layers", "2")
    run("pack", ARCHIVE, cache(model, "bare.bin", 1), write("opaque.bin", struct.pack("<Q", 7)))
    wanted = prose(1, 600)[100:130]
    assert "2 sessions could not be searched" in run("forget", ARCHIVE, "--grep", wanted).errors
    assert "--model" in refused("show", ARCHIVE, "bare.bin", status=2)
    assert "no list of tokens" in refused("show", ARCHIVE, "opaque.bin", status=4)
    assert wanted in ask("show", ARCHIVE, "bare.bin", "--model", model)["text"]
    assert len(conversations("--grep", wanted, "--model", model)) == 1
    run("label", ARCHIVE, "bare.bin", "--model", model)
    run("compact", ARCHIVE)
    assert wanted in ask("show", ARCHIVE, "bare.bin")["text"]


def test_the_vocabulary_is_stored_once_and_goes_with_the_models_last_session(tiny):
    model = tiny("llama", "--layers", "2")
    reports = [ask("pack", ARCHIVE, cache(model, f"{n}.bin", n), "--model", model) for n in (1, 2)]
    assert [report["vocabulary_bytes"] > 0 for report in reports] == [True, False]
    run("pack", ARCHIVE, write("other.bin", slot(20)))
    assert ask("inspect", ARCHIVE)["bytes"]["notes"] > 0
    run("forget", ARCHIVE, "--of-model", "tiny")
    run("compact", ARCHIVE)
    assert names(ARCHIVE) == ["other.bin"] and ask("inspect", ARCHIVE)["bytes"]["notes"] == 0


def test_the_page_has_the_text_as_text_unless_that_is_left_out(model):
    run("inspect", ARCHIVE, "--html", "page.html")
    page = Path("page.html").read_text()
    assert "What is my diagnosis?" in page and "café" in page and "<script" not in page
    run("inspect", ARCHIVE, "--html", "bare.html", "--no-text")
    assert "diagnosis" not in Path("bare.html").read_text()
