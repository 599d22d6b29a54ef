"""What `kvtrie serve` saves and restores, with real servers."""

import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import ask, names, prose, run, wait_until
from serving import (
    ARCHIVE,
    Judge,
    Relay,
    conversation,
    proxy_for,
    served,
    stock_server,
    warnings,
    with_last,
)

KINDS = ["llama", "gemma3", "qwen35"]  # plain, sliding-window and hybrid


@pytest.mark.parametrize("kind", KINDS)
def test_a_retried_an_edited_and_a_next_turn_after_a_restart(tiny, build, kind):
    # Long enough for the window's ring to have dropped its first cells.
    model, judge, flags = tiny(kind), Judge(), ["-np", "1", "-ub", "64"]
    first, second, third = (conversation(1, turns) for turns in (1, 2, 3))
    with served(model, *flags, program=build) as proxy:
        before_last = judge.chat(proxy, first).usage.prompt_tokens
        live = judge.chat(proxy, second, 200)
        assert proxy.counter("saves") == 0
    for messages, least in (
        (second, live.usage.prompt_tokens - 40),
        (with_last(second, "Something else."), before_last - 40),
        (third, live.usage.prompt_tokens - 40),
    ):
        with served(model, *flags, program=build) as proxy:
            # It leaves checkpoints in the slot, which are of no use to the restored state.
            judge.chat(proxy, [{"role": "user", "content": prose(9, 200)}])
            reply = judge.chat(proxy, messages)
            assert reply.reused >= least
            assert messages is not second or live.text.startswith(reply.text)
            # And again from the restored slot, further back.
            assert judge.chat(proxy, with_last(second, "Or this.")).reused >= before_last - 40
            judge.chat(proxy, with_last(first, "From the start."))
    assert not warnings()
    judge.check(model, program=build)
    run("verify", ARCHIVE)


def test_a_whole_window_is_not_rewound_past_its_restored_cells(tiny, build):
    model, judge = tiny("gemma3"), Judge()
    with served(model, "-np", "1", "-ub", "64", program=build) as proxy:
        judge.chat(proxy, conversation(1, 3))
    with served(model, "-np", "1", "--swa-full", program=build) as proxy:
        judge.chat(proxy, conversation(1, 4))
        assert proxy.counter("restores") == 1
        judge.chat(proxy, with_last(conversation(1, 2), "Back."))
    judge.check(model, program=build)


def test_a_hybrid_slot_is_never_asked_for_just_its_own_tokens(tiny, build):
    for _ in range(2):
        with served(tiny("qwen35"), "-np", "1", program=build) as proxy:
            assert len({proxy.chat(conversation(1), 1).text for _ in range(3)}) == 1


@pytest.mark.parametrize("slots", [[], ["-np", "1"], ["-np", "2"], ["--no-cache-idle-slots"]])
def test_interleaved_conversations_keep_their_prefixes(tiny, slots):
    model, judge, known = tiny("llama"), Judge(), {}
    for turns in ((1, 2), (3,)):
        with served(model, *slots) as proxy:
            for turn, seed in ((turn, seed) for turn in turns for seed in range(1, 6)):
                reply = judge.chat(proxy, conversation(seed, turn))
                assert reply.reused >= known.get(seed, 300 if known else 0)
                known[seed] = reply.usage.prompt_tokens
    assert not warnings()
    judge.check(model)


@pytest.mark.parametrize(
    ("kind", "slots"),
    [("llama", []), ("llama", ["--no-cache-idle-slots"]), ("qwen35", ["-np", "2"])],
)
def test_concurrent_clients(tiny, build, kind, slots):
    model, judge = tiny(kind), Judge()
    with served(model, "-c", "4096", *slots, flags=["--save-idle", "0.05"], program=build) as proxy:

        def talk(seed):
            return [judge.chat(proxy, conversation(seed, turn)) for turn in (1, 2, 3)]

        with ThreadPoolExecutor(5) as pool:
            talks = list(pool.map(talk, range(1, 6)))
    kept = [b.reused >= a.usage.prompt_tokens - 40 for t in talks for a, b in (t[:2], t[1:])]
    # A server that empties idle slots may get to any of them just as it becomes idle.
    assert all(kept) or not slots
    assert not warnings()
    judge.check(model, program=build)


def test_a_reply_that_ends_during_a_restore_is_saved_before_the_server_empties_its_slot(tiny):
    model, held = tiny("llama"), queue.Queue()
    with served(model) as proxy:
        proxy.chat(conversation(1))
    early, late = ([{"role": "user", "content": prose(seed, 200)}] for seed in (7, 8))

    def hold_chats(target, request, reply):
        if target.endswith("/chat/completions"):
            held.put(release := threading.Event())
            release.wait(60)
        return reply

    def end_late_chat_at_a_save(target, request, reply):
        if "action=save" in target:
            release_late.set()
            late_chat.result(60)
        return reply

    with (
        stock_server(model, "slots") as server,
        Relay(server.port) as relay,
        proxy_for(relay) as proxy,
        ThreadPoolExecutor(2) as pool,
    ):
        relay.tamper = hold_chats
        early_chat, release_early = pool.submit(proxy.chat, early), held.get(timeout=60)
        # This one empties the early one's slot, which the proxy must then expect.
        late_chat, release_late = pool.submit(proxy.chat, late), held.get(timeout=60)
        release_early.set()
        early_chat.result(60)
        relay.tamper = end_late_chat_at_a_save
        assert proxy.chat(conversation(1, 2)).reused > 0
        assert late_chat.done()
        assert proxy.chat(late).reused == late_chat.result().usage.prompt_tokens - 1
    assert not warnings()


def test_saves_come_when_idle_and_on_ctrl_c_but_not_at_every_turn(tiny):
    with stock_server(tiny("llama"), "slots") as server:
        with proxy_for(server) as proxy:
            for turns in (1, 2, 3):
                proxy.chat(conversation(1, turns))
            assert not Path(ARCHIVE).exists()
            assert proxy.stop(signal.SIGINT) == 0
        assert len(names(ARCHIVE)) == 1
        with proxy_for(server, "--save-idle", "0.1", "--meta", "host=here") as proxy:
            saves = proxy.counter("saves")
            reply = proxy.chat(conversation(1, 4))
            proxy.wait_for_saves(saves + 1)
            assert proxy.counter("restored_tokens") == reply.reused > 0
            assert proxy.counter("reused_tokens") == reply.reused
            assert proxy.counter("prompt_tokens") == reply.usage.prompt_tokens
            # Only the new tokens cost anything.
            largest = max(s["source_bytes"] for s in ask("list", ARCHIVE)["sessions"])
            assert 0 < proxy.counter("archive_written_bytes") < largest / 3
            proxy.stop(signal.SIGKILL)
    assert f"restored {reply.reused} from 'serve/" in Path("proxy.log").read_text()
    assert {"host": "here"} in [s["meta"] for s in ask("list", ARCHIVE)["sessions"]]


def test_what_a_killed_proxy_left_unsaved_is_rescued(tiny):
    with stock_server(tiny("llama"), "slots") as server:
        with proxy_for(server) as proxy:
            live = proxy.chat(conversation(1))
            proxy.stop(signal.SIGKILL)
        Path("slots/kvtrie-serve-0123.slot").write_text("left by a kill")
        Path("slots/mine.slot").write_text("the user's")
        with proxy_for(server) as proxy:
            assert proxy.chat(conversation(1, 2)).reused >= live.usage.prompt_tokens
    assert [path.name for path in Path("slots").iterdir()] == ["mine.slot"]


def test_a_server_that_restarts_or_sleeps_behind_the_proxy(tiny, build):
    model, options = tiny("llama"), {"program": build}
    with stock_server(model, "slots", **options) as server:
        proxy = proxy_for(server, "--save-idle", "0")
        known = proxy.chat(conversation(1)).usage.prompt_tokens
        proxy.wait_for_saves(1)
    options["port"] = server.port
    with proxy, stock_server(model, "slots", "--sleep-idle-seconds", "1", **options) as server:
        assert proxy.chat(conversation(1, 2)).reused >= known
        proxy.wait_for_saves(2)
        wait_until(lambda: server.call("/props")["is_sleeping"])
        assert proxy.chat(conversation(1, 3)).reused > known
        assert proxy.stop() == 0


@pytest.mark.parametrize("kind", KINDS)
def test_caches_survive_other_flags(tiny, kind):
    model, judge, known = tiny(kind), Judge(), 0
    changes = (["-np", "1", "-fa", "on"], ["-np", "2", "-fa", "off", "-ub", "16"], ["-fa", "on"])
    for turn, flags in enumerate(changes, 1):
        with served(model, *flags) as proxy:
            reply = judge.chat(proxy, conversation(1, turn))
            assert reply.reused >= known - 40
            known = reply.usage.prompt_tokens
    assert not warnings()
    judge.check(model)


@pytest.mark.parametrize("kind", [*KINDS, "q8_0"])
def test_caches_survive_an_upgrade(tiny, current, kind):
    flags = ["-ctk", kind, "-ctv", kind] if kind == "q8_0" else []
    model, judge, known = tiny("llama" if flags else kind), Judge(), 0
    # The older server cannot reuse the trimmed window that the newer one saves.
    builds = ["llama-server", current, *([] if kind == "gemma3" else ["llama-server"])]
    for turn, program in enumerate(builds, 1):
        with served(model, *flags, program=program) as proxy:
            reply = judge.chat(proxy, conversation(1, turn))
            assert reply.reused >= known - 40
            known = reply.usage.prompt_tokens
    assert not warnings()
    judge.check(model, *flags, tolerance=0.1 if flags else 0.02)


def test_a_captured_session_is_restored(tiny):
    text = prose(1, 400)
    run("capture", ARCHIVE, "--model", tiny("llama"), "--name", "manual", "--prompt", text)
    with served(tiny("llama")) as proxy:
        assert proxy.complete(text + " and so", 4)["timings"]["cache_n"] >= 400


@pytest.mark.parametrize("codec", ["model", "lossy"])
def test_other_codecs(tiny, codec):
    model = tiny("llama")
    flags = ["--codec", codec, "--model", model]
    if codec == "lossy":
        Path("text").write_text(prose(5, 3000))
        run(
            "train",
            "-o",
            "p.kvp",
            "--model",
            model,
            "text",
            "-c",
            "640",
            "--max-tokens",
            "2600",
            "--codec",
            "lossy",
        )
        flags += ["--profile", "p.kvp", "--quality", "low"]
    for turns in (1, 2):
        with served(model, flags=flags) as proxy:
            assert (proxy.chat(conversation(1, turns)).reused > 400) == (turns == 2)
    assert {session["codec"] for session in ask("list", ARCHIVE)["sessions"]} == {codec}
    with served(model, flags=["--model", model]) as proxy:
        assert (proxy.chat(conversation(1, 3)).reused > 400) == (codec == "model")
    assert not warnings()


def test_shifted_rows_are_kept_but_not_trusted(tiny):
    model, text = tiny("llama"), prose(1, 600)
    cut = text[:100] + text[300:] + prose(2, 250)
    with served(model, "-np", "1", "--cache-reuse", "32") as proxy:
        proxy.complete(text, 1)
        assert proxy.complete(cut, 1)["timings"]["cache_n"] > 300
    for flags, least, most in (([], 100, 110), (["--trust", "any"], 600, 700)):
        with stock_server(model, "slots") as server, proxy_for(server, *flags) as proxy:
            assert least <= proxy.complete(cut + ".", 1)["timings"]["cache_n"] <= most
            proxy.stop(signal.SIGKILL)
