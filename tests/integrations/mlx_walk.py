"""Tries kvtrie.mlx with each language model of mlx-lm, as a tiny random one.

    python mlx_walk.py LOG [--sample N] [--table docs/mlx.md] [MODEL...]

Each model runs in a forked child, with limits on its time and memory. LOG keeps the results, and a
later run tries only the models that it lacks or that did not pass.
"""

# torch comes first, as mlx would load the system's older libstdc++.
import torch  # isort: skip  # noqa: F401
import argparse
import importlib.metadata
import json
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import kvtrie
import kvtrie.mlx
import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_tiny import VOCABULARY, WINDOW, model_types, tiny_model

MOST_SECONDS = 120
MOST_DATA_BYTES = 4 << 30
# The logits may be off by this share of their spread, as batches of other sizes round differently.
TOLERANCE = 0.002
# Each case stores so many tokens, and then asks for a prompt that shares so many with them.
CASES = {"whole": (40, 40), "cut": (40, 29), "cut early": (WINDOW - 3, 7)}
NEW_TOKENS = 5

# A result that passes is one of these, with its heading in the manual.
PASSING = {
    "any": "From any prefix",
    "early": "From a whole session, or any prefix of one that is shorter than the window",
    "whole": "From a whole session",
    "as mlx-lm": "As from mlx-lm's own cache, which gives other logits than no cache",
    "not causal": "Not at all, as mlx-lm lets its tokens see those after them",
    "refused": "Refused by name",
}
UNBUILT = "unbuilt"


def logits_after(model: Any, tokens: list[int], cache: list[Any]) -> Any:
    """Returns the logits of the last new tokens, of which the very last is run by itself."""
    parts = [model(mx.array([part]), cache=cache)[0] for part in (tokens[:-1], tokens[-1:])]
    return np.array(mx.concatenate(parts)[-NEW_TOKENS:, :VOCABULARY].astype(mx.float32))


def prefilled(model: Any, tokens: list[int]) -> list[Any]:
    """Returns a cache as generation leaves it, with the last tokens run one by one."""
    cache = make_prompt_cache(model)
    for part in (tokens[:-2], tokens[-2:-1], tokens[-1:]):
        mx.eval(model(mx.array([part]), cache=cache))
    return cache


def agree(ours: Any, theirs: Any) -> bool:
    return bool(np.abs(ours - theirs).max() <= TOLERANCE * theirs.std())


def try_model(kind: str, built: Path) -> tuple[str, str]:
    """Returns the result and a remark. `built` is created once mlx-lm alone has run the model."""
    text = random.Random(0).choices(range(3, VOCABULARY // 2), k=64)
    new = [VOCABULARY // 2 + i for i in range(NEW_TOKENS)]
    model = tiny_model(kind)
    caches, plain, live = {}, {}, {}
    for case, (held, shared) in CASES.items():
        caches[case] = prefilled(model, text[:held])
        plain[case] = logits_after(model, text[:shared] + new, make_prompt_cache(model))
        live[case] = logits_after(model, new, prefilled(model, text[:shared]))
        if not np.isfinite(plain[case]).all() or plain[case].std() == 0:
            return UNBUILT, "its logits are not finite, or all equal"
    built.touch()
    short, long = (np.array(model(mx.array([text[:n]]))[0, :8, :VOCABULARY]) for n in (8, 12))
    is_causal = agree(short, long)
    warnings.filterwarnings("error" if is_causal else "ignore", message=".*is passed over")

    # The second model is what another process would load.
    second, hits, is_as_plain = tiny_model(kind), set(), True
    for case, (held, shared) in CASES.items():
        with kvtrie.open(f"{case}.kvt", threads=1) as archive:
            try:
                kvtrie.mlx.save(archive, "s", model, text[:held], caches[case])
                cache, rest = kvtrie.mlx.restore(archive, second, text[:shared] + new)
            except kvtrie.UnsupportedError as error:
                return "refused", str(error)
        ours = logits_after(second, rest, cache)
        hits |= {case} if rest == new else set()
        if not agree(ours, plain[case]):
            if not agree(ours, live[case]):
                return "wrong", case
            is_as_plain = False
    if "whole" not in hits:
        return ("missed", "a whole session is not restored") if is_causal else ("not causal", "")
    if not is_as_plain:
        return "as mlx-lm", ""
    return "any" if len(hits) == len(CASES) else "early" if "cut early" in hits else "whole", ""


def in_child(kind: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        built, answer = Path(folder, "built"), Path(folder, "answer")
        if (child := os.fork()) == 0:
            try:
                os.chdir(folder)
                signal.alarm(MOST_SECONDS)
                resource.setrlimit(resource.RLIMIT_DATA, (MOST_DATA_BYTES, MOST_DATA_BYTES))
                mx.disable_compile()
                answer.write_text(json.dumps(try_model(kind, built)))
            except (Exception, SystemExit) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                remark = f"{error!r:.200} at {Path(place.filename).name}:{place.lineno}"
                answer.write_text(json.dumps(["failed" if built.exists() else UNBUILT, remark]))
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        if answer.exists():
            result, remark = json.loads(answer.read_text())
            return result, remark
        return "failed" if built.exists() else UNBUILT, f"it ended with the status {status}"


def table_of(results: dict[str, list[str]]) -> str:
    version = importlib.metadata.version("mlx-lm")
    lines = [f"| restored | models of mlx-lm {version} |", "| --- | --- |"]
    headings = PASSING | {UNBUILT: "Not tested, as no tiny one runs in mlx-lm alone"}
    for result, heading in headings.items():
        if names := [kind for kind in sorted(results) if results[kind][0] == result]:
            lines.append(f"| {heading} ({len(names)}) | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("models", nargs="*", help="by default all, unless --sample is given")
    parser.add_argument("--sample", type=int, default=0, help="try this many more, seeded")
    parser.add_argument("--table", type=Path, help="replace the table of models in this page")
    arguments = parser.parse_intermixed_args()
    kinds = arguments.models + random.Random(0).sample(model_types(), arguments.sample)
    results = json.loads(arguments.log.read_text()) if arguments.log.exists() else {}
    for kind in kinds or model_types():
        if results.get(kind, [""])[0] not in PASSING:
            results[kind] = in_child(kind)
            print(kind, *results[kind], flush=True)
            arguments.log.write_text(json.dumps(results, indent=1))
    if any(result not in (*PASSING, UNBUILT) for result, _ in results.values()):
        return 1
    if arguments.table:
        page = arguments.table.read_text()
        table = r"\| restored \| models.*\n(\|.*\n)*"
        arguments.table.write_text(re.sub(table, table_of(results), page))
    return 0


if __name__ == "__main__":
    sys.exit(main())
