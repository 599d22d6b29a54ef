"""Several models: behind a router, behind a launcher, and in several proxies of one archive."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import anthropic
import pytest
from harness import (
    PROGRAM,
    ROOT,
    SMALL_SERVER,
    ask,
    free_port,
    prose,
    refused,
    run,
    wait_until,
)
from serving import (
    ARCHIVE,
    SERVER,
    Chats,
    Judge,
    Proxy,
    conversation,
    proxy_for,
    stock_server,
    supervising,
    warnings,
)


@pytest.fixture
def models(tiny):
    """Two of them differ only in their weights, and the third is a hybrid."""
    Path("models").mkdir()
    paths = {
        "one": tiny("llama", "--layers", "2"),
        "two": tiny("llama", "--layers", "2", "--seed", "2"),
        "hybrid": tiny("qwen35", "--layers", "3"),
    }
    return {name: Path(shutil.copy(path, f"models/{name}.gguf")) for name, path in paths.items()}


def router(*flags, most=1):
    command = [SERVER, "--models-dir", "models", "--models-max", most, "-np", "1", *SMALL_SERVER]
    return Proxy(*flags, "--", *command)


def ask_as_anthropic(port, model, messages):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{port}", api_key="none", max_retries=0, http_client=transport
    )
    with client.messages.stream(
        model=model,
        system=messages[0]["content"],
        messages=messages[1:],
        max_tokens=6,
        extra_body={"temperature": 0},
    ) as stream:
        return stream.get_final_message()


class Talk:
    """A conversation that knows how much of each turn an ideal cache would reuse."""

    def __init__(self, seed):
        self.seed, self.messages, self.ideal = seed, conversation(seed), 0

    def go_on(self, text, prompt_tokens):
        self.ideal = prompt_tokens
        question = prose([self.seed, len(self.messages)], 60)
        turn = [{"role": "assistant", "content": text}, {"role": "user", "content": question}]
        self.messages = [*self.messages, *turn]


def test_three_models_behind_a_router_that_holds_one_keep_their_conversations(models, current):
    judges = {name: Judge() for name in models}
    talks = [(name, Talk(seed)) for seed in (1, 2) for name in models]
    said = {name: [] for name in models}
    reused = ideal = 0
    for turns in (2, 1):
        with router() as proxy:
            for name, talk in talks * turns:
                ideal += talk.ideal
                if talk.seed == 1:
                    reply = proxy.chat(talk.messages, model=name)
                    judges[name].heard.append((talk.messages, reply))
                    text, cached, fresh = reply.text, reply.reused, reply.prefilled
                else:
                    reply = ask_as_anthropic(proxy.port, name, talk.messages)
                    text, usage = reply.content[0].text, reply.usage
                    cached, fresh = usage.cache_read_input_tokens, usage.input_tokens
                    said[name].append((talk.messages, text))
                reused += min(cached, talk.ideal)
                talk.go_on(text, cached + fresh)
    assert reused >= 0.95 * ideal > 0
    assert not [line for line in warnings() if line.startswith("kvtrie")]
    for name, path in models.items():
        judges[name].check(path)
        with stock_server(path, "judge", "-np", "1") as server:
            for messages, text in said[name]:
                assert Chats(server.port).chat(messages, cache_prompt=False).text == text

    listed = ask("list", ARCHIVE, "--conversations")["conversations"]
    assert [one["turns"] for one in listed] == [3] * 6
    assert len({one["model"] for one in listed}) == 3
    assert len(ask("list", ARCHIVE, "--conversations", "--of-model", "two")["conversations"]) == 2
    assert len(ask("stats", ARCHIVE)["models"]) == 3


def test_clients_of_different_models_at_once_all_get_their_own_rows(models, current):
    judges, failures = {name: Judge() for name in models}, []

    def talk_to(name, port):
        talk, client = Talk(3), Chats(port)
        for _ in range(8):
            reply = client.chat(talk.messages, model=name)
            judges[name].heard.append((talk.messages, reply))
            failures.extend([name] * (reply.reused < talk.ideal - 4))
            talk.go_on(reply.text, reply.reused + reply.prefilled)

    with router(most=2) as proxy:
        threads = [threading.Thread(target=talk_to, args=(name, proxy.port)) for name in models]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        with pytest.raises(Exception, match="not found"):
            proxy.chat(conversation(1), model="none")
    assert not failures and not [line for line in warnings() if line.startswith("kvtrie")]
    for name, judge in judges.items():
        assert len(judge.heard) == 8
        judge.check(models[name])


def test_a_router_that_runs_already_is_saved_before_a_client_unloads_it(models, current):
    Path("slots").mkdir()
    server = Chats(free_port())
    command = [SERVER, "--models-dir", "models", "--port", server.port, *SMALL_SERVER]
    command += ["--slot-save-path", Path("slots").absolute(), "--cache-ram", "0"]
    with subprocess.Popen(map(str, command), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(server.is_healthy, process)
            with proxy_for(server) as proxy:
                first = proxy.chat(conversation(1), model="one")
                proxy.call("/models/unload", {"model": "one"})
                statuses = lambda: [m["status"]["value"] for m in proxy.call("/models")["data"]]  # noqa: E731
                wait_until(lambda: set(statuses()) == {"unloaded"})
                assert proxy.chat(conversation(1), model="one").reused == first.prefilled - 1
            # This proxy has had no request for the model that is loaded.
            with proxy_for(server):
                run("forget", ARCHIVE, "--of-model", "one")
            assert server.chat(conversation(1), model="one").reused == 0
        finally:
            process.terminate()


def test_a_wrapped_command_is_reached_at_its_own_port(tiny, build):
    port, model = free_port(), tiny("llama")
    command = ["nice", build, "--port", port, "-m", os.path.relpath(model), *SMALL_SERVER]
    for is_first in (True, False):
        with Proxy("--", *command, "--host", "127.0.0.1") as proxy:
            assert proxy.port == port
            assert (proxy.chat(conversation(1)).reused == 0) == is_first
    assert not list(Path().glob(f"{ARCHIVE}.*"))

    def error(*words):
        return refused("serve", ARCHIVE, *words, status=2)

    assert "no program other.kvt" in error("other.kvt")
    assert "--port" in error("--", build, "--port", "many")
    assert "Unix socket" in error("--", build, "--host", "server.sock")
    assert "--cache-ram 0" in error("--isolate", "keys", "--", build, "--cache-ram", "100")


@pytest.fixture
def stand_in(monkeypatch):
    Path("bin").mkdir()
    Path("bin/llama-server").symlink_to(PROGRAM)
    monkeypatch.setenv("KVTRIE_ARCHIVE", str(Path(ARCHIVE).absolute()))
    monkeypatch.setenv("KVTRIE_THREADS", "1")
    monkeypatch.setenv("KVTRIE_SERVER", shutil.which(SERVER))
    return "bin/llama-server"


@contextlib.contextmanager
def launched(program, model):
    """Starts a server as launchers do, and kills it at the end."""
    server = Chats(free_port())
    command = [program, "--model", model, "--port", server.port, "--host", "127.0.0.1"]
    with open("launcher.log", "w") as log:
        server.process = subprocess.Popen([*map(str, command), *SMALL_SERVER], stderr=log)
    try:
        wait_until(server.is_healthy, server.process)
        pid = server.process.pid
        server.children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        yield server
    finally:
        server.process.kill()
        server.process.wait()
        server.log = Path("launcher.log").read_text()
        print(server.log)


def has_ended(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


def test_the_stand_in_keeps_conversations_however_its_launcher_ends_it(models, stand_in, current):
    talks = {name: (Talk(1), Judge()) for name in models}
    for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGTERM):
        for name, (talk, judge) in talks.items():
            with launched(stand_in, models[name]) as server:
                reply = judge.chat(server, talk.messages)
                assert reply.reused >= 0.95 * talk.ideal
                talk.go_on(reply.text, reply.reused + reply.prefilled)
                if ending == signal.SIGKILL:
                    wait_until(lambda: "saved" in Path("launcher.log").read_text())
                server.process.send_signal(ending)
                assert server.process.wait(120) == (0 if ending == signal.SIGTERM else -ending)
                wait_until(lambda: has_ended(*server.children))
            assert "model loaded" in server.log and "kvtrie: warning" not in server.log
    for name, (_, judge) in talks.items():
        judge.check(models[name])
    run("verify", ARCHIVE)


def test_the_stand_in_is_the_server_in_all_else(tiny, stand_in, monkeypatch):
    def outcome(program, *words):
        result = subprocess.run([program, *words], capture_output=True, text=True, timeout=120)
        return result.returncode, result.stdout, result.stderr

    assert outcome(stand_in, "--version")[:2] == outcome(SERVER, "--version")[:2]
    status, _, errors = outcome(stand_in, "-m", "none.gguf", "--port", str(free_port()))
    assert status == 1 and "none.gguf" in errors
    with launched(stand_in, tiny("llama")) as server:
        os.kill(int(*server.children), signal.SIGKILL)
        assert server.process.wait(120) == 128 + signal.SIGKILL

    monkeypatch.setenv("KVTRIE_MAX_SIZE", "plenty")
    status, _, errors = outcome(stand_in, "-m", "none.gguf")
    assert status == 2 and "'plenty'" in errors
    monkeypatch.setenv("KVTRIE_SERVER", stand_in)
    assert "kvtrie itself" in outcome(stand_in, "--version")[2]

    # The real server is found beside the link, and with no archive it takes the process over.
    Path(f"{stand_in}.real").symlink_to(shutil.which(SERVER))
    for name in ("KVTRIE_SERVER", "KVTRIE_ARCHIVE"):
        monkeypatch.delenv(name)
    with launched(stand_in, tiny("llama")) as server:
        assert not server.children and server.chat(conversation(1)).prefilled > 300
    assert "KVTRIE_ARCHIVE is not set" in server.log


def test_proxies_share_an_archive_and_its_limit(models, current):
    limit, largest, is_done = 6 << 20, [0], threading.Event()

    def watch():
        while not is_done.wait(0.002):
            with contextlib.suppress(OSError):
                files = [Path(ARCHIVE), *Path().glob(f"{ARCHIVE}.*/*")]
                largest[0] = max(largest[0], sum(path.lstat().st_blocks * 512 for path in files))

    def fill(proxy):
        for seed in range(12):
            proxy.chat([{"role": "user", "content": prose(seed, 600)}], 1)

    flags = ("--max-size", limit, "--save-idle", "0")
    options = {"server_flags": ("-np", "1", "--cache-ram", "0")}
    with (
        supervising(models["one"], *flags, **options) as one,
        supervising(models["two"], *flags, **options) as two,
    ):
        watcher = threading.Thread(target=watch, daemon=True)
        threads = [threading.Thread(target=fill, args=(proxy,)) for proxy in (one, two)]
        for thread in (watcher, *threads):
            thread.start()
        for thread in threads:
            thread.join()
        for proxy in (one, two):
            proxy.wait_for_saves(12)
        assert one.counter("evicted_sessions") + two.counter("evicted_sessions") > 0
        # The proxy that made the slot folder ends first.
        assert one.stop() == 0
        two.chat(conversation(1))
        two.wait_for_saves(13)
        is_done.set()
        watcher.join()
    assert limit / 2 < largest[0] <= limit
    # On a busy machine, one proxy may wait long enough for the other to say so.
    assert all("another command is writing" in line for line in warnings())
    assert (
        len({session["model"]["fingerprint"] for session in ask("list", ARCHIVE)["sessions"]}) == 2
    )
    run("verify", ARCHIVE)


def test_the_systemd_unit_runs_as_written(tiny, current):
    unit = (ROOT / "samples/systemd/kvtrie.service").read_text().replace("\\\n", "")
    settings = dict(
        line.split("=", 1) for line in unit.splitlines() if "=" in line and line[0] != "#"
    )
    # Otherwise the server would get the signal before its slots are saved.
    assert settings["KillMode"] == "mixed"
    Path("models").mkdir()
    Path("models/m.gguf").symlink_to(tiny("llama"))
    port = free_port()
    words = settings["ExecStart"].replace("%S/kvtrie", ".").replace("%h", ".").split()
    words = [{"8080": str(port), "llama-server": SERVER}.get(word, word) for word in words]
    with subprocess.Popen([PROGRAM, *words[1:], *SMALL_SERVER]) as service:
        try:
            wait_until(Chats(port).is_healthy, service)
            Chats(port).chat(conversation(1))
        finally:
            service.terminate()
    assert service.returncode == 0 and len(ask("list", "chats.kvt")["sessions"]) == 1
