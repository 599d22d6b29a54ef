"""The reference on what the product writes today, which may differ from the frozen vectors."""

import shutil

import pytest
from decoding import by_product, by_reference, gguf
from generators.written import LOSSY, Workshop, prose
from harness import STATES, run
from reference import census

REAL = ["b7880-qwen2vl.slot", "b9222-llama-shuffled.slot", "b9222-llama-vtrans.slot"]
REAL += ["b9222-qwen35.slot", "v0.9-llama-q8_0.slot", "v0.9-llama.session"]


@pytest.mark.parametrize("level", [1, 6])
def test_files_of_llama_cpp(level):
    run("pack", "x.kvt", *(STATES / name for name in REAL), "--level", level, "-t", 1)
    assert by_reference("x.kvt") == {name: (STATES / name).read_bytes() for name in REAL}


def test_every_codec_with_a_new_profile_before_and_after_compaction(tmp_path):
    shop = Workshop(tmp_path)
    shop.use_model("llama")
    profile = shop.train("lossy")
    shop.capture("profiled", "P" + prose("a", 40), *profile, cache="q4_1")
    shop.capture("rotated", "R" + prose("b", 60), *LOSSY, cache="q8_0")
    shop.capture("refined", "L" + prose("c", 270), *LOSSY)
    shop.capture("shorter", "L" + prose("c", 50), *LOSSY)
    shop.capture("modelled", "M" + prose("d", 30), "--codec", "model", "--level", 4)
    shop.capture("coded", "C" + prose("e", 10), "--codec", "tokens", "--level", 9)
    shutil.copy(shop.archive, "before.kvt")
    shop.do("remove", "refined")
    shop.with_model("compact")

    census.met.clear()
    for path, count in (("before.kvt", 6), (shop.archive, 5)):
        sessions = by_reference(path, gguf("llama"))
        assert len(sessions) == count
        for name, content in sessions.items():
            assert content == by_product(path, name, ["-m", "model.gguf"], name == "coded"), name
    codings = ("profile", "lossy", "refinement", "run_and_profile")
    wanted = {("coding", coding) for coding in codings}
    wanted |= {("lossy plane", "transformed"), ("profiled plane", "transformed")}
    assert wanted - census.met.keys() == set()
