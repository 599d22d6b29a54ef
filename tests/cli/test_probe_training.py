"""The lossy codec with no gradients, and the engine's noise floor."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import ask, cache, prose, refused, run, slot, unpacked, write
from serving import SERVER
from test_lossy import LOSSY, planes

THROUGH = ["--server", SERVER, "--", "-t", 1, "--no-warmup", "--offline"]


def told(*words):
    return json.loads(run(words[0], "--json", *words[1:], *THROUGH).stdout)


@pytest.fixture(scope="session")
def muted(tiny):
    """Of its two KV heads, the first cannot reach the output."""
    return tiny("llama", "--layers", "2", "--muted-heads", "2")


@pytest.fixture(scope="session")
def profile(muted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    for seed in range(3):
        run("capture", folder / "a.kvt", "-m", muted, "--name", seed, "-p", prose(seed, 800))
    result = told("train", "-o", folder / "p.kvp", folder / "a.kvt", *LOSSY, "-m", muted)
    assert (result["lossy"], result["gradients"]) == (True, False)
    assert 0 < result["floor_kl"] < 1e-4
    return folder / "p.kvp"


@pytest.fixture(scope="session")
def quantised(muted, tmp_path_factory):
    path = tmp_path_factory.mktemp("quantised") / "model.gguf"
    subprocess.run(["llama-quantize", muted, path, "Q4_K_M", "1"], check=True, capture_output=True)
    return path


def test_probes_find_the_head_that_reaches_the_output(profile):
    file = write("a", slot(600, width=128))
    run("pack", "x.kvt", file, *LOSSY, "--max-kl", 0.0001, "--profile", profile)
    errors = ((planes(unpacked("x.kvt", "a")) - planes(file.read_bytes())) ** 2).mean((1, 3))
    # These are the first layer's K and V. Nothing shows what the last layer does.
    assert np.all(errors[[0, 2], 0] > 3 * errors[[0, 2], 1]), errors


def test_a_server_measures_what_the_linked_engine_does(muted, profile):
    file, text = cache(muted, "a", 7, characters=800), prose(8, 300)
    (session,) = told("pack", "x.kvt", file, *LOSSY, "--profile", profile, "-m", muted)["sessions"]
    assert 0.0002 < session["measured_kl"] < 0.004
    verify = ["verify", "x.kvt", "--against", file, "-m", muted, "-p", text]
    (linked,), (served,) = ask(*verify)["fidelity"], told(*verify)["fidelity"]
    assert served["mean_kl"] == pytest.approx(linked["mean_kl"], rel=0.2)
    assert served["perplexity"] == pytest.approx(linked["perplexity"], rel=0.02)
    assert served["tokens"] == 256
    assert 0 < served["floor_kl"] < served["mean_kl"] / 10 > linked["floor_kl"] > 0


def test_compact_measures_a_sample_before_it_converts(muted, profile, tiny):
    for seed in (7, 8):
        run("pack", "x.kvt", cache(muted, str(seed), seed, characters=800), "-m", muted)
    other = tiny("llama", "--layers", "2")
    run("pack", "y.kvt", cache(other, "a", 7, characters=800), "-m", other)
    assert "no profile for" in refused(
        "compact", "y.kvt", *LOSSY, "--profile", profile, "-m", other, *THROUGH, status=5
    )
    assert (
        "a sample is"
        in run("compact", "x.kvt", *LOSSY, "--profile", profile, "-m", muted, *THROUGH).errors
    )
    assert ask("inspect", "x.kvt")["lossy_session_count"] == 2


def test_quantised_weights_have_a_floor_that_qualities_count_from(muted, quantised, profile, tiny):
    text = write("text", prose(1, 1700).encode())
    again = ["train", "-o", "q.kvp", "--from", profile, text, "-c", 800, "-m"]
    assert "another shape" in refused(*again, tiny("llama", "--layers", "3"), status=5)
    floor = told(*again, quantised)["floor_kl"]
    assert floor > 10 * ask("inspect", profile)["floor_kl"]
    assert ask("inspect", "q.kvp")["floor_kl"] == floor
    file = cache(quantised, "a", 7, characters=800)
    pack = ["pack", "x.kvt", file, *LOSSY, "--profile", "q.kvp", "-m", quantised]
    assert floor / 2 < told(*pack)["sessions"][0]["measured_kl"] < 2 * floor + 0.004


def test_a_bound_below_the_floor_is_named_at_once(tiny):
    model = Path("model.gguf")
    # Sharper predictions raise the floor well above the least bound that can be asked for.
    sharp = tiny("llama", "--layers", "2", "--kv-heads", "1", "--logit-scale", "4")
    subprocess.run(["llama-quantize", sharp, model, "Q4_K_M", "1"], check=True, capture_output=True)
    text = write("text", prose(1, 690).encode())
    floor = told("train", "-o", "p.kvp", "-m", model, text, *LOSSY)["floor_kl"]
    assert floor > 0.0001
    capture = [
        "capture",
        "x.kvt",
        "-m",
        model,
        "--name",
        "a",
        "-p",
        prose(2, 600),
        *LOSSY,
        "--profile",
        "p.kvp",
    ]
    line = refused(*capture, "--max-kl", 0.0001, status=4)
    assert "noise floor" in line and "--quality" in line
    assert not Path("x.kvt").exists()
    assert told(*capture, "--max-kl", floor + 0.01)["sessions"][0]["measured_kl"] <= floor + 0.01


@pytest.mark.parametrize(
    ("words", "flags", "gradients"),
    [((), (), True), ((), ("-fa", "off"), False), (("--experts", "4"), (), False)],
)
def test_gradients_are_used_only_where_they_reach(tiny, words, flags, gradients):
    model = tiny("llama", "--layers", "2", "--kv-heads", "1", *words)
    result = ask(
        "train", "-o", "p.kvp", "-m", model, write("text", prose(1, 690).encode()), *flags, *LOSSY
    )
    assert (result["lossy"], result["gradients"]) == (True, gradients)


def test_lossy_rows_and_their_continuations_are_not_trained_on(muted, profile):
    run("pack", "x.kvt", cache(muted, "a", 7, characters=1200), "-m", muted)
    run("label", "x.kvt", "a", "--origin", "continued")
    run("pack", "x.kvt", cache(muted, "b", 8, characters=1200), *LOSSY, "--profile", profile)
    assert "640" in run("train", "-o", "p.kvp", "x.kvt", *LOSSY, "-m", muted, status=4).errors


def test_a_text_may_fill_all_of_a_short_context(tiny):
    model = tiny("llama", "--layers", "2", "--kv-heads", "1", "--context", "768")
    texts = [write("hi", b"H"), write("text", prose(1, 1600).encode())]
    assert told("train", "-o", "p.kvp", "-m", model, *texts)["lossy"]
    assert told("train", "-o", "q.kvp", "--from", "p.kvp", "-m", model, *texts)["lossy"]
