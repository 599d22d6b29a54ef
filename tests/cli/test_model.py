"""The model and tokens codecs, and surprisals, with the real llama.cpp as the judge."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import (
    PROGRAM,
    ask,
    cache,
    llama_server,
    names,
    prose,
    refused,
    run,
    tokens_of,
    unpacked,
    write,
)
from tiny_gguf import PLAIN

GREEDY = ["--temp", "0", "--ignore-eos", "-t", "1"]
TYPES = "bf16 q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k_s q4_k_m q5_k_s q6_k iq4_nl iq4_xs"


def beside_llama(model):
    text = write("text.txt", prose(1, 400).encode())
    return json.loads(subprocess.check_output([PROGRAM.with_name("kvtrie_pass"), model, text]))


def capture(model, name, text, *flags):
    return ask("capture", "x.kvt", "--model", model, "--name", name, "--prompt", text, *flags)


def generated(model, name):
    return ask("resume", "x.kvt", name, "--model", model, "--prompt", "And", "-n", 8, *GREEDY)


def codecs():
    return {session["name"]: session["codec"] for session in ask("list", "x.kvt")["sessions"]}


@pytest.mark.parametrize("architecture", PLAIN)
def test_the_pass_agrees_with_llama_cpp(tiny, architecture):
    found = beside_llama(tiny(architecture, "--uneven"))
    assert found["cache_error"] < 5e-3 and found["logit_error"] < 5e-3


@pytest.mark.parametrize("kind", TYPES.split())
def test_the_pass_reads_quantised_and_split_weights(tiny, kind):
    source = tiny("qwen2", "--uneven", "--layers", "2")
    subprocess.run(["llama-quantize", source, "q.gguf", kind], check=True, capture_output=True)
    model = "q.gguf"
    if kind == "q4_k_m":
        split = ["llama-gguf-split", "--split-max-tensors", "20", "q.gguf", "part"]
        subprocess.run(split, check=True, capture_output=True)
        model = "part-00001-of-00002.gguf"
    found = beside_llama(model)
    assert found["cache_error"] < 0.03 and found["logit_error"] < 0.03


@pytest.mark.parametrize(
    ("flags", "identity"),
    [
        ([], []),
        (["-fa", "off"], []),
        (["-ctk", "q8_0", "-ctv", "q8_0"], []),
        ([], ["--rope-freq-base", "500", "--rope-scaling", "linear", "--rope-scale", "2"]),
    ],
)
def test_a_servers_slot_comes_back_on_the_scalar_target(tiny, flags, identity):
    model = tiny("llama")
    with llama_server(model, "slots", *flags, *identity) as server:
        server.complete(prose(1, 600), 10)
        server.save("a")
    identity = ["--model", model, *identity]
    result = ask("pack", "x.kvt", "slots/a", "--codec", "model", "-t", 2, *identity)
    assert result["sessions"][0]["codec"] == "model" and result["sessions"][0]["needs_model"]
    assert result["bytes_added"] < Path("slots/a").stat().st_size / 3
    scalar = os.environ | {"KVTRIE_SIMD": "scalar"}
    file = run("unpack", "x.kvt", "a", "-o", "-", "-t", 1, *identity, env=scalar).stdout
    assert file == Path("slots/a").read_bytes()


@pytest.mark.parametrize("flags", [["model"], ["tokens"], ["tokens", "--level", "9"]])
def test_no_model_or_another_is_refused_by_name(tiny, flags):
    model, other = tiny("llama"), tiny("llama", "--seed", "2")
    slot = cache(model, "a", 1, characters=100)
    run("pack", "x.kvt", write("plain", b"text"))
    packed = ask("pack", "x.kvt", slot, "--model", model, "--codec", *flags)["sessions"][0]
    needed = packed["model"]["fingerprint"][:16]
    for given in ([], ["--model", other]):
        assert needed in refused("unpack", "x.kvt", "a", "-o", "out", *given, status=5)
        assert needed in refused("resume", "x.kvt", "a", *given, status=5)
        assert not Path("out").exists()
        checked = ask("verify", "x.kvt", *given, status=5 if packed["needs_model"] else 0)
        assert checked["without_model"] == ["a"] * packed["needs_model"] and not checked["damaged"]
    assert ask("unpack", "x.kvt", "-o", "all", status=5)["without_model"] == ["a"]
    assert os.listdir("all") == ["plain"]
    if packed["needs_model"]:
        refused("label", "x.kvt", "a", "--model", other, status=5)
    run("verify", "x.kvt", "--quick")
    run("compact", "x.kvt")
    run("verify", "x.kvt", "a", "--against", slot, "--model", model)
    run(
        "verify",
        "x.kvt",
        "a",
        "--against",
        cache(model, "b", 2, characters=100),
        "-m",
        model,
        status=3,
    )


@pytest.mark.parametrize("flags", [["model"], ["tokens", "--level", "9"]])
def test_a_model_that_the_pass_cannot_run_is_refused_before_anything_is_written(tiny, flags):
    slot = cache(tiny("gemma3"), "a", 1, characters=50)
    words = ["--codec", *flags, "--model"]
    assert "gemma3" in refused("pack", "x.kvt", slot, *words, tiny("gemma3"), status=4)
    assert "yarn" in refused(
        "capture",
        "x.kvt",
        "--name",
        "a",
        "-p",
        "a",
        *words,
        tiny("llama"),
        "--rope-scaling",
        "yarn",
        status=4,
    )
    cut = write("cut.gguf", tiny("llama").read_bytes()[:-5000])
    assert "cut short" in refused("pack", "x.kvt", slot, *words, cut, status=4)
    assert "--model" in refused("pack", "x.kvt", slot, "--codec", *flags, status=2)
    assert not Path("x.kvt").exists()


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("llama", ["-ctk", "q8_0"]),
        ("llama", ["-fa", "off"]),
        ("gemma3", []),
        ("qwen35", []),
        ("mamba", []),
    ],
)
def test_tokens_give_the_cache_again_on_any_architecture(tiny, architecture, flags):
    model = tiny(architecture)
    slot = cache(model, "a", 1, *flags, characters=200)
    assert ask("pack", "x.kvt", slot, "--codec", "tokens")["bytes_added"] < 8192 + 1000
    result = run("unpack", "x.kvt", "a", "-o", "-", "--model", model)
    assert "recomputed" in result.errors and result.stdout == slot.read_bytes()
    again = generated(model, "a")
    assert again["recomputed"] and again["restored_tokens"] == 0 and len(again["generated"]) == 8


def test_level_9_takes_the_engines_cross_entropy_and_is_found_by_name_only(tiny):
    model = tiny("llama")
    capture(model, "start", "The")
    run(
        "resume",
        "x.kvt",
        "start",
        "-m",
        model,
        "-n",
        400,
        "--seed",
        1,
        "--ignore-eos",
        "--save",
        "a",
    )
    bits = ask("inspect", "x.kvt")["trie"][-1]["prefix_bits"]
    slot = write("a", unpacked("x.kvt", "a"))
    words = ["--codec", "tokens", "--level", 9, "--model", model]
    fixed = ask("pack", "short.kvt", write("s/a", unpacked("x.kvt", "start")), *words)[
        "bytes_added"
    ]
    result = run("pack", "long.kvt", slot, *words, "--json")
    assert "its text is lost" in result.errors
    assert json.loads(result.stdout)["bytes_added"] - fixed == pytest.approx(bits / 8, abs=16)
    run("unpack", "long.kvt", "a", "-o", "again", "--model", model)
    assert tokens_of("again") == tokens_of(slot)
    assert ask("resume", "long.kvt", "-m", model, "-p", "The end", "-n", 1)["restored_tokens"] == 0


def test_a_modelled_conversation_goes_on_and_changes_codec(tiny):
    model = tiny("llama")
    capture(model, "a", prose(1, 300), "--codec", "model")
    longer = capture(model, "b", prose(1, 300) + " and more", "--codec", "model")
    assert longer["restored_tokens"] == longer["sessions"][0]["shared_tokens"] == 302
    expected = generated(model, "b")["generated"]
    refused("compact", "x.kvt", "--codec", "exact", status=5)
    run("compact", "x.kvt", "b", "--codec", "exact", "--model", model)
    assert codecs() == {"a": "model", "b": "exact"}
    file = unpacked("x.kvt", "b")
    run("compact", "x.kvt", "--codec", "model", "--level", 5, "--model", model)
    assert run("unpack", "x.kvt", "b", "-o", "-", "--model", model).stdout == file
    assert generated(model, "b")["generated"] == expected

    assert "cut their tokens" in refused("copy", "x.kvt", "a", "-o", "a.kvt", status=5)
    run("copy", "x.kvt", "a", "-o", "a.kvt", "--model", model)
    more = bytes(byte + 3 for byte in b"more")
    assert more in Path("x.kvt").read_bytes() and more not in Path("a.kvt").read_bytes()
    run("remove", "x.kvt", "b")
    assert "removed sessions stay" in run("compact", "x.kvt").errors
    assert "stay" not in run("compact", "x.kvt", "--model", model).errors
    assert more not in Path("x.kvt").read_bytes()

    for level in (9, 6):
        run("compact", "x.kvt", "--codec", "tokens", "--level", level, "--model", model)
        assert ask("list", "x.kvt")["sessions"][0]["needs_model"] == (level == 9)
    assert generated(model, "a")["recomputed"]


def test_eviction_can_keep_the_tokens(tiny):
    model = tiny("llama")
    for seed, name in enumerate("abc"):
        capture(model, name, name + prose(seed, 200))
    limit = Path("x.kvt").stat().st_size // 2
    words = ["compact", "x.kvt", "--codec", "tokens", "--pin", "b"]
    planned = ask(*words, "--max-size", limit, "--dry-run")
    assert set(codecs().values()) == {"exact"}
    result = ask(*words, "--max-size", limit)
    assert (
        sorted(result["moved"]) == sorted(planned["moved"]) == ["a", "c"] and not result["evicted"]
    )
    assert codecs() == {"a": "tokens", "b": "exact", "c": "tokens"}
    assert Path("x.kvt").stat().st_size <= limit
    assert "others' tokens" in run(*words, "--max-size", 9000, status=4).errors
    run(*words)
    assert codecs()["b"] == "exact" and names("x.kvt") == ["a", "b", "c"]


def test_surprisals_add_up_across_restores_and_rank_sessions(tiny):
    model, text = tiny("llama"), prose(1, 200)
    capture(model, "a", text)
    capture(model, "b", text[:150] + "!" + text[150:])
    capture(model, "c", text[:50] + "?")
    trie = ask("inspect", "x.kvt")["trie"]
    assert all(e["prefix_bits"] > trie[e["parent"]]["prefix_bits"] for e in trie[1:])
    nearest = ask("inspect", "x.kvt", "--nearest", "a")["nearest"]
    assert [(n["name"], n["common_tokens"]) for n in nearest] == [("b", 152), ("c", 52)]
    assert nearest[1]["prefix_bits"] == pytest.approx(trie[0]["prefix_bits"], abs=0.5)
    assert f"d = {trie[0]['prefix_bits']:.0f} bits" in run("inspect", "x.kvt").stdout.decode()

    run("pack", "y.kvt", write("b", unpacked("x.kvt", "b")), "--model", model)
    assert ask("inspect", "y.kvt")["trie"][0]["prefix_bits"] is None
    run("label", "y.kvt", "b", "--surprisal", "--model", model)
    run("compact", "y.kvt")
    assert ask("pack", "y.kvt", "b", "--model", model)["bytes_added"] == 0
    (whole,) = [edge["prefix_bits"] for edge in trie if edge["sessions"] == ["b"]]
    assert ask("inspect", "y.kvt")["trie"][0]["prefix_bits"] == pytest.approx(whole, abs=1)
