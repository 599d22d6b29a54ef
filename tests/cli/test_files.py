"""pack, unpack, list, label, inspect and verify, as a user meets them."""

import json
import os
import pty
import re
import resource
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, ROOT, STATES, ask, flip, names, refused, run, slot, unpacked, write


@pytest.fixture
def archive():
    write("a.bin", slot(300))
    write("b.bin", slot(200, seed=1))
    run("pack", "x.kvt", "a.bin", "b.bin")
    return Path("x.kvt")


def test_real_files_come_back_parsed_with_their_times():
    shutil.copytree(STATES, "in/deeper", ignore=shutil.ignore_patterns("*.tsv"))
    os.utime("in/deeper/b9222-llama.slot", ns=(0, 1234567890123456789))
    packed = ask("pack", "x.kvt", "in")
    assert packed["bytes_added"] == os.path.getsize("x.kvt")
    assert stat.S_IMODE(os.stat("x.kvt").st_mode) == 0o600
    listed = ask("list", "x.kvt")["sessions"]
    assert {session["format"] for session in listed} == {"ggsq", "ggsn"}
    assert set(packed["sessions"][0]) == set(listed[0]) | {"shared_tokens"}
    run("unpack", "x.kvt", "-o", "out")
    for session in listed:
        original, copy = Path("in", session["name"]), Path("out", session["name"])
        assert copy.read_bytes() == original.read_bytes()
        assert copy.stat().st_mtime_ns == original.stat().st_mtime_ns
        assert ask("inspect", original)["tokens"] == session["tokens"]
    assert ask("verify", "x.kvt", "--against", "in")["ok"]
    totals = ask("inspect", "x.kvt")
    assert totals["source_bytes"] == sum(session["source_bytes"] for session in listed)
    assert (totals["archive_bytes"], totals["profile_bytes"]) == (packed["bytes_added"], 0)


def test_a_name_needs_replace_for_other_bytes(archive):
    before = archive.read_bytes()
    assert ask("pack", archive, "a.bin")["bytes_added"] == 0
    for other in (slot(301), slot(300, seed=2)):
        write("a.bin", other)
        assert "--replace" in refused("pack", archive, "a.bin", status=2)
        assert archive.read_bytes() == before
    run("pack", archive, "a.bin", "--replace")
    assert unpacked(archive, "a.bin") == other


def test_a_bad_input_stores_nothing(archive):
    before = archive.read_bytes()
    write("good", slot(9, seed=3))
    write("empty", b"")
    os.mkfifo("pipe")
    for name, status in (("missing", 1), ("empty", 3), ("pipe", 1), (archive, 2)):
        assert str(name) in refused("pack", archive, "good", name, status=status)
        assert archive.read_bytes() == before
    refused("pack", "new.kvt", "good", "missing", status=1)
    assert not Path("new.kvt").exists()


def test_unknown_truncated_and_empty_caches_are_kept():
    files = {"notes": b"just text", "cut": slot(50)[:-1], "no-tokens": slot(0)}
    errors = run("pack", "x.kvt", *(write(name, content) for name, content in files.items())).errors
    assert re.search("notes .* opaque", errors) and re.search("cut is a truncated", errors)
    listed = {s["name"]: (s["format"], s["tokens"]) for s in ask("list", "x.kvt")["sessions"]}
    assert listed == {"notes": ("opaque", None), "cut": ("opaque", None), "no-tokens": ("ggsq", 0)}
    assert all(unpacked("x.kvt", name) == content for name, content in files.items())


def test_a_foreign_file_is_not_taken_for_an_archive(archive):
    for content in (slot(300), b""):
        write("other", content)
        for words in (["pack", "other", "a.bin"], ["list", "other"], ["compact", "other"]):
            assert "other is not a kvtrie archive" in refused(*words, status=3)
        assert Path("other").read_bytes() == content


def test_a_full_disk_leaves_no_trace(archive):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    before = archive.read_bytes()
    write("big", slot(2000, seed=4))
    files = set(os.listdir())
    size = len(before) + 300_000
    assert "x.kvt" in refused("pack", archive, "big", status=1, preexec_fn=limit)
    size = 20_000
    refused("pack", "new.kvt", "big", status=1, preexec_fn=limit)
    refused("unpack", archive, "-o", "out", status=1, preexec_fn=limit)
    assert "free space" in refused("compact", archive, "-q", status=1, preexec_fn=limit)
    assert archive.read_bytes() == before and set(os.listdir()) == files
    run("pack", archive, "big")


def test_a_write_error_names_the_path(archive):
    assert "missing/a" in refused("unpack", archive, "a.bin", "-o", "missing/a", status=1)
    assert "/proc/a" in refused("unpack", archive, "a.bin", "-o", "/proc/a", status=1)
    assert "No space" in refused("unpack", archive, "a.bin", "-o", "/dev/full", status=1)
    with open("/dev/full", "wb") as full:
        for words in (["unpack", archive, "a.bin", "-o", "-"], ["list", archive]):
            assert "standard output" in refused(*words, status=1, stdout=full)


def test_unpack_overwrites_only_when_forced_and_never_the_archive(archive):
    write("out/a.bin", b"mine")
    assert "--force" in refused("unpack", archive, "-o", "out", status=2)
    assert os.listdir("out") == ["a.bin"] and Path("out/a.bin").read_bytes() == b"mine"
    run("unpack", archive, "a.bin", "-o", "out", "--force")
    assert Path("out/a.bin").read_bytes() == slot(300) and os.listdir("out") == ["a.bin"]
    os.symlink(archive, "alias")
    for output in (archive, "alias"):
        assert "archive itself" in refused("unpack", archive, "a.bin", "-o", output, "-f", status=2)
    assert "no session named 'c'" in refused("unpack", archive, "c", "-o", "c", status=2)


def test_a_large_session_streams_to_standard_output():
    content = slot(2100, layers=4, width=1024)
    run("pack", "x.kvt", write("big", content))
    assert len(content) > 32 << 20 and unpacked("x.kvt", "big") == content


def test_odd_names_stay_distinct_and_stay_text():
    odd = ["a/b", "a_b", "A/b", "sp ace", "back\\slash", "-dash", "é☃", "\x1b[31mred\n", "\udcff"]
    for number, name in enumerate(odd):
        run("pack", "x.kvt", write("f", slot(3, seed=number)), "--name", name)
    run("unpack", "x.kvt", "-o", "out")
    for number, name in enumerate(odd):
        assert Path("out", name).read_bytes() == slot(3, seed=number)
    for command in ("list", "inspect"):
        text = run(command, "x.kvt").stdout.decode()
        assert "\x1b" not in text and "\\x1b[31mred\\x0a" in text
    assert len(names("x.kvt")) == len(odd)

    run("pack", "x.kvt", "f", "--name", "n" * 300)
    assert unpacked("x.kvt", "n" * 300) == Path("f").read_bytes()
    assert "too long" in refused("unpack", "x.kvt", "-o", "again", status=4)
    assert "limit of 4096" in refused("pack", "x.kvt", "f", "--name", "n" * 5000, status=4)
    for name in ("../x", "/abs", "a//b", ""):
        refused("pack", "x.kvt", "f", "--name", name, status=2)
    twins = [write(f"{folder}/slot.bin", slot(3)) for folder in "12"]
    assert "both be named" in refused("pack", "x.kvt", *twins, "--replace", status=2)


def test_unpack_follows_no_link_out_of_its_folder():
    run("pack", "x.kvt", write("f", slot(3)), "--name", "sub/f")
    run("pack", "x.kvt", "f", "--name", "top")
    victim = write("outside/f", b"mine")
    os.mkdir("out")
    os.symlink("../outside", "out/sub")
    os.symlink("../outside/f", "out/top")
    assert "symbolic link" in refused("unpack", "x.kvt", "-o", "out", "--force", status=1)
    run("unpack", "x.kvt", "top", "-o", "out", "--force")
    assert victim.read_bytes() == b"mine" and not os.path.islink("out/top")


def test_a_sidecar_goes_where_its_slot_goes():
    write("s.bin.ckpt", b"checkpoints of a fork")
    run("pack", "x.kvt", write("s.bin", slot(9)))
    run("copy", "x.kvt", "s.bin", "-o", "y.kvt")
    run("unpack", "y.kvt", "s.bin", "-o", "t.bin")
    assert Path("t.bin.ckpt").read_bytes() == b"checkpoints of a fork"
    assert ask("remove", "y.kvt", "s.bin")["removed"] == ["s.bin", "s.bin.ckpt"]
    os.remove("s.bin.ckpt")
    run("pack", "x.kvt", write("s.bin", slot(10)), "--replace")
    assert names("x.kvt") == ["s.bin"]


def test_a_flipped_bit_is_named_and_heals(archive):
    flip(archive, 50_000)
    for flags in ([], ["--quick"]):
        verdict = ask("verify", archive, *flags, status=3)
        assert (verdict["ok"], verdict["damaged"]) == (False, ["a.bin"])
    assert ask("verify", archive, "b.bin")["ok"]
    assert "'a.bin' is damaged" in refused("unpack", archive, "-o", "out", status=3)
    assert os.listdir("out") == ["b.bin"]
    assert run("unpack", archive, "a.bin", "-o", "-", status=3).stdout == b""
    assert ask("pack", archive, "a.bin")["bytes_added"] > 0
    assert ask("verify", archive)["ok"]


def test_verify_against_notices_a_changed_original(archive):
    run("verify", archive, "--against", "a.bin")
    flip("a.bin", 100_000)
    assert ask("verify", archive, "--against", ".", status=3)["damaged"] == ["a.bin"]
    run("verify", archive, "b.bin", "--against", "a.bin", status=3)


def test_labels_and_the_model_can_be_set_later(archive, tiny):
    fitting = tiny("llama", "--layers", "2", "--kv-heads", "1")
    run("label", archive, "a.bin", "--model", fitting, "--meta", "user=ada", "--meta", "x=1")
    run("label", archive, "a.bin", "--meta", "x=")
    first, second = ask("list", archive)["sessions"]
    assert first["meta"] == {"user": "ada"} and first["model"]["name"] == "tiny"
    assert second["model"] is None
    assert "2 layers" in refused("label", archive, "b.bin", "--model", tiny("llama"), status=5)
    wider = tiny("llama", "--layers", "2")
    assert "64 values" in refused("pack", archive, "b.bin", "--model", wider, status=5)
    assert "not a GGUF" in refused("label", archive, "b.bin", "--model", "a.bin", status=4)


def test_the_weights_are_hashed_once_and_again_when_they_change(archive, tiny):
    shutil.copy(tiny("llama", "--layers", "2", "--kv-heads", "1"), "m.gguf")
    cache = Path(os.environ["XDG_CACHE_HOME"], "kvtrie", "fingerprints")
    entry = cache / "{0.st_dev:x}-{0.st_ino:x}".format(os.stat("m.gguf"))
    entry.unlink(missing_ok=True)

    def fingerprint():
        return ask("label", archive, "a.bin", "--model", "m.gguf")["sessions"][0]["model"]

    first = fingerprint()
    for _ in range(50):  # a file that has only just changed is not remembered
        if not entry.exists():
            fingerprint()
    written = entry.stat()
    assert fingerprint() == first and entry.stat().st_mtime_ns == written.st_mtime_ns
    times = os.stat("m.gguf")
    flip("m.gguf", -100)
    os.utime("m.gguf", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprint() != first


def test_inspect_draws_the_branches():
    for tokens in (100, 150):
        run("pack", "x.kvt", write(f"turn{tokens}", slot(tokens)))
    branch = bytearray(slot(150))
    branch[-128 * 30] ^= 1
    assert ask("pack", "x.kvt", write("edit", branch))["sessions"][0]["shared_tokens"] == 120
    drawing = re.sub(r", [\d.]+ k?B", "", run("inspect", "x.kvt").stdout.decode().split("\n\n")[1])
    assert drawing.splitlines() == [
        "└─ 100 tokens  'turn100'",
        "   + 20 tokens",
        "   ├─ 30 tokens  'edit'",
        "   └─ 30 tokens  'turn150'",
    ]


def test_every_target_and_thread_count_reads_what_another_wrote(monkeypatch):
    content = slot(1500, layers=3, width=480)
    write("f", content)
    run("pack", "x.kvt", "f", "--threads", 16)
    monkeypatch.setenv("KVTRIE_SIMD", "none")
    targets = refused("list", "x.kvt", status=2).split("choose from ")[1].split(", ")
    assert "scalar" in targets and len(targets) > 1
    for target in targets:
        monkeypatch.setenv("KVTRIE_SIMD", target)
        assert json.loads(run("--version", "--json").stdout)["simd"] == target
        assert run("unpack", "x.kvt", "f", "-o", "-", "-t", 1).stdout == content


def test_every_command_has_help_and_is_in_the_manual():
    commands = re.findall(r"^  (\w+)  +[A-Z]", run("--help").stdout.decode(), re.MULTILINE)
    manual = (ROOT / "docs" / "commands.md").read_text()
    assert len(commands) == 19
    for command in commands:
        text = run(command, "--help").stdout.decode()
        assert f"Example:\n  kvtrie {command} " in text and f"`{command} " in manual
        for flag in re.findall(r"^  (?:-\w \[ )?(--[a-z-]+)", text, re.MULTILINE):
            assert flag in manual, (command, flag)
        assert "usage" in refused(command, status=2)
    for words in ([], ["pock"], ["list", "x", "--thread", "2"], ["list", "x", "--threads", "0"]):
        refused(*words, status=2)


def test_quiet_is_quiet_and_binary_stays_off_a_terminal(archive):
    result = run("pack", archive, write("c", slot(5)), "--quiet")
    assert (result.stdout, result.stderr) == (b"", b"")
    main, terminal = pty.openpty()
    assert "terminal" in refused("unpack", archive, "c", "-o", "-", status=2, stdout=terminal)
    os.close(main)
    os.close(terminal)


def test_closed_standard_streams_do_not_end_up_in_the_archive(archive):
    write("notes", b"opaque, so pack warns")
    subprocess.run(["sh", "-c", '"$0" pack x.kvt notes <&- >&- 2>&-', PROGRAM])
    assert run("verify", archive).errors == "" and "notes" in names(archive)
