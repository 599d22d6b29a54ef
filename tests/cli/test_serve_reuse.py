"""With `kvtrie serve`, no request reuses less than it does with no proxy."""

import json
import re
from pathlib import Path

import pytest
from harness import prose, wait_until
from serving import (
    TEMPLATE,
    Chats,
    Relay,
    conversation,
    proxy_for,
    served,
    stock_server,
    supervising,
    warnings,
)

SYSTEM = {"role": "system", "content": prose(0, 500)}


def user(seed, characters=80):
    return {"role": "user", "content": f"{seed} {prose(seed, characters)}"}


def trimmed_history():
    turns = [
        part for n in range(6) for part in (user(n, 150), {"role": "assistant", "content": "."})
    ]
    for n in range(3, 7):
        yield [SYSTEM, *turns[2 * n - 6 : 2 * n - 1]]
        yield [user(100 + n)]


def new_chats():
    for seed in range(3):
        yield [SYSTEM, user(seed)]
        yield [SYSTEM, user(seed), {"role": "assistant", "content": "."}, user(10 + seed)]


def far_edit():
    """The edit lies further back than the ring of a window reaches while other slots are full."""
    for seed in range(3):
        yield [user(seed, 200)]
    text = prose(9, 1500)
    yield [{"role": "user", "content": text}]
    yield [{"role": "user", "content": text[:900] + "?"}]


@pytest.mark.parametrize(
    ("kind", "workload", "flags"),
    [
        ("llama", trimmed_history, ["--cache-reuse", "64"]),
        ("llama", trimmed_history, ["--cache-reuse", "64", "-np", "1"]),
        ("qwen35", new_chats, []),
        ("gemma3", new_chats, ["-np", "1"]),
        ("gemma3", far_edit, []),
    ],
)
def test_no_request_reuses_less(tiny, current, kind, workload, flags):
    model, flags = tiny(kind), ["-c", "8192", *flags]
    with stock_server(model, "slots", *flags) as server:
        alone = [Chats(server.port).chat(messages, 1) for messages in workload()]
    with supervising(model, server_flags=flags) as proxy:
        ours = [proxy.chat(messages, 1) for messages in workload()]
    assert max(reply.reused for reply in alone) > (700 if kind == "llama" else 500)
    assert min(a.reused - b.reused for a, b in zip(ours, alone, strict=True)) >= -32
    assert not warnings()


def test_chats_that_fit_the_shared_cells_are_left_in_their_slots(tiny, current):
    flags = ["-c", "4096", "--kv-unified-per-slot", "1024"]
    with supervising(tiny("llama"), server_flags=flags) as proxy:
        for turn in range(3):
            for seed in range(3):
                reply = proxy.complete(f"{seed}{prose(seed, 900)}"[: 600 + 50 * turn], 1)
                assert reply["timings"]["cache_n"] >= (600 if turn else 0)
        assert proxy.counter("saves") == proxy.counter("restores") == 0


def test_chats_that_cannot_be_cached_keep_a_slot_each(tiny, build):
    # A prompt in this form may have pictures, so kvtrie does not read it.
    def ask(proxy, seed, length):
        prompt = {"prompt_string": f"{seed}{prose(seed, 600)}"[:length]}
        return proxy.complete(prompt, 1)["timings"]["cache_n"]

    with supervising(tiny("llama"), program=build) as proxy:
        assert [ask(proxy, seed, 300) < 32 for seed in (1, 2)] == [True, True]
        assert [ask(proxy, seed, 400) >= 290 for seed in (1, 2)] == [True, True]


def test_a_draft_model_keeps_its_state_through_a_restore(tiny, build):
    model = tiny("llama")
    flags = [
        "-np",
        "1",
        "-md",
        model,
        "--spec-type",
        "draft-simple",
        "--spec-draft-p-min",
        "0",
        "-td",
        "1",
    ]
    with served(model, *flags, program=build) as proxy:
        live = proxy.chat(conversation(1), 40).timings
    with served(model, *flags, program=build) as proxy:
        restored = proxy.chat(conversation(1), 40).timings
    assert restored["cache_n"] > 400 and not warnings()
    # The older server does not save the draft's state, and need only survive.
    shares = [
        t["draft_n_accepted"] / t["draft_n"] for t in (live, restored) if build != "llama-server"
    ]
    assert not shares or shares[1] >= shares[0] - 0.1 > 0.5


@pytest.mark.parametrize("flags", [[], ["--no-slots"]])
def test_a_slot_is_saved_before_the_server_sleeps(tiny, flags):
    with supervising(tiny("llama"), server_flags=["--sleep-idle-seconds", "2", *flags]) as proxy:
        known = proxy.chat(conversation(1)).usage.prompt_tokens
        wait_until(lambda: proxy.call("/props")["is_sleeping"])
        proxy.tokenize("This wakes it.")
        assert proxy.chat(conversation(1, 2)).reused >= known
    assert not warnings()


def test_a_sleep_that_comes_before_the_save_is_told_of(tiny):
    with served(tiny("llama"), "--sleep-idle-seconds", "1") as proxy:
        proxy.chat(conversation(1))
        wait_until(lambda: proxy.call("/props")["is_sleeping"])
        proxy.chat(conversation(1, 2))
    assert "went to sleep" in warnings()[0]


def test_one_failed_call_for_the_properties_loses_nothing(tiny):
    with (
        stock_server(tiny("llama"), "slots") as server,
        Relay(server.port) as relay,
        proxy_for(relay) as proxy,
    ):
        known = proxy.chat(conversation(1)).usage.prompt_tokens
        relay.tamper = lambda target, request, reply: b"<" if target == "/props" else reply
        assert proxy.chat(conversation(1, 2)).reused >= known
        del relay.tamper
        assert proxy.chat(conversation(1, 3)).reused > known + 100
        assert proxy.counter("restores") == 0
    assert not warnings()


@pytest.mark.parametrize(
    "block", [{"type": "tool_reference", "tool_name": "book"}, {"type": "document", "source": {}}]
)
def test_other_blocks_in_a_tool_result_are_cached(tiny, build, block):
    Path("t.jinja").write_text(TEMPLATE)
    call = {"type": "tool_use", "id": "1", "name": "book", "input": {}}
    content = [{"type": "text", "text": "Found."}, block]
    messages = [user(1, 300), {"role": "assistant", "content": [call]}]
    messages.append(
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}],
        }
    )
    tools = [{"name": "book", "input_schema": {"type": "object"}}]
    with served(tiny("llama"), "--chat-template-file", "t.jinja", program=build) as proxy:
        usage = json.loads(
            proxy.fetch("/v1/messages", {"messages": messages, "tools": tools, "max_tokens": 1})
        )["usage"]
    (tokens,) = re.findall(r"/v1/messages 200: .*?(\d+) tokens", Path("proxy.log").read_text())
    assert int(tokens) == usage["input_tokens"] + usage["cache_read_input_tokens"]
