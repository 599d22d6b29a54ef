"""Forgetting while `serve` runs, requests that are not to be stored, and isolated keys."""

import json
import signal
import urllib.error
from pathlib import Path

import pytest
from harness import SMALL_SERVER, Server, ask, names, prose, run, unpacked, wait_until, write
from remains import has_word
from serving import (
    ARCHIVE,
    SERVER,
    Chats,
    Judge,
    Proxy,
    conversation,
    conversations,
    proxy_for,
    stock_server,
    supervising,
    warnings,
    with_last,
)

SECRET = with_last(conversation(1), f"I have xanthopsia. {prose(7, 300)}")
# Every chat here begins with a system prompt of 300 tokens, and a few of the template's.
SHARED = 400


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_forget_reaches_the_archive_the_slots_and_the_servers_memory(tiny, current, architecture):
    model, judge = tiny(architecture, "--layers", "3"), Judge()
    later = [*SECRET, {"role": "assistant", "content": "Oh."}, {"role": "user", "content": "Why?"}]
    with supervising(model, "--save-idle", "1000", server_flags=("-np", "1")) as proxy:
        proxy.chat(SECRET)
        other = judge.chat(proxy, conversation(2, turns=3))
        # The last turn is only in the slot, and the first also in the server's own cache.
        proxy.chat(later)
        report = ask("forget", ARCHIVE, "--grep", "xanthopsia")
        assert [one["turns"] for one in report["conversations"]] == [2] and not report["remains"]
        assert not has_word(ARCHIVE, "xanthopsia")
        assert proxy.counter("server_restarts") == 1
        again = judge.chat(proxy, conversation(2, turns=3))
        assert again.reused >= other.reused + other.prefilled - 4
        assert proxy.chat(later, kvtrie_store=False).reused < SHARED
    assert not has_word(ARCHIVE, "xanthopsia")
    assert len(conversations()) == 1 and not warnings()
    assert "xanthopsia" not in Path("proxy.log").read_text()
    judge.check(model)
    run("verify", ARCHIVE)


def test_forget_takes_a_chat_before_there_is_any_archive(tiny):
    with supervising(tiny("llama"), "--save-idle", "1000") as proxy:
        proxy.chat(SECRET)
        assert len(ask("forget", ARCHIVE, "--grep", "xanthopsia")["conversations"]) == 1
    assert names(ARCHIVE) == []


def test_what_an_upstream_may_keep_is_told_and_is_never_saved_again(tiny, build):
    with stock_server(
        tiny("llama"), "slots", "-np", "2", "--cache-ram", "0", program=build
    ) as server:
        with proxy_for(server) as proxy:
            proxy.chat(SECRET)
            (line,) = ask("forget", ARCHIVE, "--grep", "xanthopsia")["remains"]
            assert "--upstream" in line and "restarted" in line
            assert proxy.chat(SECRET).reused == 0
        # Now the slot outlives the proxy, and no proxy hears of the removal.
        (line,) = ask("forget", ARCHIVE, "--grep", "xanthopsia")["remains"]
        with proxy_for(server) as proxy:
            proxy.chat(conversation(2))
    assert len(conversations()) == 1
    assert not has_word(ARCHIVE, "xanthopsia")


def test_forget_names_a_profile_that_stays(tiny):
    model = tiny("llama", "--layers", "2")
    run("capture", ARCHIVE, "--model", model, "--name", "long", "--prompt", prose(1, 3000))
    run("train", "-o", "p.kvp", ARCHIVE, "--codec", "exact")
    run(
        "capture",
        ARCHIVE,
        "--model",
        model,
        "--name",
        "b",
        "--prompt",
        prose(2, 900),
        "--profile",
        "p.kvp",
    )
    kept = unpacked(ARCHIVE, "b")
    (line,) = ask("forget", ARCHIVE, "long")["remains"]
    assert "profile of tiny" in line and unpacked(ARCHIVE, "b") == kept


@pytest.mark.parametrize("way", ["header", "kvtrie_store", "cache_prompt"])
def test_a_request_can_ask_not_to_be_stored(tiny, way):
    with supervising(tiny("llama", "--layers", "2"), "--save-idle", "0") as proxy:
        # Agents send this by habit, and mean another store.
        proxy.chat(conversation(2), store=False)
        proxy.wait_for_saves(1)
        body = {"messages": SECRET, "max_tokens": 4}
        if way == "header":
            proxy.headers["Cache-Control"] = "no-cache, No-Store"
        reply = proxy.call("/v1/chat/completions", body | ({} if way == "header" else {way: False}))
        assert (reply["timings"]["cache_n"] >= 300) == (way != "cache_prompt")
        for seed in (3, 4):
            proxy.chat(conversation(seed))
    assert len(conversations()) == 3
    assert not has_word(ARCHIVE, "xanthopsia")


def test_isolated_keys_reuse_only_their_own_and_what_the_owner_prepared(tiny, build):
    model, keys = tiny("llama", "--layers", "2"), ("--api-key", "ann-key,bob-key", "-np", "2")
    options = {"server_flags": keys, "program": build, "key": "ann-key"}
    with supervising(model, "--isolate", "keys", **options) as ann:
        bob = Chats(ann.port, "bob-key")
        whole = ann.chat(SECRET).prefilled
        assert bob.chat(SECRET).reused == 0
        ann.chat(conversation(2))
        assert bob.chat(conversation(2)).reused < SHARED
        assert ann.chat(SECRET).reused == whole - 1
        ann.chat(conversation(3, turns=3))
        # The server chooses the slot for this route, and for several prompts.
        body = {"system": SECRET[0]["content"], "messages": conversation(3, turns=3)[1:]}
        usage = bob.call("/v1/messages", body | {"max_tokens": 1})["usage"]
        assert usage["cache_read_input_tokens"] < SHARED
        ann.complete(prose(8, 300), 1)
        assert all(r["timings"]["cache_n"] < 20 for r in bob.complete([prose(8, 300), "Hi"], 1))
        ann.chat(conversation(4, turns=3))

    prepared = ["--system", "--name", "rules", "--prompt", prose(5, 500)]
    run("capture", ARCHIVE, "--model", model, "--server", build, *prepared)
    with supervising(model, "--isolate", "keys", **options) as ann:
        bob = Chats(ann.port, "bob-key")
        assert bob.chat(conversation(4, turns=3)).reused < SHARED
        assert ann.chat(conversation(4, turns=3)).prefilled == 1
        assert bob.chat([{"role": "system", "content": prose(5, 500)}, SECRET[1]]).reused > 500
    assert b"ann-key" not in Path(ARCHIVE).read_bytes()


def test_isolation_refuses_an_upstream_with_its_own_cache(tiny, current):
    with stock_server(tiny("llama"), "slots", "-np", "2") as server:
        words = ["--upstream", server.url, "--slot-dir", "slots", "--isolate", "keys"]
        assert "--cache-ram 0" in run("serve", ARCHIVE, "--port", "0", *words, status=2).errors


def test_the_metrics_need_the_key_even_while_the_server_is_away(tiny):
    with (
        stock_server(tiny("llama"), "slots", "--api-key", "key") as server,
        proxy_for(server, key="key") as proxy,
    ):
        assert proxy.counter("requests") == 0
        server.process.kill()
        wait_until(lambda: not server.is_healthy())
        assert proxy.counter("requests") == 0
        for key in (None, "wrong"):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                Server(proxy.port, key).fetch("/metrics")


def post_form(server, **fields):
    parts = [
        f'--b\r\nContent-Disposition: form-data; name="{k}"\r\n\r\n{v}\r\n'
        for k, v in fields.items()
    ]
    client = Server(server.port)
    client.headers = server.headers | {"Content-Type": "multipart/form-data; boundary=b"}
    return client.call("/completion", ("".join(parts) + "--b--\r\n").encode())


def test_odd_bodies_are_neither_stored_nor_given_another_keys_slot(tiny, current):
    keys, text = ("--api-key", "ann,bob", "-np", "2"), f"xanthopsia {prose(1, 300)}"
    flags = ("--isolate", "keys", "--save-idle", "1000")
    with supervising(tiny("llama", "--layers", "2"), *flags, server_flags=keys, key="ann") as ann:
        bob = Server(ann.port, "bob")
        ann.complete(prose(2, 300), 1)
        assert post_form(bob, prompt=prose(2, 300))["timings"]["cache_n"] == 0
        ann.complete(prose(3, 300), 1)
        body = json.dumps({"prompt": prose(3, 300), "n_predict": 1}).encode() + b"\0}"
        assert bob.call("/completion", body)["timings"]["cache_n"] < 20
        post_form(ann, prompt=text)
        assert "archive_written" not in bob.fetch("/metrics")
    assert not has_word(ARCHIVE, "xanthopsia")


def test_a_private_request_is_not_saved_by_the_proxy_after_a_killed_one(tiny):
    with stock_server(tiny("llama", "--layers", "2"), "slots", "-np", "2") as server:
        with proxy_for(server) as proxy:
            proxy.chat(SECRET, kvtrie_store=False)
            proxy.stop(signal.SIGKILL)
        with proxy_for(server) as proxy:
            proxy.chat(conversation(2))
    assert len(conversations()) == 1 and not list(Path("slots").iterdir())


def test_forget_ends_a_server_that_a_script_has_started(tiny):
    script = write("server.sh", f'#!/bin/sh\n{SERVER} "$@"\n'.encode())
    script.chmod(0o755)
    with Proxy("--", "./server.sh", "-m", tiny("llama"), *SMALL_SERVER, "-np", "1") as proxy:
        proxy.chat(SECRET)
        proxy.chat(conversation(2, turns=3))
        run("forget", ARCHIVE, "--grep", "xanthopsia")
        assert proxy.chat(SECRET).reused < SHARED
    assert not [line for line in warnings() if line.startswith("kvtrie")]


def test_edits_are_one_conversation_but_requests_with_the_same_examples_are_not(tiny):
    with supervising(tiny("llama", "--layers", "2"), "--save-idle", "0") as proxy:
        examples, chat = conversation(1, turns=3), conversation(2, turns=3)
        requests = [with_last(examples, question) for question in ("Soup?", "Taxes?", "Rent?")]
        for saves, messages in enumerate([*requests, chat[:2], chat, with_last(chat, "Taxes?")]):
            proxy.chat(messages)
            proxy.wait_for_saves(saves + 1)
    forgotten = ask("forget", ARCHIVE, "--grep", "Taxes?")["conversations"]
    assert [len(one["sessions"]) for one in forgotten] == [3, 1] and len(conversations()) == 2


def test_forget_names_an_edit_that_its_id_does_not_reach(tiny):
    with supervising(tiny("llama", "--layers", "2")) as proxy:
        assert "nothing is stored" in run("stats", ARCHIVE, status=1).errors
        for ending in ("teh sum?", "the sum?"):
            proxy.chat([{"role": "user", "content": f"{prose(1, 300)} What is {ending}"}])
    (line,) = ask("forget", ARCHIVE, conversations()[0]["id"])["remains"]
    assert conversations()[0]["id"] in line
