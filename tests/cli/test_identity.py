"""What a session records of the model that made it: LongRoPE's factors, and an unusual shape."""

import kvtrie
import numpy as np
import pytest
from harness import ask, cache, llama_server, prose, run, write
from serving import ARCHIVE, Relay, proxy_for, served

TEXT = prose(0, 200)
# The model's short factors serve contexts of up to 512 tokens.
SHORT, LONG = ["--ctx-size", 512], ["--ctx-size", 1024]


@pytest.fixture
def model(tiny):
    return tiny("llama", "--layers", "2", "--long-rope", "512")


def capture(model, *flags):
    got = ask("capture", "a.kvt", "-m", model, "--name", "s", "--prompt", TEXT, *flags)
    return got["sessions"][0]


def resume(archive, model, *words, count=12):
    """Adds the keys that the first layer has for the text, which depend only on the factors."""
    flags = ["-m", model, "-n", count, "--ignore-eos", "--save", "later", "--replace"]
    got = ask("resume", archive, *words, *flags)
    with kvtrie.open(archive) as opened:
        got["keys"] = opened.read("later", layers=0, tokens=range(200)).layers[0].keys
        opened.remove("later")
    return got


def fresh(model, *flags):
    run("pack", "empty.kvt", write("junk", b"no cache"))
    return resume("empty.kvt", model, "--prompt", TEXT + " And", *flags)["keys"]


def is_close(keys, others):
    return np.allclose(keys, others, atol=0.02)


@pytest.mark.parametrize(
    ("made", "other", "factors"), [(SHORT, LONG, "short"), (LONG, SHORT, "long")]
)
def test_a_prefix_is_restored_only_under_its_own_factors(model, made, other, factors):
    assert capture(model, *made)["meta"] == {"rope-factors": factors}
    assert not is_close(fresh(model, *made), fresh(model, *other))
    for flags, restores in [(made, True), (other, False)]:
        got = resume("a.kvt", model, "--prompt", TEXT + " And", *flags)
        assert (got["restored_tokens"] > 0) == restores
        assert is_close(got["keys"], fresh(model, *flags))


def test_a_named_session_keeps_its_factors_until_it_outgrows_them(model):
    capture(model, *SHORT)
    got = resume("a.kvt", model, "s", "--prompt", " And")
    assert got["restored_tokens"] > 0
    assert is_close(got["keys"], fresh(model, *SHORT))
    got = resume("a.kvt", model, "s", "--prompt", " And", count=400)
    assert got["restored_tokens"] == 0
    assert is_close(got["keys"], fresh(model, *LONG))
    assert got["saved"]["meta"] == {"rope-factors": "long"}


def test_unrecorded_factors_are_not_trusted_until_they_are_labelled(model):
    run("pack", "a.kvt", cache(model, "s", 0, *LONG, characters=200), "-m", model)
    words = ["resume", "a.kvt", "-m", model, "--prompt", TEXT + " And", "-n", 1]
    assert "rope-factors=long" in run(*words).errors
    assert ask(*words)["restored_tokens"] == 0
    assert "never recorded" in run(*words, "s").errors
    run("label", "a.kvt", "s", "--meta", "rope-factors=long")
    assert ask(*words)["restored_tokens"] > 0


def test_a_file_past_the_original_context_has_the_long_factors(model):
    run("pack", "a.kvt", cache(model, "s", 0, characters=600), "-m", model)
    words = ["resume", "a.kvt", "-m", model, "--prompt", prose(0, 600), "-n", 1]
    assert ask(*words)["restored_tokens"] > 512


def test_short_factors_are_assumed_of_a_short_capture_that_recorded_none(model):
    capture(model, *SHORT)
    run("label", "a.kvt", "s", "--meta", "rope-factors=")
    assert resume("a.kvt", model, "s", "--prompt", " And")["restored_tokens"] > 0
    assert resume("a.kvt", model, "s", "--prompt", " And", count=400)["restored_tokens"] == 0


def test_serve_restores_only_what_has_the_factors_of_its_context(model):
    reused = []
    for context in (512, 2048, 512, 2048):
        with served(model, "-np", "1", "-c", context) as proxy:
            reused.append(proxy.complete(prose(0, 400), 2)["timings"]["cache_n"] > 0)
    assert reused == [False, False, True, True]


@pytest.mark.parametrize("flags", [[], ["--any-shape"]])
def test_serve_takes_any_shape_when_it_is_told_to(tiny, flags):
    """The server's file cannot be read, and the given model has another number of layers."""
    model, other = tiny("llama", "--layers", "2"), tiny("llama", "--layers", "3")
    with llama_server(model, "slots") as server, Relay(server.port) as relay:
        relay.tamper = lambda target, request, reply: reply.replace(bytes(model), b"/not/here.gguf")
        if not flags:
            words = ["--upstream", relay.url, "--slot-dir", "slots", "--port", 0, "-m", other]
            assert "layers" in run("serve", ARCHIVE, *words, status=5).errors
            return
        with proxy_for(relay, "-m", other, *flags) as proxy:
            proxy.complete(prose(0, 400), 2)
    assert len(ask("list", ARCHIVE)["sessions"]) == 1
