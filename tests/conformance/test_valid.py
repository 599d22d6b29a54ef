"""Both decoders on the valid vectors."""

import functools
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from decoding import by_product, by_reference, gguf
from generators.draft import Draft
from harness import ask, run
from reference import Archive, Decoder, census
from reference.conventions import Cursor
from reference.elements import STORABLE, TYPES
from reference.ggml_types import WEIGHT_TYPES
from reference.index import Table
from reference.notes import read_serving_record, session_text
from reference.rebuilding import TABLES
from reference.records import RecordKind
from reference.segments import Coding
from reference.sessions import Codec
from vectors import FOLDER, INVALID, MANIFEST, PROFILE_FILES, VALID, make_model, sha256


def names(members):
    return {member.name.lower() for member in members}


BOTH = {False, True}
NUMBERS = names(TYPES[2:])
MODES = {
    "packed": {"as it is", "zstd"},
    "slots": {"equal", "one older", "one damaged"},
    "features": {0, 1, 2, 4, 8, 16, 20},
    "end": {"of the file", "before other bytes"},
    "record": set(RecordKind),
    "table": names(Table) | {"unknown"},
    "vocabulary": {"sound", "missing"},
    "serving record": {"sound", "missing"},
    "token's text": {"piece", "unknown", "medium", "none"},
    "format": {"ggsq", "ggsn", "safetensors", "hdf5", "opaque", "later", "f" * 32},
    "codec": names(Codec),
    "cut short": BOTH,
    "origin": {0, 1, 2, 3},
    "rotation": {0, 1, 2},
    "labels": BOTH,
    "surprisals": BOTH,
    "type": names(TYPES),
    "role": {0, 1, 2},
    "arrangement": {"by_row", "transposed", "by_head"},
    "sliding": BOTH,
    "cells": {"none", "in order", "shuffled"},
    "token list": {"none", "detached", "in the file"},
    "token word": BOTH,
    "batch of records": {"first", "later"},
    "array": names(kind for kind in TYPES if not kind.quantised),
    "chunk": {"one row", "rows"},
    "spans": {"one or none", "several"},
    "piece begins": {"at the first row", "inside"},
    "piece ends": {"at the last row", "inside"},
    "coding": names(Coding),
    "blocks": {"one", "several"},
    "base": {"from its first row", "from a later row"},
    "plain": NUMBERS | {"not predictable"},
    "paired": {"f16"},
    "quick": {"f16", "bf16", "q8_0"},
    "predicted": NUMBERS | {"not predictable"},
    "near_copy": NUMBERS | {"not predictable"},
    "profiled": NUMBERS,
    "copied row": {"predicted", "quick", "near_copy"},
    "profiled plane": {"transformed", "not transformed", "turned", "not turned"},
    "Student's table": set(range(-12, 8)),
    "escape": {"exact", "quick", "lossy", "quick lossy"},
    "predictor's role": {0, 1, 2, 3, 4},
    "lossy": names(STORABLE),
    "refinement": names(STORABLE),
    "lossy plane": {"transformed", "not transformed"},
    "lossy reference": {0, 1},
    "coded tiles": {"none", "some", "all"},
    "lossy raw bits": BOTH,
    "quick lossy raw bits": BOTH,
    "rounded weights": {"none", "some", "all"},
    "joint matrix": BOTH,
    "groups": {"one", "several"},
    "wide matrix": {"with inputs", "with none"},
    "state": {"exact", "from_base", "lossy"},
    "last matrix": {"whole", "shorter"},
    "coded bytes": {0, 1, 2},
    "vector's raw bytes": {0, 1, 2},
    "architecture": {"llama", "smollm3", "qwen2", "qwen3"},
    "settings": BOTH,
    "weight": {kind.name for kind in WEIGHT_TYPES.values()},
    "output": {"output", "token_embd"},
    "run": {"all layers", "some layers", "from the first row", "after other rows"},
    "modelled": names(STORABLE) | {"transformed"},
}


def noted(vector):
    """Its sessions' texts by name, and its serving record."""
    archive = Archive(vector.path.read_bytes())
    decoder = Decoder(archive, gguf(vector.model) if vector.needs_model else None)
    texts = {each.name.decode(): session_text(decoder, each) for each in archive.sessions()}
    return texts, read_serving_record(archive)


@functools.cache
def decoded(vector):
    """Its sessions, and the modes that the reference met in them and in the records."""
    census.met.clear()
    sessions = by_reference(vector.path, gguf(vector.model) if vector.needs_model else None)
    Archive(vector.path.read_bytes(), salvage=True)
    noted(vector)
    return sessions, set(census.met)


def test_the_vectors_are_those_that_were_frozen():
    files = [*FOLDER.glob("valid/*"), *FOLDER.glob("invalid/*")]
    listed = {vector.path: vector.entry["sha256"] for vector in VALID + PROFILE_FILES + INVALID}
    assert {path: sha256(path.read_bytes()) for path in files} == listed


@pytest.mark.parametrize("name", MANIFEST["models"])
def test_the_command_writes_the_model_that_was_frozen(name):
    subprocess.run([sys.executable, FOLDER / "tiny_model.py", name, "m.gguf"], check=True)
    assert sha256(Path("m.gguf").read_bytes()) == MANIFEST["models"][name]


@pytest.mark.parametrize("vector", VALID, ids=repr)
def test_the_reference_decodes_it(vector):
    sessions, _ = decoded(vector)
    assert sorted(sessions) == [session.name for session in vector.sessions]
    for session in vector.sessions:
        assert session.matches(sessions[session.name]), session.name


@pytest.mark.parametrize("vector", VALID, ids=repr)
def test_the_product_decodes_it(vector, tmp_path):
    words = vector.model_words(tmp_path)
    result = ask("verify", vector.path, "-t", 1, *(words if vector.needs_model else ()))
    assert result["ok"] and result["sessions_checked"] == len(vector.sessions)
    for session in vector.sessions:
        content = by_product(vector.path, session.name, words, session.is_tokens)
        assert session.matches(content), session.name


@pytest.mark.parametrize("vector", VALID, ids=repr)
def test_both_read_its_notes(vector):
    texts, record = noted(vector)
    requests = record and sum(totals.requests for _, totals in record.models.values())
    assert requests == vector.entry.get("requests")
    assert ask("stats", vector.path)["requests"] == (requests or 0)
    for session in vector.sessions:
        assert texts[session.name] == (session.text and session.text.encode())
        if session.text is not None:
            assert ask("show", vector.path, session.name)["text"] == session.text


@pytest.mark.parametrize("vector", VALID, ids=repr)
def test_rebuilding_gives_the_index_that_is_stored(vector):
    stored, rebuilt = (Archive(vector.path.read_bytes(), salvage) for salvage in (False, True))
    offsets = {key: value for key, value in stored.index.items() if key[0] in TABLES.values()}
    assert {key: Cursor(value).v() for key, value in rebuilt.index.items()} == {
        key: Cursor(value).v() for key, value in offsets.items()
    }
    assert not rebuilt.incomplete


@pytest.mark.parametrize("vector", PROFILE_FILES, ids=repr)
def test_both_read_a_profile_file(vector):
    key, predictors = by_reference(vector.path)
    assert f"{key:032x}" == vector.entry["profile_id"]
    assert len(predictors) == vector.entry["predictors"]
    exact = sum(isinstance(predictor, list) for predictor in predictors)
    assert len(ask("inspect", vector.path)["predictors"]) == exact > 0


def test_together_they_use_every_mode():
    met = defaultdict(set)
    for vector in VALID:
        for subject, mode in decoded(vector)[1]:
            met[subject].add(mode)
    assert met == MODES
    source = "".join(path.read_text() for path in Path(census.__file__).parent.glob("*.py"))
    assert set(re.findall(r'meet\("([^"]+)"', source)) <= MODES.keys()


def reference_command(*words):
    environment = os.environ | {"PYTHONPATH": str(FOLDER.parent)}
    command = [sys.executable, "-m", "reference", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_the_reference_as_a_command(tmp_path):
    (vector,) = [vector for vector in VALID if vector.name == "v1_0_model_rotated"]
    refusal = reference_command(vector.path, "out")
    assert refusal.returncode == 4 and "unsupported: model_other" in refusal.stderr
    model = make_model(vector.model, tmp_path)
    assert reference_command(vector.path, "out", "--model", model).returncode == 0
    assert all(s.matches(Path("out", s.name).read_bytes()) for s in vector.sessions)

    damaged = FOLDER / "invalid" / "node_checksum.kvt"
    assert reference_command(damaged, "saved").returncode == 3
    assert reference_command(damaged, "saved", "--salvage").returncode == 0
    assert Path("saved/a").read_bytes() == run("unpack", damaged, "a", "-o", "-").stdout


def test_the_command_passes_over_a_name_outside_its_folder():
    draft = Draft("outside")
    draft.session(name=b"../outside", more_bytes=4)
    draft.session(name=b"inside", more_bytes=4)
    Path("x.kvt").write_bytes(draft.finish())
    assert reference_command("x.kvt", "out").returncode == 1
    assert os.listdir("out") == ["inside"] and not Path("outside").exists()
