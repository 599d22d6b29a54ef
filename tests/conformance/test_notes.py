"""format.md, "Notes": both decoders on bad notes, and what the writer keeps."""

import shutil
from pathlib import Path

import pytest
from decoding import by_product, by_reference
from generators.draft import Draft
from generators.notes import BAD_SERVING_RECORDS, chat, serving_record, vocabulary
from harness import ask, names, refused, run, write
from reference import Archive, Decoder
from reference.conventions import h128
from reference.index import Table
from reference.notes import SERVING_KEY, read_serving_record, session_text, vocabulary_key
from reference.records import HEADER_SIZE, RecordKind
from vectors import FOLDER

SOUND = FOLDER / "valid" / "v1_6_crafted_notes.kvt"
LOST = FOLDER / "valid" / "v1_6_crafted_lost_notes.kvt"
TEXT = "the tide ☂"


def opened(path, salvage=False):
    return Archive(Path(path).read_bytes(), salvage)


def text_by_reference(path, salvage=False):
    archive = opened(path, salvage)
    return session_text(Decoder(archive), archive.session(h128(b"a")))


@pytest.fixture
def draft():
    made = Draft("notes")
    chat(made, "a", 1)
    return made


def test_both_read_the_same_serving_record():
    record, stats = read_serving_record(opened(SOUND)), ask("stats", SOUND)
    counts = ("requests", "prompt_tokens", "reused_tokens", "restores", "restored_tokens")
    assert {model["name"]: [model[count] for count in counts] for model in stats["models"]} == {
        name.decode(): [getattr(totals, count) for count in counts]
        for name, totals in record.models.values()
    }
    assert [(m["count"], m["reason"], m["session"], m["position"]) for m in stats["misses"]] == [
        (m.requests, m.reason.decode(), m.session.decode(), m.position) for m in record.misses[::-1]
    ]


def test_a_bad_vocabulary_gives_no_text():
    for name in names(LOST):
        assert "lacks the vocabulary" in refused("show", LOST, name, status=2)


@pytest.mark.parametrize("fault", BAD_SERVING_RECORDS)
def test_a_malformed_serving_record_counts_as_missing(draft, fault):
    draft.append(RecordKind.NOTE, SERVING_KEY, BAD_SERVING_RECORDS[fault])
    write("x.kvt", draft.finish())
    assert read_serving_record(opened("x.kvt")) is None
    assert ask("stats", "x.kvt")["models"] == [] and ask("verify", "x.kvt")["ok"]


@pytest.mark.parametrize("words", [[], ["--in-place"]], ids=["anew", "in place"])
@pytest.mark.parametrize("byte", [0, HEADER_SIZE], ids=["header", "payload"])
def test_damaged_notes_cost_no_session(draft, byte, words):
    for key, payload in ((vocabulary_key(1), vocabulary()), (SERVING_KEY, serving_record())):
        draft.flip(draft.append(RecordKind.NOTE, key, payload) + byte)
    sessions = by_reference(write("x.kvt", draft.finish()))
    assert text_by_reference("x.kvt") is None and read_serving_record(opened("x.kvt")) is None
    assert ask("stats", "x.kvt")["models"] == [] and ask("verify", "x.kvt")["ok"]
    run("compact", "x.kvt", *words)
    assert by_reference("x.kvt") == sessions == {"a": by_product("x.kvt", "a")}


def test_rebuilding_finds_the_later_note(draft):
    for payload in (vocabulary([b"replaced"]), vocabulary()):
        draft.append(RecordKind.NOTE, vocabulary_key(1), payload)
    draft.node_edits[""] = {"checksum": bytes(4)}
    write("x.kvt", draft.finish())
    assert text_by_reference("x.kvt", salvage=True) == TEXT.encode()
    assert ask("show", "x.kvt", "a")["text"] == TEXT


@pytest.mark.parametrize(
    ("words", "others"),
    [
        (["compact", "x.kvt", "--in-place"], {SERVING_KEY, h128(b"later")}),
        (["compact", "x.kvt"], {SERVING_KEY}),
        (["repair", "x.kvt", "-o", "y.kvt"], set()),
        (["copy", "x.kvt", "-o", "y.kvt"], set()),
    ],
    ids=["in place", "compact", "repair", "copy"],
)
def test_the_writer_keeps_these_notes(words, others):
    shutil.copy(SOUND, "x.kvt")
    run("remove", "x.kvt", "no vocabulary")
    run(*words)
    result = "y.kvt" if "y.kvt" in words else "x.kvt"
    assert set(opened(result).keys(Table.NOTES)) == {vocabulary_key(1)} | others
    assert text_by_reference(result) == TEXT.encode()
