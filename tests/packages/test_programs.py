"""What each package's program must do, on its own system or under an emulator."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import h5py
import harness
import pytest
import test_concurrency
import test_hdf5
from harness import ROOT, ask, names, prose, refused, run, slot, unpacked, write
from serving import Judge, conversation, proxy_for, stock_server, warnings
from vectors import INVALID, VALID

CACHES = sorted((ROOT / "samples" / "caches").iterdir())


def test_it_decodes_the_frozen_vectors(target, tmp_path):
    for vector in VALID:
        model = vector.model_words(tmp_path) if vector.needs_model else []
        assert ask("verify", vector.path, *model)["sessions_checked"] == len(vector.sessions)
        for session in vector.sessions:
            if not session.is_tokens:
                content = run("unpack", vector.path, session.name, "-o", "-", *model).stdout
                assert session.matches(content), (vector, session.name)


def test_it_rejects_the_invalid_vectors(target, tmp_path):
    for vector in INVALID:
        if not vector.is_profile:
            words = [harness.PROGRAM, "verify", vector.path, *vector.model_words(tmp_path)]
            done = subprocess.run(words, capture_output=True, timeout=120)
            assert done.returncode in (3, 4, 5), (vector, done.stderr)


def test_kills_lose_no_acknowledged_commit(target):
    test_concurrency.test_kills_lose_no_acknowledged_commit()


def test_writers_readers_and_a_compactor_at_once(target):
    test_concurrency.test_writers_readers_and_a_compactor_at_once()


def test_writers_race_to_create_an_archive(target):
    test_concurrency.test_writers_race_to_create_an_archive()


def test_paths_may_have_spaces_and_any_script(target):
    archive, name = "мой архив.kvt", "日本 語/é 🙂.bin"
    write(Path("in put", name), slot(40))
    run("pack", archive, "in put", "--meta", "note=naïve ☕")
    assert [(s["name"], s["meta"]) for s in ask("list", archive)["sessions"]] == [
        (name, {"note": "naïve ☕"})
    ]
    run("compact", archive)
    run("unpack", archive, "-o", "λ ψ")
    assert Path("λ ψ", name).read_bytes() == slot(40)
    assert "nö 無.kvt" in refused("list", "nö 無.kvt", status=1)


def test_removed_bytes_are_gone_with_or_without_holes(target):
    for seed in range(3):
        run("pack", "x.kvt", write(str(seed), slot(900, seed)))
    before = Path("x.kvt").read_bytes()
    run("forget", "x.kvt", "1")
    assert before[len(before) // 2 :][:64] not in Path("x.kvt").read_bytes()
    assert [unpacked("x.kvt", name) for name in names("x.kvt")] == [slot(900, 0), slot(900, 2)]


def test_a_missing_server_gets_one_line(target, tiny):
    words = ["serve", "a.kvt", "--", "no-llama-server", "-m", tiny("llama")]
    assert "no-llama-server" in refused(*words, status=2)


def test_a_port_in_use_gets_one_line(target, tiny, current):
    with stock_server(tiny("llama"), "slots") as server:
        words = ["--upstream", server.url, "--slot-dir", "slots", "--port", server.port]
        assert "in use" in refused("serve", "a.kvt", *words, status=1)


def test_serve_restores_a_chat_after_a_restart(target, tiny, current):
    judge, model = Judge(), tiny("llama")
    for turns in (1, 2):
        with stock_server(model, "slots") as server, proxy_for(server, "--save-idle", 0.1) as proxy:
            reply = judge.chat(proxy, conversation(1, turns))
            assert (reply.reused > 350) == (turns == 2)
            proxy.wait_for_saves(1)
            if os.name == "nt":
                proxy.stop()
            else:
                assert proxy.stop(signal.SIGINT) == 0
    judge.check(model)
    assert not list(Path("slots").iterdir())
    assert ask("verify", "a.kvt")["ok"]


def test_serve_keeps_saving_under_a_full_cap(target, tiny, current):
    flags = ["--save-idle", 0.1, "--max-size", "6M"]
    with stock_server(tiny("llama"), "slots") as server, proxy_for(server, *flags) as proxy:
        for seed in range(1, 13):
            proxy.chat([{"role": "user", "content": prose(seed, 400)}])
            proxy.wait_for_saves(seed)
        assert os.name == "nt" or proxy.stop(signal.SIGINT) == 0
        proxy.stop()
    assert "evicted" in Path("proxy.log").read_text()
    assert not [line for line in warnings() if "holes" not in line]
    assert ask("verify", "a.kvt")["sessions_checked"] > 1


@pytest.mark.skipif(os.name == "nt", reason="NOT TESTED: Windows has no such signal")
def test_a_doubled_signal_is_one_request(target, tiny, current):
    with stock_server(tiny("llama"), "slots") as server, proxy_for(server) as proxy:
        proxy.chat(conversation(1))
        proxy.process.send_signal(signal.SIGINT)
        time.sleep(0.005)
        assert proxy.stop(signal.SIGINT) == 0
    assert len(names("a.kvt")) == 1


def test_it_trains_and_resumes_through_a_server(target, tiny, current):
    model = tiny("llama", "--layers", "2")
    texts = [write(f"text{seed}", prose(seed, 1000).encode()) for seed in range(3)]
    with stock_server(model, "slots", "-np", "1") as server:
        through = ["--model", model, "--upstream", server.url, "--slot-dir", "slots"]
        run("train", "-o", "p.kvp", *through, *texts)
        text = ["--prompt", prose(9, 600)]
        sizes = {}
        for name, flags in {
            "plain": [],
            "profile": ["--profile", "p.kvp"],
            "lossy": ["--profile", "p.kvp", "--codec", "lossy"],
        }.items():
            run("capture", f"{name}.kvt", *through, "--name", "s", *text, *flags)
            # The second session shows the cost without that of the profile.
            before = Path(f"{name}.kvt").stat().st_size
            run(
                "capture", f"{name}.kvt", *through, "--prompt", prose(8, 600), "--name", "t", *flags
            )
            sizes[name] = Path(f"{name}.kvt").stat().st_size - before
            assert run("resume", f"{name}.kvt", "s", *through, "--prompt", " sea", "-n", 4).stdout
    assert sizes["lossy"] < sizes["profile"] < sizes["plain"]
    assert unpacked("profile.kvt", "s") == unpacked("plain.kvt", "s")


def test_archives_move_between_systems_with_the_same_bytes(use, packages):
    targets = ["linux-x86_64", "windows-x86_64", "linux-aarch64"]
    if not all(target in packages.targets for target in targets):
        pytest.skip("NOT TESTED: only x86-64 Linux runs all three programs")
    for target, file in zip(targets, CACHES, strict=True):
        use(target)
        run("pack", "shared.kvt", file)
        run("compact", "shared.kvt")
    stored = set()
    for target in targets:
        use(target)
        assert ask("verify", "shared.kvt")["ok"]
        assert all(unpacked("shared.kvt", file.name) == file.read_bytes() for file in CACHES)
        run("copy", "shared.kvt", "-o", f"{target}.kvt")
        run("pack", f"{target}-own.kvt", *CACHES)
        stored.add(Path(f"{target}-own.kvt").stat().st_size)
    assert len(stored) == 1


def test_it_writes_and_reads_hdf5(target):
    run("pack", "a.kvt", CACHES[0])
    run("unpack", "a.kvt", CACHES[0].name, "-o", "空 白.h5", "--as", "hdf5", "--kv-heads", 1)
    run("pack", "a.kvt", "空 白.h5")
    assert {s["format"] for s in ask("list", "a.kvt")["sessions"]} == {"ggsq", "hdf5"}


@pytest.mark.parametrize("compression", ["gzip", "szip"])
def test_it_decodes_compressed_hdf5(target, compression):
    if compression not in h5py.filters.encode:
        pytest.skip(f"NOT TESTED: this h5py cannot write {compression}")
    options = {"compression": compression, "chunks": (1, 64, 32)}
    test_hdf5.test_encoded_keys_and_values_are_read_as_tensors(options)


def test_its_hdf5_reaches_past_4_gib(target, packages):
    """This asks the helper itself, since it lays out a file without writing the data."""
    dataset = {"dtype": "F16", "shape": [2049, 1024, 1024]}
    request = {"attributes": {}, "datasets": {"a": dataset, "b": {"dtype": "U8", "shape": [4096]}}}

    def ask_helper(job):
        command = [packages.hdf5_helper(target), job, "large.h5"]
        return json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))

    offset = ask_helper("create")["offsets"]["b"]
    with h5py.File("large.h5") as file:
        assert ask_helper("describe")["b"]["offset"] == file["b"].id.get_offset() == offset > 2**32
    Path("large.h5").unlink()
