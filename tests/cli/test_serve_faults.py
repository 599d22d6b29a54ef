"""Whatever goes wrong around `kvtrie serve`, no reply is wrong and no session is lost."""

import contextlib
import fcntl
import json
import os
import random
import signal
import socket
import threading
from pathlib import Path

import openai
import pytest
from harness import (
    CURRENT_SERVER,
    STRESS,
    ask,
    free_port,
    names,
    refused,
    run,
    wait_until,
    write,
    write_adapter,
)
from reference.slots import read_state
from serving import (
    ARCHIVE,
    Judge,
    Relay,
    conversation,
    proxy_for,
    served,
    stock_server,
    supervising,
    warnings,
)


def first_turn(model, *flags):
    with served(model, *flags) as proxy:
        return proxy.chat(conversation(1)).usage.prompt_tokens


@pytest.mark.parametrize(
    ("made_with", "other", "flags", "why"),
    [
        ([], ["--seed", "2"], [], None),
        ([], [], ["--rope-freq-base", "20000"], "off those that the server computes"),
        ([], [], ["-ctk", "q8_0"], None),
        (
            ["-ctk", "q8_0"],
            [],
            ["-ctk", "q8_0"],
            "rotates K and V differently" if CURRENT_SERVER else "off those",
        ),
    ],
    ids=["weights", "rope", "type", "rotation"],
)
def test_another_servers_rows_are_not_restored(tiny, monkeypatch, made_with, other, flags, why):
    first_turn(tiny("llama"), *made_with)
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    model, judge = tiny("llama", *other), Judge()
    with served(model, *flags) as proxy:
        assert judge.chat(proxy, conversation(1, 2)).reused <= 32
    assert [why in line for line in warnings()] == ([True] if why else [])
    judge.check(model, *flags, tolerance=0.1)


def test_the_model_is_the_servers_own_whatever_the_flag_says(tiny):
    ours, other, judge = tiny("llama"), tiny("llama", "--seed", "2"), Judge()
    with stock_server(ours, "slots") as server:
        proxy = proxy_for(server, "--model", ours, "--save-idle", "0")
        proxy.chat(conversation(1))
        proxy.wait_for_saves(1)
    with proxy, stock_server(other, "slots", port=server.port):
        assert judge.chat(proxy, conversation(1, 2)).reused == 0
        assert proxy.stop() == 0
    assert "which is not" in warnings()[0]
    assert len({s["model"]["fingerprint"] for s in ask("list", ARCHIVE)["sessions"]}) == 2
    judge.check(other)


def test_each_scale_of_an_adapter_has_its_own_sessions(tiny):
    model, adapter = tiny("llama"), "a.gguf"
    write_adapter(adapter, 1)
    with served(model, "-np", "1", "--lora", adapter) as proxy:
        full = proxy.chat(conversation(1))
        assert proxy.chat(conversation(1), lora=[{"id": 0, "scale": 0}]).odds != full.odds
        proxy.fetch("/lora-adapters", b'[{"id": 0, "scale": 0.5}]')
        assert proxy.chat(conversation(1)).reused == 0
        proxy.fetch("/lora-adapters", b'[{"id": 0, "scale": 1}]')
        again = proxy.chat(conversation(1))
        assert again.reused > 400 and again.odds == pytest.approx(full.odds, abs=0.02)
    with served(model) as proxy:
        assert proxy.chat(conversation(1)).reused == 0
    assert not warnings()


@pytest.mark.parametrize("harm", ["rows", "cut", "garbage"])
def test_a_damaged_archive_means_a_plain_prefill(tiny, harm):
    model, judge = tiny("llama"), Judge()
    first_turn(model)
    content = Path(ARCHIVE).read_bytes()
    half = len(content) // 2
    damaged = {"rows": content[:half] + bytes(64) + content[half + 64 :], "cut": content[:half]}
    write(ARCHIVE, damaged.get(harm, b"not an archive" * 1000))
    with stock_server(model, "slots") as server, proxy_for(server) as proxy:
        assert judge.chat(proxy, conversation(1, 2)).reused == 0
        assert (proxy.stop() == 0) == (harm == "rows")
    assert warnings()
    judge.check(model)
    if harm == "rows":
        with served(model) as proxy:
            assert proxy.chat(conversation(1, 3)).reused > 600


def test_a_save_waits_for_another_writer(tiny):
    known = first_turn(tiny("llama"))
    with served(tiny("llama"), "-np", "1", flags=["--save-idle", "0"]) as proxy:
        with open(ARCHIVE) as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            assert proxy.chat(conversation(1, 2)).reused >= known
            wait_until(warnings)
            # The slot file waits, and serves meanwhile.
            proxy.chat(conversation(3))
            assert proxy.chat(conversation(1, 3)).reused > known + 100
            assert proxy.counter("saves") == 0
        proxy.wait_for_saves(2)
        run("compact", ARCHIVE)
        assert proxy.chat(conversation(2)).reused > 300
    assert "another command is writing" in warnings()[0]


@pytest.mark.parametrize("fault", ["cut short", "could not write", "emptied"])
def test_a_failed_save_is_not_stored(tiny, fault):
    modes = []

    def tamper(target, request, reply):
        if "action=save" not in target:
            return reply
        path = Path("slots", json.loads(request)["filename"])
        modes.append(path.stat().st_mode & 0o777)
        if fault == "cut short":
            os.truncate(path, path.stat().st_size - 1)
        lies = {"could not write": {"n_written": 0}, "emptied": {"n_saved": 0}}
        return json.dumps(json.loads(reply) | lies.get(fault, {})).encode()

    with stock_server(tiny("llama"), "slots", "-np", "1") as server, Relay(server.port) as relay:
        with proxy_for(relay) as proxy:
            relay.tamper = tamper
            proxy.chat(conversation(1))
            assert proxy.chat(conversation(2)).text
            proxy.stop()
        assert not Path(ARCHIVE).exists() and not list(Path("slots").iterdir())
    assert fault in warnings()[0]
    assert set(modes) == {0o600}


def has_ended(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def test_one_command_runs_the_server_too(tiny, build):
    flags = ["--rope-freq-base", "20000"]
    with supervising(tiny("llama"), "--save-idle", "0", *flags, program=build) as proxy:
        assert Path(ARCHIVE + ".slots").stat().st_mode & 0o777 == 0o700
        known = proxy.chat(conversation(1)).usage.prompt_tokens
        proxy.wait_for_saves(1)
        os.kill(int(proxy.children.read_text()), signal.SIGKILL)
        wait_until(lambda: proxy.counter("server_restarts") and proxy.is_healthy())
        assert proxy.chat(conversation(1, 2)).reused >= known
        child = int(proxy.children.read_text())
        assert proxy.stop(signal.SIGINT) == 0
    assert has_ended(child) and not Path(ARCHIVE + ".slots").exists()
    # The flag reached the server, and is the same identity on either side of the dashes.
    with supervising(tiny("llama"), server_flags=flags, program=build) as proxy:
        assert proxy.chat(conversation(1, 3)).reused > known


def removals_in(archive):
    return read_state(Path(archive).read_bytes()[:8192]).removals


@pytest.mark.stress
@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_kills_at_random_moments(tiny, kind):
    model, judge, rng = tiny(kind), Judge(), random.Random(1)
    committed, removals = set(), 0
    for number in range(100 if STRESS else 5):
        # The sessions outgrow this limit, so some kills fall into an eviction.
        with supervising(model, "--save-idle", "0", "--level", "2", "--max-size", "24M") as proxy:
            if number % 4 == 1:  # a slow machine would else be killed before it saved anything
                judge.chat(proxy, conversation(30 + number))
                proxy.wait_for_saves(1)
            child = int(proxy.children.read_text())
            victim = rng.choice([child, proxy.process.pid])
            killer = threading.Timer(rng.uniform(0, 0.7), os.kill, (victim, signal.SIGKILL))
            killer.start()
            with contextlib.suppress(openai.APIError):
                while killer.is_alive():
                    judge.chat(proxy, conversation(rng.randrange(1, 30), rng.randrange(1, 4)))
            killer.join()
            proxy.stop(signal.SIGKILL)
        wait_until(lambda child=child: has_ended(child))
        lines = Path("proxy.log").read_text().splitlines()
        Path("proxy.log").unlink()
        committed |= {line.split("'")[1] for line in lines if ": saved " in line}
        if not committed:
            continue
        # Each session that is gone must have had a removal committed for it.
        kept, now = set(names(ARCHIVE)), removals_in(ARCHIVE)
        assert len(committed - kept) <= now - removals
        committed, removals = kept, now
        run("verify", ARCHIVE, "--quick")
    assert committed and (removals or not STRESS)
    run("verify", ARCHIVE)
    judge.check(model)


def test_a_wrong_set_up_is_named_at_once(tiny):
    model = tiny("llama")
    Path("other").mkdir()

    def error(*words, status):
        return refused("serve", ARCHIVE, "--port", "0", *words, status=status)

    assert "--model" in error(status=2)
    assert "--slot-dir" in error("--upstream", "127.0.0.1:1", status=2)
    assert "plain http" in error("--upstream", "https://127.0.0.1", "--slot-dir", ".", status=2)
    assert "is no folder" in error("--upstream", "127.0.0.1:1", "--slot-dir", "none", status=1)
    assert "before --" in error("--model", model, "--", "--host", "127.0.0.1", status=2)
    assert "no program" in error("--model", model, "--server", "./none", status=1)
    assert "no cache" in error("--model", model, "--codec", "tokens", status=2)
    assert "--max-size" in error("--model", model, "--when-full", "lossy", status=2)
    assert "--codec lossy" in error("--model", model, "--train-after", 5000, status=2)
    words = ["serve", ARCHIVE, "--port", "0", "--model", model, "--", "--no-such-flag"]
    assert "before it was ready" in run(*words, status=1).errors.splitlines()[-1]
    port = free_port()
    words = ["serve", ARCHIVE, "--port", port, "--upstream", f"127.0.0.1:{port}", "--slot-dir", "."]
    assert "both" in refused(*words, status=2)
    with socket.create_server(("127.0.0.1", port), reuse_port=True):
        assert "in use" in refused(*words, status=1)
    with stock_server(model, "slots") as server:
        line = error("--upstream", server.url, "--slot-dir", "other", status=2)
        assert "another folder" in line
    assert not Path(ARCHIVE).exists() and not Path(ARCHIVE + ".slots").exists()
