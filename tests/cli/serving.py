"""What the tests of `kvtrie serve` share."""

import contextlib
import http.client
import http.server
import re
import signal
import subprocess
import threading
from pathlib import Path

import harness
import openai
import pytest
from harness import CURRENT_SERVER, SMALL_SERVER, Server, prose, wait_until

ARCHIVE = "a.kvt"
SERVER = CURRENT_SERVER or "llama-server"
# The tiny models have no template, and the default one ignores tools.
TEMPLATE = """{% if tools %}<tools>{{ tools | tojson }}{% endif %}
{% for m in messages %}<{{ m.role }}>{{ m.content }}
{%- for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}</>
{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""


def stock_server(*words, program=SERVER, **options):
    return harness.stock_server(*words, program=program, **options)


class Chats(Server):
    """Through the official client."""

    def __init__(self, port, key=None):
        super().__init__(port, key)
        transport = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=self.url + "/v1", api_key=key or "none", max_retries=0, http_client=transport
        )

    def chat(self, messages, count=6, **more):
        reply = self.client.chat.completions.create(
            model="m",
            messages=messages,
            max_tokens=count,
            temperature=0,
            logprobs=True,
            top_logprobs=5,
            extra_body=more,
        )
        reply.text = reply.choices[0].message.content
        reply.reused = reply.timings["cache_n"]
        reply.prefilled = reply.timings["prompt_n"]
        reply.odds = [top.logprob for top in reply.choices[0].logprobs.content[0].top_logprobs]
        return reply


class Proxy(Chats):
    def __init__(self, *words, key=None, before=()):
        self.log = Path("proxy.log")
        with self.log.open("a") as log:
            start = log.tell()
            command = [
                *before,
                harness.PROGRAM,
                "serve",
                ARCHIVE,
                "--port",
                "0",
                "-t",
                "1",
                *map(str, words),
            ]
            self.process = subprocess.Popen(command, stderr=log)
        address = re.compile(rb"kvtrie: listening on http://[\d.]+:(\d+)\n")
        found = wait_until(lambda: address.search(self.log.read_bytes(), start), self.process)
        super().__init__(int(found[1]), key)

    def counter(self, name):
        return float(re.search(f"^kvtrie_{name}_total (.*)", self.fetch("/metrics"), re.M)[1])

    def wait_for_saves(self, count):
        wait_until(lambda: self.counter("saves") >= count, self.process)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(120)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        try:
            assert error or self.process.poll() is not None or self.stop() == 0
        finally:
            self.process.kill()
            self.process.wait()
            print(self.log.read_text())


class Relay(http.server.ThreadingHTTPServer):
    """Stands before a server, and lets `tamper(target, request, reply)` change its replies."""

    echoes = False
    tamper = staticmethod(lambda target, request, reply: reply)

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = 207, body
            if not self.server.echoes:
                connection = http.client.HTTPConnection("127.0.0.1", self.server.behind)
                with contextlib.closing(connection):
                    try:
                        connection.request(self.command, self.path, body or None)
                    except ConnectionError:
                        return
                    response = connection.getresponse()
                    status = response.status
                    reply = self.server.tamper(self.path, body, response.read())
            self.send_response(status)
            seen = [self.headers.get(name, "") for name in ("Content-Type", "X-Mine", "Range")]
            self.send_header("X-Saw", " ".join([self.command, self.path, *seen]))
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = do_PUT = do_DELETE = do_OPTIONS = answer

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.behind = behind
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def proxy_for(server, *flags, **options):
    idle = [] if "--save-idle" in flags else ["--save-idle", "1000"]
    return Proxy("--upstream", server.url, "--slot-dir", "slots", *idle, *flags, **options)


@contextlib.contextmanager
def served(model, *server_flags, flags=(), **options):
    """A new server with a new proxy, which saves and leaves no file when they end."""
    with stock_server(model, "slots", *server_flags, **options) as server:
        with proxy_for(server, *flags) as proxy:
            yield proxy
        assert not list(Path("slots").iterdir())


def supervising(model, *flags, server_flags=("-np", "2"), program=SERVER, **options):
    """A proxy that runs the server itself."""
    proxy = Proxy(
        "--model", model, "--server", program, *flags, "--", *SMALL_SERVER, *server_flags, **options
    )
    proxy.children = Path(f"/proc/{proxy.process.pid}/task/{proxy.process.pid}/children")
    return proxy


def warnings():
    return [line for line in Path("proxy.log").read_text().splitlines() if "warning:" in line]


def conversation(seed, turns=1, system=300):
    """All begin with the same system prompt."""
    messages = [{"role": "system", "content": prose(0, system)}]
    for turn in range(turns):
        messages.append({"role": "assistant", "content": prose([seed, turn, 0], 40)})
        messages.append({"role": "user", "content": prose([seed, turn, 1], 90)})
    return [messages[0], *messages[2:]]


def with_last(messages, text):
    return [*messages[:-1], {"role": "user", "content": text}]


class Judge:
    """Collects replies, and compares them with those of a server that reuses nothing."""

    def __init__(self):
        self.heard = []

    def chat(self, proxy, messages, count=6):
        reply = proxy.chat(messages, count)
        self.heard.append((messages, reply))
        return reply

    def check(self, model, *flags, tolerance=0.02, **options):
        assert self.heard
        truths = {}
        with stock_server(model, "judge", "-np", "1", *flags, **options) as server:
            for messages, reply in self.heard:
                if (key := str(messages)) not in truths:
                    truths[key] = Chats(server.port).chat(messages, 1, cache_prompt=False)
                assert reply.odds == pytest.approx(truths[key].odds, abs=tolerance)


def conversations(*selectors):
    return harness.ask("list", ARCHIVE, "--conversations", *selectors)["conversations"]


def dashboard_target():
    return re.findall(r"the dashboard is at http://[^/]+(\S+)", Path("proxy.log").read_text())[-1]
