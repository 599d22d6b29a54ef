"""`unpack` rewrites a cache for another server, or says why it cannot."""

from pathlib import Path

import pytest
from harness import STATES, ask, llama_server, prose, refused, run, stock_server, unpacked, write

TEXT = prose(1, 300)


def packed(name, *flags):
    run("pack", "a.kvt", STATES / name, "--name", "s", "--replace", *flags)


def converted(*flags):
    return run("unpack", "a.kvt", "s", "-o", "-", *flags).stdout


def refusal(*flags, status=4):
    line = refused("unpack", "a.kvt", "s", "-o", "out", *flags, status=status)
    assert not Path("out").exists()
    return line


@pytest.mark.parametrize("path", sorted(STATES.glob("*.slot")), ids=lambda path: path.stem)
def test_a_file_converted_for_itself_is_itself(path):
    packed(path.name, "--rotation", "on")
    if path.name == "b7423-deepseek2.slot":
        assert "MLA" in refusal("--for", STATES / "b9222-deepseek2.slot")
    else:
        assert converted("--for", path) == path.read_bytes()


@pytest.mark.parametrize("name", ["llama", "llama-shuffled", "gemma3", "qwen35", "deepseek2"])
def test_there_and_back(name):
    packed(f"b9222-{name}.slot")
    plain = converted("--streams", "3")
    there = write("there", converted("--as", "ggsq4", "--streams", "2", "--transpose-v", "on"))
    assert ask("inspect", there)["version"] == 4
    run("pack", "a.kvt", there, "--name", "s", "--replace")
    assert converted("--as", "ggsq2", "--streams", "3", "--transpose-v", "off") == plain
    assert converted("--for", write("plain", plain)) == plain


def test_wrong_conversions_are_refused_by_name():
    packed("b9222-llama-q8_0.slot")
    assert "cannot be transposed" in refusal("--transpose-v", "on")
    assert "never recorded" in refusal("--as", "ggsq4")
    assert "--kv-heads" in refusal("--as", "ggsq4", "--rotation", "on")
    assert "--cache-type-k" in refusal("--for", STATES / "b9222-llama.slot", status=5)
    assert "smaller --prefix" in refusal("--prefix", "9999", status=2)
    assert "no slot file" in refusal("--for", STATES / "tokens.tsv")
    packed("b8224-llama-q8_0.slot", "--rotation", "off")
    assert "reply wrongly" in refusal("--for", STATES / "b9222-llama-q8_0.slot")
    assert "another rotation" in refusal("--for", STATES / "v0.9-llama-q8_0.slot", status=5)
    packed("b9222-qwen35.slot")
    assert "recurrent state" in refusal("--prefix", "10")
    assert "another model" in refusal("--for", STATES / "b9222-llama.slot", status=5)
    packed("v0.9-gemma3-checkpoints.slot")
    assert "sliding window" in refusal("--prefix", "10")
    packed("tokens.tsv")
    assert "not a llama.cpp cache" in refusal("--streams", "2")


@pytest.mark.parametrize("codec", ["exact", "tokens"])
def test_a_server_continues_a_converted_prefix(tiny, build, codec):
    model = tiny("llama")
    run("capture", "a.kvt", "-m", model, "--name", "s", "--prompt", TEXT, "--codec", codec)
    with llama_server(model, "slots", "-np", "2", "-fa", "off", program=build) as server:
        prompt = [*server.tokenize(TEXT, at_start=True)[:200], 70, 71]
        truth = server.complete(prompt, 8, id_slot=0)["tokens"]
        server.complete("Something else.", 1, id_slot=0)
        server.save("sample")
        write("slots/cut", converted("--for", "slots/sample", "--prefix", "200", "-m", model))
        assert server.restore("cut") == 200
        reply = server.complete(prompt, 8, id_slot=0)
    assert (reply["timings"]["cache_n"], reply["tokens"]) == (200, truth)


def test_a_rotated_cache_moves_to_version_4(tiny, current):
    model, types = tiny("llama", "--head-dim", "128"), ["-ctk", "q8_0", "-ctv", "q4_0"]
    run("capture", "a.kvt", "-m", model, "--name", "s", "--prompt", TEXT, *types)
    write("slots/new", converted("--as", "ggsq4"))
    with llama_server(model, "slots", *types, program=current) as server:
        assert server.restore("new") == server.complete(TEXT + ".", 1)["timings"]["cache_n"] > 300


@pytest.mark.parametrize("kind", ["gemma3", "qwen35"])
def test_checkpoints_are_converted_and_can_be_cut_at(tiny, current, kind):
    model, flags = tiny(kind), ["-np", "1", "-ub", "64"]
    with stock_server(model, "slots", *flags, program=current) as server:
        tokens = server.tokenize(TEXT, at_start=True)
        server.complete(tokens, 100)
        server.save("s")
        edited = [*tokens[:-30], 70]
        truth = server.complete(edited, 8)
    run("pack", "a.kvt", "slots/s")
    assert unpacked("a.kvt", "s") == Path("slots/s").read_bytes()
    assert f"a prefix of {len(tokens) - 4} " in refusal("--prefix", len(tokens) - 1)
    for cut in ([], ["--prefix", len(tokens) - 4]):
        write("slots/new", converted("--streams", "2", "--transpose-v", "on", *cut))
        with stock_server(
            model, "slots", *flags, "-np", "2", "-fa", "off", program=current
        ) as server:
            server.restore("new")
            reply = server.complete(edited, 8, id_slot=0)
        assert reply["timings"]["cache_n"] > 200
        assert reply["tokens"] == truth["tokens"]
