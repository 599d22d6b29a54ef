"""The rules on which source may include what."""

from harness import ROOT


def test_includes_point_one_way():
    allowed = {"codec": {"codec"}, "format": {"codec", "format"}}
    allowed["tools"] = {"codec", "format", "tools"}
    confined = {"hwy/": "_simd.cpp", "boost/": "options.cpp", "llama.h": "llama_engine.cpp"}
    confined |= {"ggml": "_ggml.cpp", "httplib.h": "http.cpp", "hdf5.h": "hdf5_main.cpp"}
    confined["nanobind/"] = "bindings.h"
    confined["xtensor"] = ("linear_algebra.cpp", "regression.cpp", "panel_fit.cpp", "panel_fit.h")
    sources = [p for top in allowed for p in (ROOT / top).rglob("*") if p.suffix in (".h", ".cpp")]
    assert len(sources) > 100
    for path in sources:
        for line in path.read_text().splitlines():
            if line.startswith('#include "'):
                assert line[10:].split("/")[0] in allowed[path.relative_to(ROOT).parts[0]], path
            for header, suffix in confined.items():
                assert not line.startswith(f"#include <{header}") or path.name.endswith(suffix)
