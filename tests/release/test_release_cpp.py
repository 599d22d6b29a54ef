"""A C++ program written against release 1.0 still compiles, and one compiled then still runs."""

import hashlib
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from harness import ROOT, cache, write

BUILD = ROOT / "build"
HERE = Path(__file__).parent
# These are the SHA-256 digests of the headers that release 1.0 installs.
FROZEN_HEADERS = {
    "kvtrie.h": "b5c07631badddfad4e816bf8d2c53d9a697ced1f12d9542178811e26c410f15b",
    "codec/error_type.h": "4239a88485d9d9399072d0dfa9b9f4315e0d1293789e5f808e0816897388f48d",
}
CONSUMER = b"""cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES NONE)
find_package(kvtrie 1.0 REQUIRED)
if(NOT TARGET kvtrie::kvtrie)
  message(FATAL_ERROR "The package has no target kvtrie::kvtrie.")
endif()
"""


def output_of(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("name", FROZEN_HEADERS)
def test_a_frozen_header_is_unchanged(name):
    """A rename across the repository would otherwise change both sides of the comparison."""
    content = (HERE / "include" / "kvtrie" / name).read_bytes()
    assert hashlib.sha256(content).hexdigest() == FROZEN_HEADERS[name]


@pytest.mark.parametrize("headers", [BUILD, HERE], ids=["current header", "header of 1.0"])
def test_the_program_runs_with_the_current_library(tiny, headers):
    """With the header of 1.0, it has the layouts and symbols of a program compiled back then."""
    compiler, library = os.environ.get("CXX", "c++"), BUILD / "lib" / "libkvtrie.so.1"
    flags = ["-std=c++20", "-O0", "-I", headers / "include", f"-Wl,-rpath,{library.parent}"]
    # The toolchain's flags tell the linker where the library's own dependencies are.
    flags += shlex.split(os.environ.get("LDFLAGS", ""))
    output_of(compiler, *flags, HERE / "program.cpp", library, "-o", "program")
    model = tiny("llama", "--layers", "2")
    output_of("./program", model, cache(model, "slot", 0, characters=100))


def test_the_soname():
    dynamic = output_of(os.environ.get("READELF", "readelf"), "-d", BUILD / "lib" / "libkvtrie.so")
    assert re.search(r"\(SONAME\).*\[libkvtrie\.so\.1\]", dynamic)


def test_an_installation_has_its_files_and_the_cmake_target(tmp_path):
    prefix = tmp_path / "prefix"
    output_of("cmake", "--install", BUILD, "--prefix", prefix)
    for name in "bin/kvtrie", "include/kvtrie/kvtrie.h", "lib/libkvtrie.so", "lib/libkvtrie.so.1":
        assert (prefix / name).exists()
    write("consumer/CMakeLists.txt", CONSUMER)
    output_of("cmake", "-S", "consumer", "-B", "out", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")


@pytest.mark.parametrize("name", ["KVTRIE_WITH_LLAMA", "KVTRIE_LLAMA_DIR"])
def test_a_documented_cmake_option_is_declared(name):
    assert re.search(f"^{name}:(BOOL|PATH)=", (BUILD / "CMakeCache.txt").read_text(), re.M)
