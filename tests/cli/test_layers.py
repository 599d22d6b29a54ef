"""The rules on which source may include and name what. docs/architecture.md gives the reasons."""

import re

from harness import ROOT

# A folder may include only itself and those of earlier entries. Folders in one entry are peers.
LAYERS = [
    ["codec"],
    ["format/hash"],
    ["format/os"],
    ["format/records"],
    ["format/container", "format/runtime"],
    ["format/trie"],
    ["format/codecs"],
    ["format/session"],
    ["format/compact", "format/train"],
    ["tools/formats", "tools/http"],
    ["tools/library"],
    ["tools/engine"],
    ["tools/serve", "tools/api"],
    ["tools/cli", "tools/python", "tools/bench"],
]
RANKS = {folder: rank for rank, folders in enumerate(LAYERS) for folder in folders}
FRONT_ENDS = ("tools/serve", "tools/api", "tools/cli", "tools/python", "tools/bench")
# Each library is included only by files whose names end so.
CONFINED = {
    "hwy/": ("_simd.cpp", "lanes-inl.h"),
    "boost/": "options.cpp",
    "llama.h": "llama_engine.cpp",
    "ggml": "_ggml.cpp",
    "httplib.h": "http.cpp",
    "hdf5.h": "hdf5_main.cpp",
    "Eigen/": "eigen_routines.cpp",
    "nanobind/": "bindings.h",
    "xtensor": ("openblas.cpp", "regression.cpp", "panel_fit.cpp", "panel_fit.h"),
}
SYSTEM_HEADER = (
    r"(?:sys|linux|mach-o)/.*|csignal|"
    r"(?:unistd|fcntl|dlfcn|poll|spawn|sched|signal|pthread|windows|winsock2)\.h"
)

SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for top in ("codec", "format", "tools")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".h", ".cpp") and ".pixi" not in path.parts
}


def folder_of(path):
    return "codec" if path.startswith("codec/") else "/".join(path.split("/")[:2])


def matches(pattern):
    """Yields each source's path with each match outside its comments."""
    assert len(SOURCES) > 100
    for path, text in SOURCES.items():
        for match in re.findall(pattern, re.sub(r"(?m)(^|\s)//.*", "", text)):
            yield path, match


def test_includes_point_one_way():
    for path, header in matches(r'#include "(.*)"'):
        ours, theirs = folder_of(path), folder_of(header)
        assert ours == theirs or RANKS[theirs] < RANKS[ours], (path, header)


def test_libraries_stay_at_the_edge():
    for path, header in matches(r"#include <(.*)>"):
        for library, suffix in CONFINED.items():
            assert not header.startswith(library) or path.endswith(suffix), (path, header)


def test_one_folder_calls_the_operating_system():
    callers = {path for path, _ in matches(f"#include <({SYSTEM_HEADER})>")}
    # These only ask for huge pages, and whether the CPU has an instruction.
    hints = {"aligned.cpp", "matrix_neon.cpp"}
    assert {folder_of(path) for path in callers if path.rpartition("/")[2] not in hints} == {
        "format/os"
    }


def test_only_front_ends_name_flags_and_commands():
    for path, text in matches(r'"([^"\n]*(?:(?<![\w-])--[a-z]|`kvtrie )[^"\n]*)"'):
        assert path.startswith(("tools/cli", "tools/serve", "tools/bench")), (path, text)


def test_front_ends_leave_policy_to_the_library():
    found = matches(r"\b(SessionWriter|TokenIndex|eviction_order|rewrite|find_damaged)\(")
    users = {path for path, _ in found if path.startswith(FRONT_ENDS[:-1])}
    # A chunk of LMCache's is an archive of one session in memory, with nothing to decide.
    assert users == {"tools/python/chunk_codec.cpp"}


def test_codecs_are_not_compared_by_their_order():
    ordered = r"[<>]=? Codec::k|Codec::k\w+ [<>]|std::m(?:in|ax)\([^;]*Codec::k"
    assert not list(matches(ordered))


def test_every_codec_and_format_is_in_its_registry():
    for kind, registry in [("SessionCodec", "format/codecs"), ("CacheFormat", "tools/formats")]:
        defined = {name for _, name in matches(rf"const {kind}& (\w+)\(\) {{")}
        listed = re.findall(
            r"(?m)^KVTRIE_\w+\((\w+)\)", (ROOT / registry / "registry.inc").read_text()
        )
        assert defined == set(listed)
