"""The commands with their model in a stock llama-server, and with no linked engine."""

import json
import os
import shutil
from pathlib import Path

import pytest
from harness import ask, cache, prose, refused, run, tokens_of, unpacked, write
from serving import SERVER, TEMPLATE, stock_server

QUIET = ["-t", 1, "--no-warmup", "--offline"]
GREEDY = ["-n", 12, "--temp", 0, "--ignore-eos"]


@pytest.fixture
def model(tiny):
    return tiny("llama", "--layers", "2")


def through(program=SERVER, *flags):
    return ["--server", program, "--", *QUIET, *flags]


def told(*words):
    """Works as `ask` does, for words that end with the server's."""
    return json.loads(run(words[0], "--json", *words[1:]).stdout)


@pytest.mark.parametrize("words", [("llama", "--layers", "2"), ("gemma3",), ("qwen35",)])
def test_it_generates_what_the_linked_engine_does(tiny, build, words, monkeypatch):
    model, text = tiny(*words), prose(1, 700)
    run("capture", "linked.kvt", "-m", model, "--name", "a", "-p", text)
    expected = ask("resume", "linked.kvt", "a", "-m", model, "-p", " sea", *GREEDY)
    monkeypatch.setenv("KVTRIE_ENGINE", "none")
    monkeypatch.setenv("TMPDIR", str(Path("scratch").absolute()))
    Path("scratch").mkdir()
    (session,) = told("capture", "x.kvt", "-m", model, "--name", "a", "-p", text, *through(build))[
        "sessions"
    ]
    assert (session["tokens"], session["origin"]) == (702, "computed")
    for archive in ("x.kvt", "linked.kvt"):
        found = told(
            "resume",
            archive,
            "a",
            "-m",
            model,
            "-p",
            " sea",
            *GREEDY,
            "--save",
            "b",
            *through(build),
        )
        assert (found["generated"], found["text"]) == (expected["generated"], expected["text"])
        assert found["restored_tokens"] == 702
        assert tokens_of(write("b", unpacked(archive, "b")))[-12:] == expected["generated"]
    assert not list(Path("scratch").iterdir())


def test_with_no_linked_engine_the_server_on_the_path_is_taken(model, monkeypatch):
    monkeypatch.setenv("KVTRIE_ENGINE", "none")
    script = write(
        "bin/llama-server",
        f'#!/bin/sh\necho "$@" >> started\nexec {shutil.which(SERVER)} "$@" -t 1\n'.encode(),
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent.absolute()}:{os.environ['PATH']}")
    run("capture", "x.kvt", "-m", model, "--name", "a", "-p", prose(1, 100), "--codec", "tokens")
    assert (
        len(tokens_of(write("a", run("unpack", "x.kvt", "a", "-m", model, "-o", "-").stdout)))
        == 102
    )
    assert Path("started").read_text().count("--host 127.0.0.1") == 2


def test_the_servers_usual_flags_count_as_kvtries_own(model):
    usual = [
        "-m",
        model,
        "-ctk",
        "q8_0",
        "-ctv",
        "q8_0",
        "--rope-freq-base",
        500,
        "-np",
        4,
        "--port",
        1,
        "--api-key",
        "secret",
    ]
    run("capture", "x.kvt", "--name", "a", "-p", prose(1, 100), *through(SERVER, *usual))
    assert "q8_0" in run("inspect", write("a", unpacked("x.kvt", "a"))).stdout.decode()
    resume = ["resume", "x.kvt", "a", "-m", model, "-p", "x", "-n", 1]
    refused(*resume, status=5)
    assert ask(*resume, "--rope-freq-base", 500)["restored_tokens"] == 102
    assert "64" in refused(
        "capture",
        "x.kvt",
        "--name",
        "b",
        "-p",
        prose(1, 100),
        *through(SERVER, "-m", model, "-c", 64),
        status=4,
    )


def test_chats_get_the_servers_own_template_with_their_tools(model):
    call = {"type": "function", "id": "1", "function": {"name": "tide", "arguments": "{}"}}
    chat = {
        "tools": [
            {"type": "function", "function": {"name": "tide", "parameters": {"z": 1, "a": 2}}}
        ],
        "messages": [
            {"role": "user", "content": "When?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "At noon"},
        ],
    }
    flags = ["--chat-template-file", write("t.jinja", TEMPLATE.encode())]
    capture = [
        "capture",
        "x.kvt",
        "-m",
        model,
        "--file",
        write("c.json", json.dumps(chat).encode()),
    ]
    assert "tools" in refused(*capture, status=4)
    run(*capture, *through(SERVER, *flags))
    with stock_server(model, "slots", *flags) as server:
        prompt = server.tokenize(server.call("/apply-template", chat)["prompt"], True)
    stored = tokens_of(write("a", unpacked("x.kvt", "c.json")))
    assert stored == prompt[: len(prompt) - len("<assistant>")]


def test_a_server_that_runs_lends_its_last_slot(model, tiny, monkeypatch):
    with stock_server(model, "slots", "-np", 2, "-ctk", "q8_0", "--api-key", "secret") as server:
        server.headers["Authorization"] = "Bearer secret"
        server.complete(prose(5, 200), 1, id_slot=0)
        upstream = ["--upstream", server.url, "--slot-dir", "slots"]
        capture = ["capture", "x.kvt", "--name", "a", "-p", prose(1, 300)]
        assert "401" in refused(*capture, *upstream, status=1)
        monkeypatch.setenv("LLAMA_API_KEY", "secret")
        assert ask(*capture, *upstream)["sessions"][0]["origin"] == "imported"
        assert (
            ask("resume", "x.kvt", "-p", prose(1, 320), *GREEDY, *upstream)["restored_tokens"]
            == 302
        )
        assert "q8_0" in refused(*capture, *upstream, "-ctk", "f16", status=2)
        assert "runs" in refused(*capture, *upstream, "-m", tiny("qwen2"), status=5)
        assert "--ctx-size" in refused(
            *capture[:-1], prose(1, 1500), "--replace", *upstream, status=4
        )
        assert server.complete(prose(5, 200), 1, id_slot=0)["timings"]["cache_n"] > 190
        assert server.complete(prose(1, 300), 1, id_slot=1)["timings"]["cache_n"] == 0
        Path("other").mkdir()
        assert "--slot-dir" in refused(*capture, *upstream[:-1], "other", status=2)
    assert "does not answer" in refused(*capture, *upstream, status=1)


def test_trouble_with_the_server_is_named(model):
    capture = ["capture", "x.kvt", "--name", "a", "-p", "Hello"]
    assert "no program" in refused(*capture, "-m", model, "--server", "missing", status=1)
    assert "--no-such" in refused(*capture, "-m", model, *through(SERVER, "--no-such"), status=1)
    assert "--model" in refused(*capture, *through(), status=2)
    assert "--server" in refused(*capture, "-m", model, "--", "-ngl", 99, status=2)
    assert "--slot-dir" in refused(*capture, "--upstream", "http://127.0.0.1:1", status=2)
    assert not Path("x.kvt").exists()


def test_words_after_two_dashes_are_still_operands_with_no_server(model):
    os.rename(cache(model, "a", 1), "-a")
    assert (
        json.loads(run("pack", "--json", "x.kvt", "--", "-a").stdout)["sessions"][0]["name"] == "-a"
    )


def test_the_environment_turns_rotation_off_in_the_server_too(model, monkeypatch):
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    result = told(
        "capture", "x.kvt", "-m", model, "--name", "a", "-p", "Hello", "-ctk", "q8_0", *through()
    )
    assert result["sessions"][0]["rotation"] is False


def test_train_says_that_a_servers_flags_need_a_server(tiny):
    words = ["train", "-o", "p.kvp", "--model", tiny("llama"), write("t.txt", b"text")]
    assert "need --server" in refused(*words, "--", "-t", "1", status=2)
