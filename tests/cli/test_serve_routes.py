"""Clients of `kvtrie serve` get the server's own answers, on every route."""

import http.client
import json
import urllib.error
from pathlib import Path

import openai
import pytest
from harness import free_port, prose, wait_until
from serving import (
    ARCHIVE,
    TEMPLATE,
    Chats,
    Proxy,
    Relay,
    conversation,
    proxy_for,
    served,
    stock_server,
    warnings,
)

SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}, "at": {"type": "integer"}}}
TOOL = {"name": "book", "description": "Books a flight.", "parameters": SCHEMA}
SYSTEM, QUESTION, ANSWER = prose(0, 200), prose(1, 80), prose(2, 80)
ARGUMENTS = '{"to":"Oslo"}'


def by_chat(proxy, more):
    call = {"id": "1", "type": "function", "function": {"name": "book", "arguments": ARGUMENTS}}
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": "1", "content": ANSWER + more})
    tools = [{"type": "function", "function": TOOL}]
    stream = proxy.client.chat.completions.create(
        model="m", messages=messages, tools=tools, max_tokens=4, temperature=0, stream=True
    )
    timings = list(stream)[-1].timings
    return timings["cache_n"], timings["prompt_n"]


def by_completions(proxy, more):
    prompt = SYSTEM + QUESTION + more
    timings = proxy.client.completions.create(model="m", prompt=[prompt], max_tokens=4).timings
    return timings["cache_n"], timings["prompt_n"]


def by_tokens(proxy, more):
    body = {"prompt": [1, 50, SYSTEM + more], "n_predict": 4, "stream": True, "id_slot": -1}
    text = proxy.fetch("/completion", b"\xef\xbb\xbf" + json.dumps(body).encode() + b"\r\n")
    timings = json.loads(text.rpartition("data: ")[2])["timings"]
    return timings["cache_n"], timings["prompt_n"]


def by_messages(proxy, more):
    call = {"type": "tool_use", "id": "1", "name": "book", "input": json.loads(ARGUMENTS)}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text_block(ANSWER + more)]}
    messages = [{"role": "user", "content": QUESTION}]
    messages.append({"role": "assistant", "content": [text_block("Well."), call]})
    messages.append({"role": "user", "content": [result]})
    stamp = f"x-anthropic-billing-header: cch={len(more):05x};"
    body = {"system": [text_block(stamp), text_block(SYSTEM)], "messages": messages}
    body["tools"] = [{"name": "book", "description": "Books.", "input_schema": SCHEMA}]
    usage = proxy.call("/v1/messages", body | {"max_tokens": 4})["usage"]
    return usage["cache_read_input_tokens"], usage["input_tokens"]


def by_responses(proxy, more):
    items = [{"role": "user", "content": QUESTION}]
    items.append({"type": "function_call", "call_id": "1", "name": "book", "arguments": ARGUMENTS})
    items.append({"type": "function_call_output", "call_id": "1", "output": ANSWER + more})
    tools = [{"type": "function"} | TOOL]
    usage = proxy.client.responses.create(
        model="m", instructions=SYSTEM, input=items, tools=tools, max_output_tokens=4
    ).usage
    reused = usage.input_tokens_details.cached_tokens
    return reused, usage.input_tokens - reused


def text_block(text):
    return {"type": "text", "text": text}


def status_of(server, route, body=None):
    try:
        return 200, server.fetch(route, body)
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_every_route_is_cached(tiny, build):
    Path("t.jinja").write_text(TEMPLATE)
    routes = (by_messages, by_chat, by_completions, by_messages, by_tokens, by_responses)
    lengths = {}
    for more in ("", " And more."):
        with served(tiny("llama"), "--chat-template-file", "t.jinja", program=build) as proxy:
            for route in routes:
                reused, prefilled = route(proxy, more)
                # All but the template's tail.
                assert reused >= lengths.get(route, 0) - 20, route
                lengths.setdefault(route, reused + prefilled)
    assert not warnings()


def test_what_cannot_be_cached_costs_no_slot_its_state(tiny, build):
    others = [
        ("/completion", {"prompt": ["one", "two", "three"], "n_predict": 1}),
        ("/v1/completions", {"prompt": "one", "n": 2, "max_tokens": 1}),
        ("/slots/0?action=erase", {"filename": ""}),
    ]
    with served(tiny("llama"), "-np", "2", "-c", "4096", program=build) as proxy:
        known = [proxy.chat(conversation(seed)).usage.prompt_tokens for seed in (1, 2)]
        for turn, (route, body) in enumerate(others, 2):
            proxy.call(route, body)
            replies = [proxy.chat(conversation(seed, turn)) for seed in (1, 2)]
            assert all(reply.reused >= least for reply, least in zip(replies, known, strict=True))
            known = [reply.usage.prompt_tokens for reply in replies]
        assert proxy.complete("Mine.", 1, id_slot=1)["id_slot"] == 1
        assert proxy.chat(conversation(1, 4), cache_prompt=False).reused == 0


def test_errors_are_the_servers_own(tiny):
    bad = [
        ("/v1/chat/completions", b"{not json"),
        ("/v1/chat/completions", b"{}"),
        ("/v1/chat/completions", {"messages": 3}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "x" * 3000}]}),
        ("/v1/responses", {"input": 7}),
        ("/completion", {"prompt": [10**6]}),
        ("/nowhere", {"a": 1}),
        ("/nowhere", None),
    ]
    with stock_server(tiny("llama"), "slots") as server, proxy_for(server) as proxy:
        known = proxy.chat(conversation(1)).usage.prompt_tokens
        answers = [status_of(proxy, *request) for request in bad]
        assert proxy.chat(conversation(1, 2)).reused >= known
        assert proxy.stop() == 0
        assert answers == [status_of(server, *request) for request in bad]
        assert all(status >= 400 for status, _ in answers)


def test_a_client_without_the_key_causes_no_cache_work(tiny, build):
    with stock_server(tiny("llama"), "slots", "--api-key", "s3cret", program=build) as server:
        with proxy_for(server, key="s3cret") as proxy:
            known = proxy.chat(conversation(1)).usage.prompt_tokens
            for stranger in (Chats(proxy.port), Chats(proxy.port, "wrong")):
                with pytest.raises(openai.AuthenticationError):
                    stranger.chat(conversation(2))
                for route, body in (("/completion", {"prompt": [5]}), ("/embedding", b"1")):
                    assert status_of(stranger, route, body)[0] == 401
                assert status_of(stranger, "/metrics")[0] == 401
            assert proxy.counter("requests") == 1
            assert not Path(ARCHIVE).exists()
        server.headers["Authorization"] = "Bearer s3cret"
        server.complete("Something else.", 1)
        with proxy_for(server, key="s3cret") as proxy:
            with pytest.raises(openai.AuthenticationError):
                Chats(proxy.port).chat(conversation(1, 2))
            assert proxy.counter("restores") == 0
            assert proxy.chat(conversation(1, 2)).reused >= known
    assert "cret" not in Path("proxy.log").read_text()


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_ends_the_generation(tiny, stream):
    flags = ["-np", "1", "--context-shift"]
    with stock_server(tiny("llama"), "slots", *flags) as server:
        with proxy_for(server) as proxy:
            body = {"prompt": prose(1, 100), "ignore_eos": True, "stream": stream}
            connection = http.client.HTTPConnection("127.0.0.1", proxy.port)
            connection.request("POST", "/completion", json.dumps(body))  # it has no end
            if stream:
                with connection.getresponse() as reply:
                    assert reply.readline().startswith(b"data: ")
            else:
                wait_until(lambda: server.call("/slots")[0]["is_processing"])
            connection.close()
            assert proxy.chat(conversation(1)).text
        assert "/completion broken off" in Path("proxy.log").read_text()


def test_other_routes_pass_as_they_are():
    with Relay(free_port()) as relay:
        Path("slots").mkdir()
        with Proxy("--upstream", relay.url + "/v1/", "--slot-dir", "slots") as proxy:
            status, body = status_of(proxy, "/v1/chat/completions", {"messages": []})
            assert status == 503 and json.loads(body)["error"]["message"]
            relay.echoes = True
            form = b'--b\r\nContent-Disposition: form-data; name="f"\r\n\r\n\xff\0\r\n--b--\r\n'
            for method, kind, body in (
                ("POST", "multipart/form-data; boundary=b", form),
                ("POST", "application/x-www-form-urlencoded", b"[" * 100_000),
                ("PUT", "text/plain", b"x" * (5 << 20)),
                ("DELETE", "text/plain", b""),
                ("OPTIONS", "text/plain", b""),
                ("GET", "text/plain", b""),
            ):
                connection = http.client.HTTPConnection("127.0.0.1", proxy.port)
                headers = {"Content-Type": kind, "X-Mine": "a%20b", "Range": "bytes=1-2"}
                target = "/completion?x=a%2Fb+c&x"
                connection.request(method, target, body or None, headers)
                reply = connection.getresponse()
                assert (reply.status, reply.read()) == (207, body)
                assert reply.getheader("X-Saw") == f"{method} {target} {kind} a%20b bytes=1-2"
                connection.close()
