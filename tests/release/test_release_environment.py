"""The environment variables of release 1.0 still have their effects."""

import importlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from harness import PROGRAM, ROOT, ask, run, wait_until, write


@pytest.fixture
def capture(tiny):
    """Returns the words of a command that runs a model."""
    return ["capture", "x.kvt", "-m", tiny("llama", "--layers", "2"), "--name", "a", "-p", "tide"]


def test_kvtrie_simd_picks_the_instruction_set(monkeypatch):
    monkeypatch.delenv("KVTRIE_SIMD", raising=False)
    targets = ["scalar", ask("--version")["simd"]]
    if {"avx2", "bmi2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        targets.append("AVX2")
    for target in targets:
        monkeypatch.setenv("KVTRIE_SIMD", target)
        assert ask("--version")["simd"] == target


def test_kvtrie_engine_names_the_module_with_llama_cpp(capture, monkeypatch):
    monkeypatch.setenv("KVTRIE_ENGINE", "engine.so")
    run(*capture, status=4)
    Path("engine.so").symlink_to(PROGRAM.parents[1] / "lib" / "libkvtrie_llama.so")
    run(*capture)


@pytest.mark.parametrize(("value", "rotation"), [("0", True), ("1", False)])
def test_llama_attn_rot_disable_turns_rotation_off(capture, monkeypatch, value, rotation):
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", value)
    assert ask(*capture, "-ctk", "q8_0")["sessions"][0]["rotation"] is rotation


@pytest.mark.parametrize(("name", "inner"), [("XDG_CACHE_HOME", ""), ("HOME", ".cache")])
def test_fingerprints_are_kept_in_the_cache_folder(capture, monkeypatch, tmp_path, name, inner):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv(name, str(tmp_path))
    # The fingerprint of a model that has only just been written is not kept.
    wait_until(lambda: run(*capture, "--replace") and (tmp_path / inner / "kvtrie").is_dir())


def test_tmpdir_holds_a_large_session_on_its_way_to_standard_output(monkeypatch, tmp_path):
    content = bytes(33 << 20)
    run("pack", "x.kvt", write("large", content), "--level", 1)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    run("unpack", "x.kvt", "large", "-o", "-", status=1)
    Path("scratch").mkdir()
    assert run("unpack", "x.kvt", "large", "-o", "-").stdout == content


def test_serve_starts_the_llama_server_on_the_path(tiny, monkeypatch, tmp_path):
    model = tiny("llama", "--layers", "2")
    write("bin/llama-server", b"#!/bin/sh\n: > started\n").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    run("serve", "x.kvt", "-m", model, "--port", 0, status=1)
    assert Path("started").exists()


def test_kvtrie_own_toolchain_builds_a_wheel_without_installing_one(monkeypatch):
    system = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]
    monkeypatch.syspath_prepend(ROOT / system["backend-path"][0])
    monkeypatch.setenv("KVTRIE_OWN_TOOLCHAIN", "1")
    monkeypatch.setattr(subprocess, "Popen", mock.Mock(side_effect=AssertionError("it installs")))
    builder = mock.Mock()
    modules = {"scikit_build_core": builder, "scikit_build_core.build": builder.build}
    with mock.patch.dict(sys.modules, modules):
        importlib.import_module(system["build-backend"]).build_wheel("wheels")
    builder.build.build_wheel.assert_called_once()
