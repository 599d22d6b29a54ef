"""The manual's commands, run as written, a page at a time, and the demo, on a tiny model."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from harness import (
    PROGRAM,
    ROOT,
    Server,
    ask,
    cache,
    code_blocks,
    free_port,
    kv,
    llama_server,
    prose,
    run,
    wait_until,
    write,
)
from safetensors.numpy import save

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("spec/**/*.md"))]
# These pages begin with an archive in hand.
WITH_ARCHIVE = {"archives.md", "codecs.md", "conversations.md", "model.md", "python.md"}
# This page's commands need a server that goes on running, so it has a test of its own.
TUTORIAL = ROOT / "docs" / "getting-started.md"


def own_commands(page):
    """The others build or install, and take minutes."""
    lines = "".join(code_blocks(page, "sh")).splitlines()
    return [line for line in lines if line.startswith(("kvtrie ", "curl "))]


def lay_out_files(model):
    Path("model.gguf").symlink_to(model)
    manual = prose(1, 1900)
    write("manual.txt", manual.encode())
    write("question.txt", f"{manual} Why?".encode())
    write("next.txt", prose(2, 100).encode())
    chat = {"name": "chat", "messages": [{"role": "user", "content": prose(3, 200)}]}
    write("chats.jsonl", json.dumps(chat).encode())
    Path("slots").mkdir()
    for seed, name in enumerate(["monday.bin", "sample.bin"]):
        shutil.move(cache(model, name, 4 + seed, characters=1000), "slots")


def lay_out_tensors():
    for seed, name in enumerate(["prompt.safetensors", "other.safetensors"]):
        (keys, values), *_ = kv(40, seed)
        write(name, save({"layers.0.keys": keys, "layers.0.values": values}))
    write("ids.json", json.dumps(list(range(40))).encode())
    write("files.jsonl", json.dumps({"file": "other.safetensors", "tokens": "ids.json"}).encode())
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 32}
    write("models/my-model/config.json", json.dumps(shape | {"model_type": "llama"}).encode())
    write("models/my-model/model.safetensors", save({"weight": keys}))


@contextlib.contextmanager
def serving(command: str, port: int) -> Iterator[Server]:
    with subprocess.Popen(["sh", "-c", f"exec {command}"]) as proxy:
        try:
            wait_until(Server(port).is_healthy, proxy)
            yield Server(port)
            proxy.send_signal(signal.SIGINT)
            assert proxy.wait(120) == 0
        finally:
            proxy.kill()


@pytest.fixture
def shell(monkeypatch: pytest.MonkeyPatch) -> None:
    """The environment of a reader who has installed kvtrie."""
    monkeypatch.setenv("PATH", f"{PROGRAM.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "localhost")


@pytest.mark.usefixtures("shell")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if own_commands(p) and p != TUTORIAL], ids=lambda p: p.name
)
def test_a_page_runs_as_written(page, tiny):
    model, text = tiny("llama", "--layers", "2"), "\n".join(own_commands(page))
    lay_out_files(model)
    lay_out_tensors()
    if page.name in WITH_ARCHIVE:
        run("pack", "chats.kvt", "slots", "--model", model)
        run("capture", "chats.kvt", "--model", model, "--name", "manual", "--file", "manual.txt")
    port, upstream = free_port(), free_port()
    with contextlib.ExitStack() as servers:
        if "curl " in text:
            servers.enter_context(llama_server(model, "slots", port=port)).complete("Hello", 3)
        if "--upstream" in text:
            servers.enter_context(llama_server(model, "DIR", port=upstream))
        # Only the ports are changed, to free ones.
        ports = {"8080": str(port), "8081": str(upstream)}
        for command in re.sub("808[01]", lambda found: ports[found[0]], text).splitlines():
            print(f"$ {command}", flush=True)
            if command.startswith("kvtrie serve"):
                with serving(command, port) as proxy:
                    assert len(proxy.complete(prose(6, 200), 3)["tokens"]) == 3
                continue
            result = subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE)
            assert not command.startswith("curl") or "error" not in json.loads(result.stdout)


@pytest.mark.parametrize("page", [ROOT / "README.md", TUTORIAL], ids=lambda p: p.name)
def test_unpacking_a_package_as_written_puts_kvtrie_on_the_path(page: Path) -> None:
    (commands,) = [block for block in code_blocks(page, "sh") if "tar xf" in block]
    name = "kvtrie-0.0.0-linux-x86_64"
    write(f"{name}/bin/kvtrie", f'#!/bin/sh\nexec "{PROGRAM}" "$@"\n'.encode()).chmod(0o755)
    with tarfile.open(f"{name}.tar.gz", "w:gz") as package:
        package.add(name)
    home = Path("a home").resolve()
    script = ["sh", "-ec", commands + "command -v kvtrie"]
    printed = subprocess.check_output(script, env=os.environ | {"HOME": str(home)}, text=True)
    assert Path(printed.splitlines()[-1]).is_relative_to(home)


@pytest.mark.usefixtures("shell")
def test_getting_started_restores_finds_and_forgets_a_chat(tiny: Callable[..., Path]) -> None:
    Path("model.gguf").symlink_to(tiny("llama", "--layers", "2"))
    (request,) = code_blocks(TUTORIAL, "json")
    write("request.json", request.encode())
    port, timings = free_port(), []
    with contextlib.ExitStack() as first_terminal:
        for command in own_commands(TUTORIAL):
            print(f"$ {command}", flush=True)
            command = command.replace("8080", str(port))
            if command.startswith("kvtrie serve"):
                first_terminal.close()
                first_terminal.enter_context(serving(command, port))
                continue
            printed = subprocess.check_output(command, shell=True)
            if command.startswith("curl"):
                timings.append(json.loads(printed)["timings"])
            elif command.startswith(("kvtrie list", "kvtrie forget")):
                assert b"I run a small bakery" in printed
    before, after = timings
    assert before["cache_n"] == 0
    assert (after["cache_n"], after["prompt_n"]) == (before["prompt_n"] - 1, 1)
    assert ask("list", "chats.kvt")["sessions"] == []


def run_demo(*flags: str | Path) -> str:
    command = [sys.executable, ROOT / "samples" / "demo" / "demo.py", "--under", ".", *flags]
    printed = subprocess.check_output(command, text=True, errors="replace")
    assert "docs/getting-started.md" in printed.splitlines()[-1]
    run("verify", "demo/chats.kvt")
    return printed


def test_the_demo_goes_on_with_a_chat_after_a_restart(tiny: Callable[..., Path]) -> None:
    printed = run_demo("--model", tiny("llama", "--layers", "2"))
    before, after = re.findall(r"reused (\d+) tokens, and prefilled (\d+)", printed)
    assert int(before[0]) == 0
    assert int(after[0]) >= int(before[1])


def test_the_demo_runs_with_no_model() -> None:
    assert "equal to the originals" in run_demo()


def test_the_reference_decoder_runs_as_written():
    shutil.copytree(ROOT / "spec", "spec")
    (commands,) = code_blocks(ROOT / "spec/vectors/README.md", "sh")
    environment = os.environ | {"KVTRIE_PROGRAM": str(PROGRAM)}
    subprocess.run(["sh", "-ec", commands], cwd="spec", env=environment, check=True)
    assert any(Path("spec/out").iterdir())
    manifest = "spec/vectors/manifest.json"
    assert Path(manifest).read_bytes() == (ROOT / manifest).read_bytes()


def test_the_tests_can_interrupt_kvtrie_when_they_run_as_a_background_job(tmp_path):
    test = "tests/release/test_release_statuses.py::test_an_interrupted_command_ends_by_its_signal"
    pytest_words = ["-m", "pytest", test, "--basetemp", tmp_path / "inner", "-pno:cacheprovider"]
    background = ["sh", "-c", '"$@" & wait $!', "sh", sys.executable, *pytest_words]
    subprocess.run(background, cwd=ROOT, check=True)


def test_each_job_that_the_manual_names_exists():
    usage = subprocess.run([ROOT / "run"], capture_output=True, text=True).stdout
    named = {job for page in PAGES for job in re.findall(r"\./run ([a-z-]+)", page.read_text())}
    assert named == set(re.findall(r"^  ([a-z-]+) ", usage, re.MULTILINE))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [(page, to) for page in PAGES for to in re.findall(r"\]\((\S+?)\)", page.read_text())]
    assert len(links) > 50
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page, link)
        assert not anchor or anchor in anchors_of(target), (page, link)
