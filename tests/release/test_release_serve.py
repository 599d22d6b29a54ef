"""The proxy keeps the routes, counters and replies of release 1.0.

That release adds no header to the server's replies. It sets only the Content-Type of its own.
"""

import contextlib
import http.client
import json
import re
import signal
import subprocess

import pytest
from harness import PROGRAM, SMALL_SERVER, Server, free_port, llama_server, names, prose, wait_until
from json_shapes import check
from serving import Relay

# Each is a key of --json, and /metrics has it as kvtrie_NAME_total.
COUNTERS = [
    "requests",
    "prompt_tokens",
    "reused_tokens",
    "restores",
    "restored_tokens",
    "restore_seconds",
    "saves",
    "save_seconds",
    "archive_written_bytes",
    "slot_file_written_bytes",
    "evicted_sessions",
    "warnings",
    "server_restarts",
]
TEXT = prose(0, 100)
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1}
# A cached route has a request, and a key of the server's reply to it.
CACHED_ROUTES = {
    "/v1/chat/completions": (CHAT, "choices"),
    "/chat/completions": (CHAT, "choices"),
    "/v1/completions": ({"prompt": TEXT, "max_tokens": 1}, "choices"),
    "/completions": ({"prompt": TEXT, "n_predict": 1}, "content"),
    "/completion": ({"prompt": TEXT, "n_predict": 1}, "content"),
    "/v1/messages": (CHAT, "content"),
    "/v1/responses": ({"input": TEXT, "max_output_tokens": 1}, "output"),
}
PASSED_ROUTES = {
    "/health": (None, "status"),
    "/props": (None, "total_slots"),
    "/v1/models": (None, "data"),
    "/tokenize": ({"content": TEXT}, "tokens"),
    "/detokenize": ({"tokens": [50]}, "content"),
    "/apply-template": (CHAT, "prompt"),
    "/slots/0?action=erase": ({}, "n_erased"),
}


def send(proxy, method, route, body=None, headers=None):
    """Returns the reply and its body, whatever its status."""
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=120)
    ) as connection:
        connection.request(method, route, body, headers or {})
        reply = connection.getresponse()
        return reply, reply.read()


def counter(proxy, name):
    return float(re.search(f"^kvtrie_{name}_total (.*)", proxy.fetch("/metrics"), re.M)[1])


@contextlib.contextmanager
def running(folder, *words):
    """Runs a proxy on a port that is chosen here, so that its log need not be read."""
    proxy = Server(free_port())
    command = [PROGRAM, "serve", "x.kvt", "--json", "-t", 1, "--port", proxy.port, *words]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        proxy.process = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, cwd=folder)

    def answers():
        with contextlib.suppress(ConnectionError):
            return send(proxy, "GET", "/metrics")

    with proxy.process:
        try:
            wait_until(answers, proxy.process)
            yield proxy
        finally:
            proxy.process.terminate()
            proxy.process.wait(120)


def supervising(model, folder):
    return running(folder, "-m", model, "--", *SMALL_SERVER, "-np", 1, "--metrics")


@pytest.fixture(scope="module")
def proxy(tiny, tmp_path_factory):
    with supervising(tiny("llama", "--layers", "2"), tmp_path_factory.mktemp("serve")) as proxy:
        yield proxy


@pytest.mark.parametrize("route", CACHED_ROUTES)
def test_a_cached_route_is_answered_and_its_prompt_is_read(proxy, route):
    body, key = CACHED_ROUTES[route]
    before = counter(proxy, "prompt_tokens")
    assert key in proxy.call(route, body)
    wait_until(lambda: counter(proxy, "prompt_tokens") >= before + len(TEXT), proxy.process)


@pytest.mark.parametrize("route", PASSED_ROUTES)
def test_another_route_is_answered_by_the_server(proxy, route):
    body, key = PASSED_ROUTES[route]
    assert key in proxy.call(route, body)


def test_a_reply_is_streamed(proxy):
    request = json.dumps(CHAT | {"stream": True})
    reply, body = send(proxy, "POST", "/v1/chat/completions", request)
    assert reply.headers.get_content_type() == "text/event-stream"
    assert body.rstrip().endswith(b"data: [DONE]")


def test_metrics_has_the_counters_beside_those_of_the_server(proxy):
    lines = proxy.fetch("/metrics").splitlines()
    assert any(line.startswith("llamacpp:") for line in lines)
    for name in COUNTERS:
        assert f"# TYPE kvtrie_{name}_total counter" in lines
        assert counter(proxy, name) >= 0


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_slots_and_prints_the_totals(tiny, tmp_path, how):
    with supervising(tiny("llama", "--layers", "2"), tmp_path) as proxy:
        proxy.complete(TEXT, 1)
        proxy.process.send_signal(how)
        totals = json.loads(proxy.process.communicate(timeout=120)[0])
    assert proxy.process.returncode == 0
    check(totals, dict.fromkeys(COUNTERS, float))
    assert totals["requests"] == totals["saves"] == 1
    (name,) = names("x.kvt")
    assert name.startswith("serve/")


def test_requests_and_replies_pass_unchanged_until_the_server_is_away(tiny, tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(llama_server(tiny("llama", "--layers", "2"), "slots"))
        with Relay(server.port) as relay:
            words = ["--upstream", relay.url, "--slot-dir", "slots"]
            front = stack.enter_context(running(tmp_path, *words))
            relay.echoes = True
            headers = {"Content-Type": "text/x", "X-Mine": "mine"}
            for method in "GET", "PUT", "DELETE", "OPTIONS":
                reply, _ = send(front, method, "/unknown?a=b", b"", headers)
                assert reply.status == 207
                assert reply.headers["X-Saw"].split() == [method, "/unknown?a=b", "text/x", "mine"]
            for route in "/infill", "/v1/embeddings", "/slots/0?action=save", "/unknown":
                reply, body = send(front, "POST", route, b'{"a":1}', headers)
                assert (reply.status, json.loads(body)["a"]) == (207, 1)
        reply, body = send(front, "POST", "/completion", b'{"prompt":"a"}')
        assert (reply.status, reply.headers.get_content_type()) == (503, "application/json")
        error = {"code": 503, "message": str, "type": "unavailable_error"}
        check(json.loads(body), {"error": error})
        reply, body = send(front, "GET", "/metrics")
        assert (reply.status, reply.headers.get_content_type()) == (200, "text/plain")
        assert b"kvtrie_requests_total" in body
