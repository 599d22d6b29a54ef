"""No client of `kvtrie serve`, and no hung server, holds up the others or gets past a guard."""

import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import free_port, prose, refused, wait_until
from serving import ARCHIVE, Proxy, Relay, conversation, proxy_for, stock_server, supervising

ENDLESS = {"prompt": prose(1, 100), "ignore_eos": True, "stream": True}


def begin(port, route, body=None, headers=None, host="127.0.0.1"):
    connection = http.client.HTTPConnection(host, port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", route, data, headers or {})
    return contextlib.closing(connection)


def status_of(*words, **options):
    with begin(*words, **options) as connection:
        return connection.getresponse().status


def busy_slots(server):
    return sum(slot["is_processing"] for slot in server.call("/slots"))


@pytest.fixture
def network_address():
    """An address of this machine that is not the loopback one."""
    found = [a for *_, (a, _) in socket.getaddrinfo(socket.gethostname(), 0, socket.AF_INET)]
    with contextlib.suppress(OSError):
        lines = Path("/proc/net/fib_trie").read_text().splitlines()
        found += [a.split()[-1] for a, b in itertools.pairwise(lines) if "host LOCAL" in b]
    if not (found := [address for address in found if not address.startswith("127.")]):
        pytest.skip("NOT TESTED from the network: this machine has only the loopback address")
    return found[0]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/api/show", {}),
        ("/v1/chat/completions", b"{bad"),
        ("/completion", {"prompt": "hi", "n_predict": 1, "id_slot": 0}),
        ("/completion", {"prompt": "hi", "n_predict": 1, "n_cmpl": 4}),
    ],
    ids=["unknown route", "malformed", "busy slot", "all slots"],
)
def test_an_odd_request_is_overtaken(tiny, route, body):
    with (
        supervising(tiny("llama"), server_flags=["-np", "4", "--context-shift"]) as proxy,
        begin(proxy.port, "/completion", ENDLESS | {"id_slot": 0}) as stream,
    ):
        wait_until(lambda: busy_slots(proxy))
        with begin(proxy.port, route, body):
            assert all(proxy.complete(prose(seed, 50), 1)["tokens"] for seed in range(5))
        assert stream.getresponse().readline().startswith(b"data: ")


def test_a_client_that_stops_reading_gives_its_slot_back(tiny):
    with supervising(tiny("llama", "--layers", "1"), server_flags=["-np", "1"]) as proxy:
        # The reply is larger than the sockets' buffers.
        with begin(
            proxy.port, "/completion", ENDLESS | {"n_predict": 700, "n_probs": 250}
        ) as stalled:
            wait_until(lambda: proxy.counter("requests"))
            assert proxy.chat(conversation(1)).text
            reply = stalled.getresponse().read()
        assert len(reply) > 8 << 20 and b'"stop":true' in reply


def test_a_generation_that_outlives_its_client_is_left_alone(tiny, current):
    with supervising(
        tiny("llama"), "--save-idle", "0", server_flags=["-np", "2", "--context-shift"]
    ) as proxy:
        with begin(proxy.port, "/completion", ENDLESS, {"X-Conversation-Id": "a"}) as stream:
            stream.getresponse().readline()
        wait_until(lambda: proxy.counter("requests"))
        for seed in range(3):
            proxy.complete(f"{seed}{prose(seed, 100)}", 1)
        proxy.wait_for_saves(3)
        assert busy_slots(proxy) == 1


def test_a_hung_server_holds_neither_the_metrics_nor_the_end(tiny):
    with stock_server(tiny("llama"), "slots") as server, proxy_for(server) as proxy:
        proxy.chat(conversation(1))
        server.process.send_signal(signal.SIGSTOP)
        with begin(proxy.port, "/completion", {"prompt": "hi"}):
            assert proxy.counter("requests") == 1
            assert proxy.stop() != 0
    assert "slot 0 was not saved" in Path("proxy.log").read_text()


@pytest.mark.parametrize("where", ["flag", "environment"])
def test_a_prefix_with_a_key(tiny, monkeypatch, where):
    flags = ["--api-key", "s3cret", *(["--api-prefix", "/llm"] if where == "flag" else [])]
    if where == "environment":
        monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/llm")
    with supervising(tiny("llama"), server_flags=flags, key="s3cret") as proxy:
        proxy.call("/llm/completion", {"prompt": prose(1, 100), "n_predict": 1})
    assert ": saved " in Path("proxy.log").read_text()


def test_the_key_is_checked_before_the_body_is_sent(tiny):
    with supervising(tiny("llama"), server_flags=["--api-key", "s3cret"], key="s3cret") as proxy:
        for route in ("/completion", "/tokenize"):
            assert status_of(proxy.port, route, b"", {"Content-Length": "50000000"}) == 401
        too_large = {"Content-Length": "200000000", "Authorization": "Bearer s3cret"}
        assert status_of(proxy.port, "/completion", b"", too_large) == 413
        assert proxy.counter("refused_requests") == 1


def test_under_a_memory_cap_too_much_gets_503_and_the_others_go_on(tiny):
    capped = ["sh", "-c", 'ulimit -v 400000; exec "$@"', "sh"]
    with stock_server(tiny("llama"), "slots") as server, proxy_for(server, before=capped) as proxy:
        assert status_of(proxy.port, "/completion", b" " * (90 << 20)) == 503
        assert status_of(proxy.port, "/completion", b"[" + b"{}," * (3 << 20) + b"0]") >= 400
        known = proxy.chat(conversation(1)).usage.prompt_tokens
        with contextlib.ExitStack() as stack:
            for _ in range(100):
                stack.enter_context(socket.create_connection(("127.0.0.1", proxy.port))).send(
                    b"GET"
                )
            assert status_of(proxy.port, "/health") == 503
        wait_until(proxy.is_healthy)
        assert proxy.chat(conversation(1, 2)).reused >= known


def test_descriptors_and_threads_are_given_back(tiny):
    with supervising(tiny("llama", "--layers", "1"), "--save-idle", "0") as proxy:

        def held():
            return sum(
                len(os.listdir(f"/proc/{proxy.process.pid}/{what}")) for what in ("fd", "task")
            )

        before = held()
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda n: proxy.complete(f"{n % 9}{prose(n % 9, 50 + n)}", 1), range(90)))
        wait_until(lambda: held() <= before + 1)


@pytest.mark.parametrize("flags", [["--tools", "all"], ["--agent"], ["--ui_mcp_proxy"], []])
def test_tools_are_not_opened_to_the_network_with_no_key(tiny, monkeypatch, flags):
    if not flags:
        monkeypatch.setenv("LLAMA_ARG_MCP_SERVERS_JSON", "{}")
    words = ["serve", ARCHIVE, "--model", tiny("llama"), "--server", "./none", "--port", "0"]
    assert "--api-key" in refused(*words, "--host", "0.0.0.0", "--", *flags, status=2)
    for ours, theirs in (
        ([], []),
        (["--host", "0.0.0.0"], ["--api-key", "k"]),
        (["--host", "0.0.0.0", "--allow-unauthenticated-tools"], []),
    ):
        assert "no program" in refused(*words, *ours, "--", *flags, *theirs, status=1)


def test_the_tools_of_an_upstream_are_not_reached_from_the_network(network_address):
    Path("slots").mkdir()
    with (
        Relay(free_port()) as relay,
        Proxy("--upstream", relay.url, "--slot-dir", "slots", "--host", "0.0.0.0") as proxy,
    ):
        relay.echoes = True
        for route in ("/tools", "/%74ools?a", "/llm/tools", "/cors-proxy"):
            assert status_of(proxy.port, route, b"{}") == 207
            assert status_of(proxy.port, route, b"{}", host=network_address) == 403


def test_origins_are_judged_as_the_server_alone_would(tiny, current, network_address):
    flags = ["--cors-origins", "http://app.example"]
    with supervising(tiny("llama"), "--host", "0.0.0.0", server_flags=flags) as proxy:

        def status(host, **headers):
            return status_of(
                proxy.port, "/completion", {"prompt": "hi", "n_predict": 1}, headers, host
            )

        assert status(network_address) == 200
        assert status(network_address, Origin=f"http://{network_address}:{proxy.port}") == 200
        assert status(network_address, Origin="http://app.example") == 200
        assert status(network_address, Origin="http://other.example") == 403
        assert status("127.0.0.1", Host="rebound.example") == 403
