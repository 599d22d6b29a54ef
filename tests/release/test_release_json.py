"""Each command's --json has the keys and types of release 1.0. json_shapes.py has the notation."""

import json
from pathlib import Path

import kvtrie
import pytest
from harness import STATES, ask, flip, kv, prose, run, slot, unpacked, write
from json_shapes import check, mismatches

TEXT = prose(2, 300)
MODEL = {"name": str, "fingerprint": str, "settings": str}
SESSION = {
    "name": str,
    "format": str,
    "codec": str,
    "needs_model": bool,
    "max_kl": (float, None),
    "tokens": (int, None),
    "source_bytes": int,
    "model": (MODEL, None),
    "rotation": (bool, None),
    "kv_heads": (int, None),
    "origin": str,
    "modified_ns": int,
    "meta": dict,
}
STORED = SESSION | {"shared_tokens": int}
LOSSY = {"codec": "lossy", "max_kl": float}
PREFILL = {
    "restored_tokens": int,
    "prefilled_tokens": int,
    "restore_seconds": float,
    "prefill_seconds": float,
}
RESUME = PREFILL | {"text": str, "generated": [int], "restored_from": str, "recomputed": bool}
UNPACKED = {"name": str, "path": str, "source_bytes": int, "recomputed": bool}
UNPACK = {"sessions": [UNPACKED], "damaged": list, "without_model": list}
VERIFY = {
    "ok": bool,
    "damaged": list,
    "without_model": list,
    "sessions_checked": int,
    "fidelity": list,
    "index_damaged": bool,
    "records_lost": bool,
}
FIDELITY = {
    "name": str,
    "reference": str,
    "tokens": int,
    "mean_kl": float,
    "p99_kl": float,
    "top1_agreement": float,
    "perplexity": float,
    "reference_perplexity": float,
}
COMPACT = {
    "evicted": list,
    "moved": list,
    "sessions_kept": int,
    "bytes_before": int,
    "archive_bytes": int,
    "free_bytes_needed": int,
    "dry_run": bool,
}
TRAIN = {
    "profile_bytes": int,
    "tokens": int,
    "lossy": bool,
    "prefill_seconds": float,
    "seconds": float,
}
EDGE = {
    "parent": (int, None),
    "tokens": int,
    "bytes": int,
    "lossy": bool,
    "prefix_bits": (float, None),
    "sessions": ([str], []),
}
BYTES = {
    "rows": int,
    "tokens": int,
    "states": int,
    "opaque": int,
    "profiles": int,
    "records": int,
    "lossy_rows": int,
    "refinements": int,
    "modelled_rows": int,
    "reclaimable": int,
}
ARCHIVE = {
    "archive_bytes": int,
    "source_bytes": int,
    "profile_bytes": int,
    "format_version": int,
    "session_count": int,
    "lossy_session_count": int,
    "tokens": int,
    "stored_tokens": int,
    "bytes": BYTES,
    "trie": [EDGE],
    "damaged": list,
}
SECTION = {"cells": int, "positions": str, "layers": int}
ATTENTION = SECTION | {"kind": "attention", "k": str, "v": str}
LLAMA_ATTENTION = ATTENTION | {
    "streams": int,
    "v_transposed": bool,
    "cell_extra_bytes": int,
    "rotation": ([int], None),
}
RECURRENT = SECTION | {"kind": "recurrent", "states": str}
LLAMA_STATE = {
    "format": "ggsq",
    "version": int,
    "tokens": int,
    "source_bytes": int,
    "sections": [LLAMA_ATTENTION],
    "media": int,
    "checkpoints": int,
    "draft": bool,
    "tail_bytes": int,
}
PROFILE = {
    "format": "profile",
    "model": (str, None),
    "profile_bytes": int,
    "tokens": int,
    "predictors": [
        {"level": int, "planes": int, "sliding": bool, "multiply_adds": int, "bytes": int}
    ],
    "lossy_bytes": int,
    "calibration": list,
}


def report_of(session):
    """Returns the shape of what pack prints when it stores sessions with these keys."""
    return {"sessions": [STORED | session], "bytes_added": int, "profile_bytes": int}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", "--layers", "2")


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """Returns a profile that the lossy codec can use, and what train printed."""
    folder = tmp_path_factory.mktemp("profile")
    text = write(folder / "text", prose(1, 1390).encode())
    words = ["-o", folder / "p.kvp", "-m", model, text, "-c", 700, "--codec", "lossy", "-t", 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        return folder / "p.kvp", ask("train", *words)


@pytest.fixture
def archive():
    """Returns an archive of the slot files a and b, of which a is a prefix."""
    run("pack", "x.kvt", write("a", slot(100)), write("b", slot(200)))
    return "x.kvt"


def capture(model, name, text, *flags):
    return ask("capture", "x.kvt", "-m", model, "-t", 1, "--name", name, "-p", text, *flags)


def test_the_check_allows_additions_and_nothing_else():
    shape = {"items": [{"count": int}]}
    assert not mismatches({"items": [{"count": 1, "new": 2}], "new": 3}, shape)
    for items in [], [{}], [{"count": 1.5}], [{"count": True}], [{"count": 1}, {"count": None}]:
        assert mismatches({"items": items}, shape)


def test_version():
    check(ask("--version"), {"version": str, "format_version": int, "simd": str})


def test_pack_list_and_label():
    flags = ["--meta", "who=me", "--rotation", "on", "--kv-heads", 2]
    session = {"name": "a", "format": "ggsq", "codec": "exact", "origin": "imported"}
    session |= {"tokens": 100, "rotation": True, "kv_heads": 2, "meta": {"who": "me"}}
    session |= {"model": None, "max_kl": None, "needs_model": False}
    check(ask("pack", "x.kvt", write("a", slot(100)), *flags), report_of(session))
    check(ask("list", "x.kvt"), {"sessions": [SESSION | session], "damaged": list})
    labelled = SESSION | {"meta": {"who": "me", "why": "so"}}
    check(ask("label", "x.kvt", "a", "--meta", "why=so"), {"sessions": [labelled]})


def test_pack_reads_the_keys_of_a_manifest():
    ids = list(range(100))
    with kvtrie.open("x.kvt") as source:
        source.add("plain", kv(len(ids)))
    write("in/plain", unpacked("x.kvt", "plain"))
    write("in/ids.json", json.dumps(ids).encode())
    lines = {
        "a": {"file": "plain", "tokens": ids, "meta": {"who": "me"}},
        "b": {"path": "plain", "tokens": "ids.json", "labels": {"who": "me"}},
    }
    for name, line in lines.items():
        manifest = write("in/files.jsonl", json.dumps(line | {"name": name}).encode())
        session = {"name": name, "tokens": 100, "meta": {"who": "me"}}
        check(ask("pack", "y.kvt", "--manifest", manifest), report_of(session))
        with kvtrie.open("y.kvt") as packed:
            assert packed.tokens(name).tolist() == ids


def test_unpack_copy_compact_and_remove(archive):
    check(ask("unpack", archive, "-o", "out"), UNPACK)
    check(ask("copy", archive, "a", "-o", "y.kvt"), {"sessions": [SESSION], "archive_bytes": int})
    smaller = ["--max-size", Path(archive).stat().st_size * 3 // 4, "--pin", "a"]
    plan = COMPACT | {"evicted": ["b"], "dry_run": True}
    check(ask("compact", archive, *smaller, "--dry-run"), plan)
    check(ask("remove", archive, "b"), {"removed": ["b"]})
    check(ask("compact", archive), COMPACT | {"sessions_kept": 1, "dry_run": False})


def test_verify_unpack_and_repair_name_the_damaged(archive):
    check(ask("verify", archive), VERIFY | {"ok": True})
    check(ask("verify", archive, "--quick"), VERIFY | {"ok": True})
    sound_bytes = Path(archive).stat().st_size
    run("pack", archive, write("c", slot(200, seed=1)))
    flip(archive, (sound_bytes + Path(archive).stat().st_size) // 2)
    damaged = {"damaged": ["c"]}
    check(ask("verify", archive, status=3), VERIFY | damaged | {"ok": False})
    check(ask("unpack", archive, "-o", "out", status=3), UNPACK | damaged)
    repaired = {"saved": [("a", "b")], "archive_bytes": int} | damaged
    check(ask("repair", archive, "-o", "y.kvt"), repaired)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("b9222-llama.slot", {}),
        ("b9222-llama.session", {"format": "ggsn"}),
        ("b9222-mamba.slot", {"sections": [RECURRENT]}),
        ("v0.9-llama-q8_0.slot", {"sections": [LLAMA_ATTENTION | {"rotation": [int]}]}),
    ],
)
def test_inspect_a_file_of_llama_cpp(name, keys):
    check(ask("inspect", STATES / name), LLAMA_STATE | keys)


@pytest.mark.parametrize("kind", ["safetensors", "hdf5"])
def test_inspect_and_pack_plain_tensors(archive, kind):
    run("unpack", archive, "a", "--as", kind, "-o", "plain")
    sections = [ATTENTION | {"heads": int}]
    shape = {"format": kind, "tokens": int, "source_bytes": int, "sections": sections}
    check(ask("inspect", "plain"), shape)
    check(ask("pack", archive, "plain"), report_of({"format": kind}))


def test_inspect_and_pack_an_unknown_file():
    opaque = {"format": "opaque", "tokens": None, "source_bytes": int}
    check(ask("inspect", write("notes", TEXT.encode())), opaque | {"truncated": False})
    check(ask("inspect", write("cut", slot(100)[:-100])), opaque | {"truncated": True})
    check(ask("pack", "x.kvt", "notes"), report_of(opaque))


def test_capture_resume_and_inspect_an_archive(model):
    computed = {"origin": "computed", "model": MODEL, "tokens": int}
    check(capture(model, "a", TEXT), report_of(computed) | PREFILL)
    generate = ["-m", model, "-t", 1, "-n", 2, "--ignore-eos"]
    check(ask("resume", "x.kvt", "-p", "other", *generate), RESUME | {"restored_from": (str, None)})
    saved = {"restored_from": "a", "saved": STORED, "bytes_added": int}
    check(ask("resume", "x.kvt", "a", "-p", " and", "--save", "b", *generate), RESUME | saved)
    check(ask("inspect", "x.kvt"), ARCHIVE)
    check(ask("inspect", "x.kvt", "--html", "page.html"), ARCHIVE)
    nearest = [{"name": "b", "common_tokens": int, "prefix_bits": float}]
    check(ask("inspect", "x.kvt", "--nearest", "a"), {"name": "a", "nearest": nearest})


@pytest.mark.parametrize("codec", ["model", "tokens"])
def test_sessions_that_need_their_model(model, codec):
    session = {"codec": codec, "needs_model": True}
    check(capture(model, "a", TEXT[:60], "--codec", codec, "--level", 9), report_of(session))
    check(ask("verify", "x.kvt", status=5), VERIFY | {"without_model": ["a"]})
    missing = {"sessions": list, "without_model": ["a"]}
    check(ask("unpack", "x.kvt", "-o", "out", status=5), UNPACK | missing)
    written = {"sessions": [UNPACKED | {"recomputed": codec == "tokens"}]}
    check(ask("unpack", "x.kvt", "-o", "out", "-m", model, "-t", 1), UNPACK | written)


def test_compact_names_the_sessions_that_keep_only_their_tokens(model):
    capture(model, "a", TEXT)
    smaller = ["--max-size", Path("x.kvt").stat().st_size // 2, "--codec", "tokens"]
    check(ask("compact", "x.kvt", *smaller), COMPACT | {"moved": ["a"], "evicted": []})


def test_train_on_text_and_inspect_the_profile(trained):
    profile, report = trained
    check(report, TRAIN | {"lossy": True})
    calibration = [{"step_level": int, "mean_kl": float}]
    check(ask("inspect", profile), PROFILE | {"model": str, "calibration": calibration})


def test_train_on_caches_and_inspect_the_profile():
    check(ask("train", "-o", "p.kvp", write("a", slot(1200)), "-t", 1), TRAIN | {"lossy": False})
    check(ask("inspect", "p.kvp"), PROFILE | {"model": None})


def test_lossy_sessions_and_their_fidelity(model, trained):
    capture(model, "a", TEXT)
    original = write("a", unpacked("x.kvt", "a"))
    Path("x.kvt").unlink()
    lossy, running = ["--codec", "lossy", "--profile", trained[0]], ["-m", model, "-t", 1]
    measured = report_of(LOSSY | {"measured_kl": float})
    check(ask("pack", "x.kvt", original, *lossy, *running), measured)
    unmeasured = report_of(LOSSY | {"measured_kl": None})
    check(ask("pack", "y.kvt", original, *lossy, *running, "--no-measure"), unmeasured)
    for reference, flags in ("prefill", []), ("original", ["--against", original]):
        fidelity = [FIDELITY | {"reference": reference}]
        report = ask("verify", "x.kvt", "a", *running, "-p", TEXT[:40], *flags)
        check(report, VERIFY | {"fidelity": fidelity})
