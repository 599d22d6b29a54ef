"""What only the Windows program does, under wine."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import ROOT, Server, ask, names, refused, run, slot, wait_until, write
from serving import Proxy, conversation, stock_server

WINDOWS = "windows-x86_64"
pytestmark = pytest.mark.skipif(not shutil.which("wine"), reason="NOT TESTED: there is no wine")


@pytest.fixture(autouse=True)
def windows(use):
    use(WINDOWS)


@pytest.fixture
def relay():
    compiler = ROOT / "build" / "release" / WINDOWS / "toolchain" / "c_compiler"
    program = Path("some servers", "llama-server.exe")
    program.parent.mkdir()
    source = Path(__file__).with_name("relay.c")
    subprocess.run(
        [compiler, "-O3", "-DNDEBUG", "-s", source, "-lws2_32", "-o", program], check=True
    )
    return program


@pytest.mark.parametrize("name", ["..\\out", "C:\\out", "a:stream", "NUL", "d/com1.txt", "a."])
def test_a_name_that_would_lead_elsewhere_is_not_unpacked(name):
    run("pack", "a.kvt", write("in", slot(9)), "--name", name)
    assert "no file can have that name" in refused("unpack", "a.kvt", "-o", "out", status=4)
    assert sorted(os.listdir()) == ["a.kvt", "in"]
    run("unpack", "a.kvt", name, "-o", "alone")
    assert Path("alone").read_bytes() == slot(9)


@pytest.mark.parametrize("command", ["list", "pack"])
def test_an_archive_that_had_stepped_aside_comes_back(command):
    run("pack", "a.kvt", write("one", slot(9)))
    os.rename("a.kvt", "a.kvt.kvtrie-replaced")
    run(command, "a.kvt", *([write("two", slot(9, 1))] if command == "pack" else []))
    assert "one" in names("a.kvt") and not list(Path().glob("*kvtrie*"))


def test_one_whose_name_has_been_taken_since_is_kept():
    run("pack", "a.kvt.kvtrie-replaced", write("old", slot(9)))
    run("pack", "new.kvt", write("new", slot(9, 1)))
    os.rename("new.kvt", "a.kvt")
    run("compact", "a.kvt")
    assert names("a.kvt") == ["new"] and names("a.kvt.kvtrie-old-1") == ["old"]


def test_a_child_gets_its_arguments_unchanged(packages, monkeypatch):
    real = packages.tree(WINDOWS) / "bin" / "kvtrie.exe"
    stand_in = packages.emulated(WINDOWS, Path(shutil.copy(real, "llama-server.exe")).resolve())
    monkeypatch.setenv("KVTRIE_SERVER", shutil.copy(real, "the ωther.exe"))
    labels = {"a": 'x "y" \\"z', "b": "ends with\\\\", "c": "%PATH% & 語"}
    flags = [word for key, text in labels.items() for word in ("--meta", f"{key}={text}")]
    subprocess.run([stand_in, "pack", "a.kvt", write("in", slot(9)), *flags], check=True)
    assert ask("list", "a.kvt")["sessions"][0]["meta"] == labels
    assert subprocess.run([stand_in, "list", "in"]).returncode == 3


def test_the_stand_in_finds_the_real_server_beside_it(packages):
    real = packages.tree(WINDOWS) / "bin" / "kvtrie.exe"
    stand_in = packages.emulated(WINDOWS, Path(shutil.copy(real, "llama-server.EXE")).resolve())
    said = subprocess.run([stand_in, "--version"], capture_output=True, text=True).stderr
    assert "llama-server.real.exe" in said and ".EXE" not in said


def test_a_server_that_fails_is_quoted(relay, tiny):
    words = ["capture", "a.kvt", "--model", tiny("llama"), "--prompt", "Hi", "--server", relay]
    line = refused(*words, "--name", "s", status=1)
    assert "status 7" in line and "the relay has no server" in line


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_the_server_that_serve_starts_ends_with_it(stop, relay, tiny, current, monkeypatch):
    model = tiny("llama")
    for turns in (1, 2):
        with stock_server(model, "slots") as server:
            monkeypatch.setenv("RELAY_TO", str(server.port))
            flags = ["--model", model, "--slot-dir", "slots", "--save-idle", 0.1]
            with Proxy(*flags, "--server", relay.with_suffix("")) as proxy:
                assert (proxy.chat(conversation(1, turns)).reused > 350) == (turns == 2)
                proxy.wait_for_saves(1)
                child = Server(port_of(relay))
                assert child.is_healthy()
                assert proxy.stop(getattr(signal, stop)) == (0 if stop == "SIGINT" else -9)
                wait_until(lambda child=child: not child.is_healthy())


def port_of(program):
    listing = subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)
    return int(re.search(rf"{program.parent.name}.*--port (\d+)", listing)[1])
