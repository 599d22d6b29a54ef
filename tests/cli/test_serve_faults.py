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
    SMALL_SERVER,
    STRESS,
    ask,
    free_port,
    names,
    refused,
    run,
    slot,
    stock_server,
    wait_until,
    write,
    write_adapter,
)
from serving import ARCHIVE, Judge, Proxy, Relay, conversation, proxy_for, served, warnings


def first_turn(model, *flags):
    with served(model, *flags) as proxy:
        return proxy.chat(conversation(1)).usage.prompt_tokens


@pytest.mark.parametrize(
    ("made_with", "other", "flags", "why"),
    [
        ([], ["--seed", "2"], [], None),
        ([], [], ["--rope-freq-base", "20000"], "off those that the server computes"),
        ([], [], ["-ctk", "q8_0"], "--cache-type-k"),
        (["-ctk", "q8_0"], [], ["-ctk", "q8_0"], "off those that the server computes"),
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
    with served(tiny("llama"), flags=["--save-idle", "0"]) as proxy:
        with open(ARCHIVE) as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            assert proxy.chat(conversation(1, 2)).reused >= known
            wait_until(warnings)
        proxy.wait_for_saves(1)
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


def disk_bytes(pid):
    """Of the archive, the slot files, and the files that the proxy has yet to name."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for path in [Path(ARCHIVE), *Path("slots").iterdir(), *Path(f"/proc/{pid}/fd").iterdir()]:
            if path.resolve().is_relative_to(Path.cwd()) and path.resolve().suffix != ".log":
                sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values())


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_max_size_bounds_the_peak(tiny, build, kind):
    limit, peak = 6 << 20, [0]
    run("pack", ARCHIVE, write("mine", slot(100)))
    with served(tiny(kind), "-np", "1", flags=["--max-size", limit], program=build) as proxy:

        def watch():
            while proxy.process.poll() is None:
                # Stopped, so that the sizes are of one moment.
                proxy.process.send_signal(signal.SIGSTOP)
                peak.append(disk_bytes(proxy.process.pid))
                proxy.process.send_signal(signal.SIGCONT)
                threading.Event().wait(0.002)

        watcher = threading.Thread(target=watch)
        watcher.start()
        for seed in range(1, 12):
            known = proxy.chat(conversation(seed, 2)).usage.prompt_tokens
        proxy.chat(conversation(20))
        assert proxy.chat(conversation(seed, 3)).reused >= known - 40
        assert proxy.counter("evicted_sessions") > 0
    watcher.join()
    assert limit / 2 < max(peak) <= limit
    assert "mine" in names(ARCHIVE) and not warnings()
    run("verify", ARCHIVE)


def test_too_small_a_max_size_is_named(tiny):
    with stock_server(tiny("llama"), "slots") as server:
        with proxy_for(server, "--max-size", "100K") as proxy:
            assert proxy.chat(conversation(1)).text and proxy.chat(conversation(2)).text
            assert proxy.stop() != 0
        assert "--max-size leaves no room" in warnings()[0]


def supervising(model, *flags):
    proxy = Proxy("--model", model, "--save-idle", "0", *flags, "--", *SMALL_SERVER, "-np", "2")
    proxy.children = Path(f"/proc/{proxy.process.pid}/task/{proxy.process.pid}/children")
    return proxy


def has_ended(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def test_one_command_runs_the_server_too(tiny, build):
    flags = ["--server", build, "--rope-freq-base", "20000"]
    with supervising(tiny("llama"), *flags) as proxy:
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
    with Proxy("--model", tiny("llama"), *flags[:2], "--", *SMALL_SERVER, *flags[2:]) as proxy:
        assert proxy.chat(conversation(1, 3)).reused > known


@pytest.mark.stress
@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_kills_at_random_moments(tiny, build, kind):
    model, judge, rng, committed = tiny(kind), Judge(), random.Random(1), set()
    for number in range(100 if STRESS else 5):
        with supervising(model, "--server", build, "--level", "2") as proxy:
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
        log = Path("proxy.log").read_text()
        committed |= {line.split("'")[1] for line in log.splitlines() if ": saved " in line}
        assert not committed or committed <= set(names(ARCHIVE))
    assert committed
    run("verify", ARCHIVE)
    judge.check(model, program=build)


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
    assert "profile" in error("--model", model, "--codec", "lossy", status=2)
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
