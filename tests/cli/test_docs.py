"""The manual's commands, run as written, a page at a time, on a tiny model."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    PROGRAM,
    ROOT,
    Server,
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


def serve(command, port):
    with subprocess.Popen(["sh", "-c", f"exec {command}"]) as proxy:
        try:
            wait_until(Server(port).is_healthy, proxy)
            assert len(Server(port).complete(prose(6, 200), 3)["tokens"]) == 3
            proxy.send_signal(signal.SIGINT)
            assert proxy.wait(120) == 0
        finally:
            proxy.kill()


@pytest.mark.parametrize("page", [p for p in PAGES if own_commands(p)], ids=lambda p: p.name)
def test_a_page_runs_as_written(page, tiny, monkeypatch):
    monkeypatch.setenv("PATH", f"{PROGRAM.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "localhost")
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
                serve(command, port)
                continue
            result = subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE)
            assert not command.startswith("curl") or "error" not in json.loads(result.stdout)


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
