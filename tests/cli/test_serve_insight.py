"""What `serve` tells of itself: its totals, its misses and its dashboard."""

import http.client
import re
from pathlib import Path

from harness import ask, prose, run, wait_until
from serving import ARCHIVE, conversation, conversations, dashboard_target, supervising, with_last


def test_the_totals_outlast_restarts_and_compaction(tiny):
    model = tiny("llama")
    for _ in range(3):
        with supervising(model) as proxy:
            reply = proxy.chat(conversation(1, system=700))
        run("compact", ARCHIVE)
    totals = ask("stats", ARCHIVE)
    assert (totals["requests"], totals["restores"]) == (3, 2)
    assert totals["restored_tokens"] == totals["reused_tokens"] == 2 * reply.reused
    assert totals["prefill_seconds_saved"] > 0
    assert re.search(r"requests +3\n", run("stats", ARCHIVE).stdout.decode())


def notes_of_misses():
    return [
        line for line in Path("proxy.log").read_text().splitlines() if "a prompt missed" in line
    ]


def test_a_clock_in_the_system_prompt_is_told_once_and_quoted_only_by_show(tiny):
    with supervising(tiny("llama", "--layers", "2"), "--save-idle", "0") as proxy:
        for minute in range(4):
            system = {"role": "system", "content": f"It is noon plus {minute}. {prose(0, 600)}"}
            proxy.chat([system, {"role": "user", "content": "Hello"}])
            proxy.wait_for_saves(minute + 1)
    (line,) = notes_of_misses()
    assert re.search(r"differs from a stored chat at token \d+, in the system prompt", line)
    (miss,) = ask("stats", ARCHIVE)["misses"]
    assert miss["count"] == 3
    assert "noon" not in Path("proxy.log").read_text() + run("stats", ARCHIVE).stdout.decode()
    assert "noon plus ▶" in run("show", ARCHIVE, miss["session"]).errors


def test_another_cache_type_is_told_once_and_plainly(tiny):
    model = tiny("llama", "--layers", "2")
    for flags in ((), ("-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on")):
        with supervising(model, server_flags=("-np", "1", *flags)) as proxy:
            for seed in range(3):
                proxy.chat([{"role": "user", "content": prose(seed, 400)}])
    (line,) = notes_of_misses()
    assert "cache type f16, and the server has q8_0" in line
    assert "warning" not in Path("proxy.log").read_text()


def test_the_dashboard_needs_its_token_and_its_host_and_changes_nothing(tiny):
    def get(target, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", proxy.port)
        connection.request(method, target, headers={"Origin": "http://other.test"} | headers)
        reply = connection.getresponse()
        reply.text = reply.read().decode()
        connection.close()
        return reply

    model, flags = tiny("llama", "--layers", "2"), ("-np", "1", "--api-key", "key")
    with supervising(
        model, "--dashboard", "--save-idle", "0", server_flags=flags, key="key"
    ) as proxy:
        target = dashboard_target()
        assert "Nothing is stored yet" in get(target).text
        proxy.chat(with_last(conversation(1), "Is <b>this</b> bold?"))
        proxy.wait_for_saves(1)
        page = get(target)
        assert page.status == 200 and "Is &#60;b&#62;this&#60;/b&#62; bold?" in page.text
        assert not [name for name in page.headers if name.lower().startswith("access-control")]
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert "There are none" in get(f"{target}&grep=%22%3E%3Cscript%3E").text
        assert "<script" not in get(f"{target}&grep=%22%3E%3Cscript%3E").text
        assert prose(0, 300).strip() in get(f"{target}&show={conversations()[0]['id']}").text
        assert get(f"{target}&show=none").status == 404

        for wrong in ("/kvtrie/", "/kvtrie/?token=", "/kvtrie/?token=key", target[:-1]):
            assert get(wrong, Authorization="Bearer key").status == 401
        assert get(target, Host="rebound.test").status == 403
        assert get(target, "POST").status == get(target, "OPTIONS").status == 405
        wait_until(lambda: ask("stats", ARCHIVE)["requests"] == 1)
    with supervising(model) as proxy:
        assert get(target).status == 404
