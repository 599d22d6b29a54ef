"""`kvtrie serve` trains the lossy codec by itself, and converts its sessions."""

import json
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from harness import ask, cache, names, prose, run, unpacked, wait_until, write
from serving import ARCHIVE, Relay, proxy_for, stock_server, supervising, warnings

LLAMA = ("llama", "--layers", "2", "--kv-heads", "1")
TOKENS = 700
EAGER = ["--save-idle", 0.05, "--train-after", 2000]
LOSSY = ["--codec", "lossy", *EAGER]


@pytest.fixture(autouse=True)
def no_linked_engine(monkeypatch):
    monkeypatch.setenv("KVTRIE_ENGINE", "none")


def prompt(seed, count=TOKENS):
    return [1, *np.random.default_rng(seed).integers(35, 129, count - 1).tolist()]


def log():
    return Path("proxy.log").read_text()


def codecs():
    return [session["codec"] for session in ask("list", ARCHIVE)["sessions"]]


def talk(proxy, seed, count=TOKENS):
    """Returns the reused tokens, once the slot has been stored."""
    saves = proxy.counter("saves")
    reused = proxy.complete(prompt(seed, count), 1)["timings"]["cache_n"]
    proxy.wait_for_saves(saves + 1)
    return reused


def talk_until_training(proxy, first=0):
    """Returns the number of conversations."""
    begun = log().count("whenever the server is idle")
    for count in range(1, 100):
        talk(proxy, first + count - 1)
        time.sleep(0.15)
        if log().count("whenever the server is idle") > begun:
            return count
    raise AssertionError("it never trains")


def wait_for(proxy, counter, count=1):
    wait_until(lambda: proxy.counter(counter) >= count or warnings(), proxy.process)
    assert not warnings()


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ((*LLAMA, "--experts", "4"), ["-np", 1]),
        (LLAMA, ["-ctk", "q8_0", "-ctv", "q8_0"]),
        (("gemma3", "--kv-heads", "1", "--window", "400"), []),
        (("qwen35", "--kv-heads", "1"), []),
        (("deepseek2", "--layers", "2"), ["-np", 2]),
    ],
    ids=["experts", "q8_0", "window", "hybrid", "MLA"],
)
def test_from_an_empty_archive_to_lossy_sessions(tiny, current, words, flags):
    with supervising(tiny(*words), *LOSSY, server_flags=flags) as proxy:
        count = talk_until_training(proxy)
        assert set(codecs()) == {"exact"}
        before = ask("inspect", ARCHIVE)["bytes"]["rows"]
        wait_for(proxy, "converted_sessions", count)
        assert proxy.counter("profiles_trained") == 1
        assert talk(proxy, 0, TOKENS + 50) == TOKENS
        talk(proxy, 100)
    assert set(codecs()) == {"lossy"}
    sizes = ask("inspect", ARCHIVE)["bytes"]
    assert sizes["rows"] + sizes["lossy_rows"] + sizes["refinements"] < before / 2
    assert log().count("trained a profile") == 1 and not warnings()
    assert not list(Path().glob("*.training.*"))
    run("verify", ARCHIVE)


def test_only_the_sessions_that_it_stored_under_these_flags_are_converted(tiny, build):
    model = tiny(*LLAMA)
    run("pack", ARCHIVE, cache(model, "packed", 1), "-m", model, "--name", "serve/packed")
    with supervising(model, "--save-idle", 0.05, program=build) as proxy:
        talk(proxy, 50)
    others = {name: unpacked(ARCHIVE, name) for name in names(ARCHIVE)}
    with supervising(model, *LOSSY, program=build, server_flags=["-np", 1]) as proxy:
        talk(proxy, 0, TOKENS - 100)
        count = talk_until_training(proxy)
        wait_for(proxy, "converted_sessions", count)
        assert {name: unpacked(ARCHIVE, name) for name in others} == others
        # The earlier turn has gone, and the space of all exact rows with it.
        assert codecs().count("exact") == 2 and codecs().count("lossy") == count
        wait_until(lambda: ask("inspect", ARCHIVE)["bytes"]["reclaimable"] < 100_000)
        known = set(names(ARCHIVE))
        assert talk(proxy, 1, TOKENS + 100) == TOKENS
        (continued,) = set(names(ARCHIVE)) - known
        assert ask("list", ARCHIVE, continued)["sessions"][0]["codec"] == "lossy"
    assert not warnings()


def test_decoded_rows_whose_session_is_gone_are_stored_exactly(tiny):
    model = tiny(*LLAMA)
    with supervising(model, *LOSSY, server_flags=["-np", 1]) as proxy:
        count = talk_until_training(proxy)
        wait_for(proxy, "converted_sessions", count)
        talk(proxy, 100)
        kept = max(ask("list", ARCHIVE)["sessions"], key=lambda one: one["modified_ns"])["name"]
        talk(proxy, 0, TOKENS + 50)
        run("remove", ARCHIVE, *(set(names(ARCHIVE)) - {kept}))
        run("compact", ARCHIVE)
        talk(proxy, 0, TOKENS + 100)
        sessions = {one["codec"]: one["origin"] for one in ask("list", ARCHIVE)["sessions"]}
    assert sessions == {"lossy": "imported", "exact": "continued"}
    assert "must be stored exactly" in log()


class ProbeWatch:
    """Sees the probes go by, and calls `on_probe` with each one's number before its reply."""

    def __init__(self, relay, on_probe=lambda number: None):
        self.prompts, self.on_probe = [], on_probe
        relay.tamper = self.see

    def see(self, target, request, reply):
        tokens = json.loads(request)["prompt"] if target == "/completion" else [0]
        if tokens[0] == 259:
            self.prompts.append(tokens)
            self.on_probe(len(self.prompts))
        return reply


def odds(server, tokens):
    reply = server.complete(tokens, 1, n_probs=5)
    return reply["timings"]["cache_n"], [
        top["logprob"] for top in reply["completion_probabilities"][0]["top_logprobs"]
    ]


@pytest.mark.parametrize("flags", [["-np", 1], []], ids=["one slot", "default"])
def test_a_request_interrupts_a_probe_and_nothing_keeps_its_rows(tiny, flags):
    model, in_probe = tiny(*LLAMA), threading.Event()
    with (
        stock_server(model, "slots", "--cache-ram", 100, *flags) as server,
        Relay(server.port) as relay,
    ):
        expected = odds(server, prompt(0, TOKENS + 1))[1]
        watch = ProbeWatch(
            relay, lambda number: number % 5 == 0 and (in_probe.set(), time.sleep(0.2))
        )
        with proxy_for(relay, *LOSSY) as proxy:
            talk_until_training(proxy)
            for _ in range(3):
                in_probe.clear()
                assert in_probe.wait(60)
                before = len(watch.prompts)
                reused, found = odds(proxy, prompt(0, TOKENS + 1))
                assert reused >= TOKENS - 1 and found == pytest.approx(expected, abs=0.005)
                assert len(watch.prompts) <= before + 1
        # Even one who knew a probe's tokens would find none of its rows.
        assert {odds(server, tokens)[0] for tokens in watch.prompts[4::5][:1]} == {0}
        assert max(odds(server, tokens)[0] for tokens in watch.prompts[4::5][1:]) <= 9
    assert not warnings()


def test_a_kill_in_a_probe_harms_nobody_and_training_goes_on(tiny):
    model = tiny(*LLAMA)
    with (
        stock_server(model, "slots", "--cache-ram", 100, "-np", 1) as server,
        Relay(server.port) as relay,
    ):
        expected = [odds(server, prompt(seed, TOKENS + 1))[1] for seed in range(12)]
        with proxy_for(relay, *LOSSY) as proxy:
            ProbeWatch(relay, lambda number: number == 60 and proxy.process.kill())
            count = talk_until_training(proxy)
            assert proxy.process.wait(60) == -signal.SIGKILL
        steps = json.loads(Path(f"{ARCHIVE}.training.json").read_text())["steps"]
        assert {f"old {number}" for number in range(4)} <= set(steps)
        # The slot still holds the probe. It is put back after each client that has come directly.
        server.save("probe")
        for seed in range(count):
            assert odds(server, prompt(seed, TOKENS + 1))[1] == pytest.approx(
                expected[seed], abs=0.005
            )
            server.restore("probe")
        stored, watch = names(ARCHIVE), ProbeWatch(relay)
        with proxy_for(relay, *LOSSY) as proxy:
            wait_for(proxy, "converted_sessions", count)
        assert names(ARCHIVE) == stored
        # Each probe and each trial has a disguise of its own. All of training takes over 110.
        assert len({tuple(tokens[8:20]) for tokens in watch.prompts}) < 80


def test_a_server_that_fails_in_training_leaves_the_sessions_exact(tiny):
    with stock_server(tiny(*LLAMA), "slots") as server, Relay(server.port) as relay:
        relay.tamper = lambda target, request, reply: reply.replace(
            b'"top_logprobs"', b'"other_things"'
        )
        with proxy_for(relay, *LOSSY) as proxy:
            talk_until_training(proxy)
            wait_until(warnings, proxy.process)
            assert talk(proxy, 0, TOKENS + 50) == TOKENS
    (line,) = warnings()
    assert "stay" in line and "probabilities" in line
    assert set(codecs()) == {"exact"} and ask("inspect", ARCHIVE)["profile_bytes"] == 0


def test_a_sample_that_misses_the_setting_stays_exact(tiny):
    """The server's answers are spoilt, in another way after each restore."""
    passes = []

    def spoil(target, request, reply):
        if target.endswith("restore"):
            passes.append(json.loads(request)["filename"])
        if b'"top_logprobs"' not in reply:
            return reply
        body = json.loads(reply)
        noise = np.random.default_rng(len(passes))
        for top in body["completion_probabilities"][0]["top_logprobs"]:
            top["logprob"] += noise.normal(0, 0.5)
        return json.dumps(body).encode()

    model = tiny(*LLAMA)
    run(
        "train",
        "-o",
        "p.kvp",
        "-m",
        model,
        write("text", prose(1, 690).encode()),
        "--codec",
        "lossy",
    )
    flags = ["--when-full", "lossy", "--max-size", "1G", "--profile", "p.kvp", "--save-idle", 0.05]
    with stock_server(model, "slots") as server, Relay(server.port) as relay:
        relay.tamper = spoil
        with proxy_for(relay, *flags) as proxy:
            talk(proxy, 0)
            wait_until(warnings, proxy.process)
    (line,) = warnings()
    assert "misses the setting" in line and codecs() == ["exact"]


@pytest.mark.parametrize(
    ("flags", "server_flags", "why"),
    [
        (["--max-size", "600K"], [], "--max-size"),
        ([], ["-ctk", "q4_0", "-ctv", "q4_0"], "q8_0"),
        ([], [], "tokens to train"),
    ],
)
def test_one_line_says_why_the_sessions_stay_exact(tiny, flags, server_flags, why):
    with supervising(tiny(*LLAMA), *LOSSY, *flags, server_flags=server_flags) as proxy:
        for seed in range(2):
            talk(proxy, seed, 300)
            wait_until(
                lambda: why in log().partition("listening on")[2] or warnings(), proxy.process
            )
    lines = [line for line in log().splitlines() if line.startswith("kvtrie:") and "exact" in line]
    assert len(lines) == 1 and why in lines[0]
    assert set(codecs()) == {"exact"}


def test_when_full_older_sessions_become_lossy_before_any_is_evicted(tiny):
    limit = 6 << 20
    with supervising(tiny(*LLAMA), "--when-full", "lossy", "--max-size", limit, *EAGER) as proxy:
        count = talk_until_training(proxy)
        wait_for(proxy, "profiles_trained")
        assert set(codecs()) == {"exact"}
        while not proxy.counter("evicted_sessions"):
            talk(proxy, count)
            count += 1
            assert 512 * Path(ARCHIVE).stat().st_blocks <= limit and count < 400
        sessions = sorted(ask("list", ARCHIVE)["sessions"], key=lambda one: one["modified_ns"])
        assert count > 2 * limit / (TOKENS * 512)
        order = [session["codec"] for session in sessions]
        assert order == sorted(order, reverse=True) and 1 <= order.count("exact") <= 3
        assert talk(proxy, count - 10, TOKENS + 50) == TOKENS
    assert not warnings()


def test_it_trains_again_once_a_better_profile_would_pay(tiny):
    flags = ["--codec", "lossy", "--max-kl", 0.0001, "--save-idle", 0.01, "--train-after", 2000]
    with supervising(
        tiny("llama", "--layers", "1", "--kv-heads", "1"), *flags, server_flags=["-np", 1]
    ) as proxy:
        count = talk_until_training(proxy)
        wait_for(proxy, "converted_sessions", count)
        for seed in range(100, 1000):
            talk(proxy, seed, 2000)
            if "a better profile" in log():
                break
        talk_until_training(proxy, 1000)
        wait_for(proxy, "profiles_trained", 2)
        wait_until(lambda: set(codecs()) == {"lossy"}, proxy.process)
    run("verify", ARCHIVE)
