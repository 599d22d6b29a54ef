"""`kvtrie cross`, on sessions that are laid out as transformers leaves them. No torch is needed."""

import json
from pathlib import Path

import kvtrie
import kvtrie.engines
import numpy as np
import pytest
from harness import ask, names, prose, refused, run, write
from serving import ARCHIVE, served, stock_server, warnings

TEXT = prose(1, 300)
SMALL = ("--layers", "3")
ELSEWHERE = kvtrie.Model.named("the model in transformers")


def write_tokenizer(path="tokenizer.json", swapped=""):
    """It is the tiny models' own, but for two letters that may be swapped."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
    ids = {piece: number for number, piece in enumerate(pieces)}
    if swapped:
        first, second = (f"<0x{ord(letter):02X}>" for letter in swapped)
        ids[first], ids[second] = ids[second], ids[first]
    return write(path, json.dumps({"model": {"vocab": ids}}).encode())


def capture(archive, model, *flags, text=TEXT):
    run("capture", archive, "--model", model, "--name", "own", "--prompt", text, "-t", 1, *flags)
    with kvtrie.open(archive) as opened:
        return opened.read("own")


def prefill_elsewhere(model, reordered=True, text=TEXT, change=lambda layers: layers, **options):
    """Stores the model's rows in f32 as the session 'text' of another engine, and returns them."""
    own = capture("own.kvt", model, text=text)
    layers = []
    for keys, values in own.layers.values():
        halves = np.concatenate([keys[..., 0::2], keys[..., 1::2]], axis=-1) if reordered else keys
        layers.append((halves.astype(np.float32), values.astype(np.float32)))
    with kvtrie.open(ARCHIVE) as archive:
        archive.add("text", change(layers), **{"tokens": own.tokens, "model": ELSEWHERE} | options)
    write_tokenizer()
    return own


def cross(model, *flags):
    words = ["cross", ARCHIVE, "text", "--model", model, "--tokenizer", "tokenizer.json"]
    return [*words, "-t", 1, *flags]


def details(name):
    with kvtrie.open(ARCHIVE) as archive:
        return next(session for session in archive.inspect().sessions if session.name == name)


def assert_same_rows(name, own, tolerance=0.02):
    with kvtrie.open(ARCHIVE) as archive:
        new = archive.read(name)
    assert new.tokens.tolist() == own.tokens.tolist()
    for index, layer in own.layers.items():
        for plane, truth in zip(new.layers[index], layer, strict=True):
            assert np.allclose(plane.astype(float), truth.astype(float), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "reordered", "flags"),
    [
        ("llama", True, []),
        ("llama", True, ["-fa", "off"]),
        ("llama", True, ["-ctk", "f32", "-ctv", "f32"]),
        ("qwen3", False, []),
        ("qwen2vl", False, []),
    ],
)
def test_a_crossed_session_has_the_engines_rows_and_is_resumed(tiny, kind, reordered, flags):
    model = tiny(kind, *SMALL)
    own = prefill_elsewhere(model, reordered)
    report = ask(*cross(model, *flags))
    assert report["reordered_keys"] == reordered
    assert max(report["first_rows_error"]["worst"], report["last_rows_error"]["worst"]) < 0.01
    assert_same_rows("text.model", own)
    new = details("text.model")
    assert (new.format, new.origin, new.labels["crossed-from"]) == ("ggsq", "imported", "text")
    assert ELSEWHERE.fingerprint in new.labels["crossed-from-model"]
    words = ["--model", model, "--prompt", TEXT + " and", "--temp", 0, "-n", 8, "-t", 1]
    resumed, truth = ask("resume", ARCHIVE, *words), ask("resume", "own.kvt", *words)
    assert resumed["restored_tokens"] == len(own.tokens)
    assert resumed["text"] == truth["text"]


@pytest.mark.parametrize("characters", [1, 30, 31, 1100])
def test_any_length_crosses(tiny, characters):
    model = tiny("llama", *SMALL)
    own = prefill_elsewhere(model, text=prose(1, characters))
    run(*cross(model))
    assert_same_rows("text.model", own)


def test_it_crosses_through_a_server_and_serve_restores_it(tiny, build, monkeypatch):
    model = tiny("llama", *SMALL)
    own = prefill_elsewhere(model)
    monkeypatch.setenv("KVTRIE_ENGINE", "none")
    run(*cross(model, "--server", build))
    assert_same_rows("text.model", own)
    with served(model, "-np", "1", program=build) as proxy:
        reply = proxy.complete([*own.tokens.tolist(), 100], 6)
    with stock_server(model, "judge", "-np", "1", program=build) as server:
        truth = server.complete([*own.tokens.tolist(), 100], 6)
    assert reply["timings"]["cache_n"] == len(own.tokens)
    assert reply["tokens"] == truth["tokens"]
    assert not warnings()


@pytest.mark.parametrize("characters", [70, 900])
def test_a_whole_sliding_window_crosses_and_serve_restores_it(tiny, build, characters):
    model, text = tiny("gemma3"), prose(1, characters)
    own = capture("own.kvt", model, "--swa-full", text=text)
    # The file begins with the one layer that sees every token, which is the model's last.
    last, *windows = own.layers.values()
    layers = [*windows, kvtrie.Layer(last.keys, last.values)]
    with kvtrie.open(ARCHIVE) as archive:
        archive.add("text", layers, tokens=own.tokens, model=ELSEWHERE)
    write_tokenizer()
    other = tiny("gemma3", "--rope-base", "11000")
    assert "another RoPE" in refused(*cross(other, "--from-quantised"), status=5)
    run(*cross(model, "-ub", 64, "--name", "linked"))
    assert_same_rows("linked", own)
    run("remove", ARCHIVE, "linked")
    run(*cross(model, "--server", build))
    assert_same_rows("text.model", own)
    with served(model, "-np", "1", "-ub", "64", program=build) as proxy:
        reply = proxy.complete([*own.tokens.tolist(), 100], 6)
    with stock_server(model, "judge", "-np", "1", program=build) as server:
        assert reply["tokens"] == server.complete([*own.tokens.tolist(), 100], 6)["tokens"]
    assert reply["timings"]["cache_n"] == len(own.tokens)


@pytest.mark.parametrize(
    ("other", "flags", "cause"),
    [
        (["--seed", "2", *SMALL], [], "other weights"),
        (["--seed", "2", *SMALL], ["--from-quantised"], "other weights"),
        (["--rope-base", "500000", *SMALL], [], "RoPE"),
        (["--rope-base", "10500", *SMALL], ["--from-quantised"], "another RoPE base"),
        (SMALL, ["--rope-freq-scale", "0.995", "--from-quantised"], "another RoPE base"),
        (["--layers", "2"], [], "it has 3 layers"),
        (["--kv-heads", "1", *SMALL], [], "another width"),
    ],
)
def test_another_model_is_refused(tiny, other, flags, cause):
    prefill_elsewhere(tiny("llama", *SMALL))
    assert cause in refused(*cross(tiny("llama", *other), *flags), status=5)
    assert names(ARCHIVE) == ["text"]


def test_rows_that_are_wrong_only_in_a_late_layer_at_late_positions_are_refused(tiny):
    def spoil(layers):
        layers[-1][1][:, 100:] *= -1
        return layers

    prefill_elsewhere(tiny("llama", *SMALL), change=spoil)
    assert "its last rows" in refused(*cross(tiny("llama", *SMALL)), status=5)


def test_the_tokens_must_mean_the_same(tiny):
    model = tiny("llama", *SMALL)
    prefill_elsewhere(model)
    assert "tokenizer" in refused("cross", ARCHIVE, "text", "--model", model, status=2)
    write_tokenizer(swapped="te")
    assert "to the other model" in refused(*cross(model), status=5)
    assert "to the other model" in refused(*cross(model, "--check-tokens"), status=5)
    write("tokenizer.json", b"{}")
    assert "malformed" in refused(*cross(model), status=3)
    # Tokens that the session does not have may differ.
    write_tokenizer(swapped="#@")
    assert ask(*cross(model, "--check-tokens"))["weights"] == "float"
    assert names(ARCHIVE) == ["text"]


def test_a_lossy_past_is_kept(tiny):
    model = tiny("llama", *SMALL)
    own = prefill_elsewhere(model, continues_lossy=True)
    run(*cross(model))
    assert details("text.model").origin == "continued"
    with kvtrie.open(ARCHIVE) as archive:
        assert archive.find_prefix(own.tokens, model=model) is None
        assert archive.find_prefix(own.tokens, model=model, trust="lossy").lossy


@pytest.mark.parametrize(("kind", "origin"), [("q8_0", "imported"), ("q4_0", "continued")])
def test_a_session_of_llama_cpp_crosses_to_another_file_with_no_tokenizer(tiny, kind, origin):
    capture(ARCHIVE, tiny("llama", *SMALL), "-ctk", kind, "-ctv", kind)
    other = tiny("llama", "--dtype", "float32", *SMALL)
    assert not ask("cross", ARCHIVE, "own", "--model", other, "-t", 1)["reordered_keys"]
    assert details("own.model").origin == origin


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("gemma3", "sliding window"), ("qwen35", "recurrent state"), ("deepseek2", "MLA")],
)
def test_other_kinds_of_cache_are_refused_by_name(tiny, kind, cause):
    capture(ARCHIVE, tiny(kind), "-ub", 64)
    assert cause in refused("cross", ARCHIVE, "own", "--model", tiny(kind), "-t", 1, status=4)


def test_what_cannot_be_made_is_refused(tiny):
    model = tiny("llama", *SMALL)
    prefill_elsewhere(model)
    assert "f16, bf16 or f32" in refused(*cross(model, "-ctk", "q8_0"), status=4)
    assert "another name" in refused(*cross(model, "--name", "text", "--replace"), status=2)
    assert "context" in refused(*cross(model, "-c", 100), status=4)
    Path(ARCHIVE).unlink()
    prefill_elsewhere(model, tokens=None)
    assert "tokens were never recorded" in refused(*cross(model), status=4)
    Path(ARCHIVE).unlink()
    prefill_elsewhere(model, change=lambda layers: [(k, v + np.inf) for k, v in layers])
    assert "not finite" in refused(*cross(model), status=4)


def test_python_runs_the_command_and_raises_its_errors(tiny):
    model, to_llama_cpp = tiny("llama", *SMALL), kvtrie.engines.to_llama_cpp
    own = prefill_elsewhere(model)
    with kvtrie.open(ARCHIVE) as archive:
        with pytest.raises(kvtrie.ModelMismatchError, match="other weights"):
            to_llama_cpp(archive, "text", tiny("llama", "--seed", "2", *SMALL), "tokenizer.json")
        with pytest.raises(kvtrie.InvalidArgumentError, match="no session"):
            to_llama_cpp(archive, "missing", model, "tokenizer.json")
        with pytest.raises(kvtrie.InvalidArgumentError, match="is no tokenizer"):
            to_llama_cpp(archive, "text", model, 7)
        crossed = to_llama_cpp(archive, "text", model, ".", new_name="new", flags=["-t", "1"])
        assert (crossed.name, crossed.tokens) == ("new", len(own.tokens))
        assert archive.longest_prefix(own.tokens, model=model).name == "new"
