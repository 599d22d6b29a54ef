"""Caches that cross between transformers and llama.cpp, beside each target's own prefill."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
from fidelity import Judge, Score
from llama_tools import quantised
from passages import NEXT_TOKENS, Passage, passage_of, spread
from setting import Setting
from slot_files import SINKS, read_planes, write_changed
from timing import ROOT, ask
from workloads import MEASURING_FILES, Model

PYTHON = ROOT / ".pixi" / "envs" / "integrations" / "bin" / "python"


def with_last_bits_flipped(cache: Path, path: Path) -> Path:
    """What this does to an engine's predictions is its noise floor."""
    planes = np.array(read_planes(cache))
    later = planes.view(np.uint16)[:, SINKS:]
    later ^= np.random.default_rng(0).integers(0, 2, later.shape, np.uint16)
    write_changed(cache, planes, path)
    return path


def judged(model: Model, passage: Passage, caches: list[Path]) -> list[Score]:
    judge, scores = Judge(model), [Score() for _ in caches]
    try:
        judge.begin(passage)
        for cache, score in zip(caches, scores, strict=True):
            judge.add(cache, 0, score)
    finally:
        judge.close()
    return scores


def run(setting: Setting) -> None:
    models = {"f16": setting.models[0], "Q4_K_M": quantised(setting.models[0], "Q4_K_M")}
    archive, own = setting.scratch / "crossing.kvt", {}
    (text,) = spread([setting.workloads.text(MEASURING_FILES[0])], 1)
    for kind, model in models.items():
        own[kind] = passage_of(setting.workloads.of(model), model, "crossing", text)
        ask("pack", archive, own[kind].cache, "--model", model.path, "--level", 1)
    job = {
        "archive": str(archive),
        "sessions": {kind: [own[kind].cache.name, str(models[kind].path)] for kind in models},
        "following": own["f16"].following,
        "next_tokens": NEXT_TOKENS,
    }
    output = subprocess.check_output(
        [PYTHON, Path(__file__).with_name("crossing_transformers.py")],
        input=json.dumps(job).encode(),
        env=os.environ | {"PYTHONPATH": str(ROOT / "build" / "python")},
    )
    found = json.loads(output.splitlines()[-1])

    rows = [["from", "to", "mean KL", "noise floor", "perplexity, over its own", "rows off"]]
    for kind, model in models.items():
        there, crossed = found["to_llama_cpp"][kind], setting.scratch / f"{kind}.slot"
        ask("unpack", archive, there["name"], "-o", crossed)
        flipped = with_last_bits_flipped(own[kind].cache, setting.scratch / "flipped.slot")
        score, floor = judged(model, own[kind], [crossed, flipped])
        cells = [f"{score.kl:.2g}", f"{floor.kl:.2g}", f"{score.perplexity_ratio:.4f}"]
        rows.append(["transformers", f"llama.cpp, {kind}", *cells, there["errors"]])
    for kind, back in found["to_transformers"].items():
        cells = [f"{back['kl']:.2g}", "", f"{back['perplexity_ratio']:.4f}"]
        rows.append([f"llama.cpp, {kind}", "transformers", *cells, back["errors"]])
    setting.report.table(
        f"SmolLM2's cache of {found['tokens']:,} tokens, against the target's own prefill, over the"
        f" next {NEXT_TOKENS}. transformers runs in f32. The rows are the first and the last 32.",
        rows,
    )
    setting.report.table(
        "Other models of the same shape, on the first 512 tokens.", found["others"]
    )
