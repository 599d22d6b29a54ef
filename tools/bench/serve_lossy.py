"""The profile that `kvtrie serve` trains by itself, beside those with gradients and beside KVTC."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from cores import each_on_a_core
from fidelity import Score
from llama_tools import quantised
from lossy import at_kl
from lossy_curves import (
    AIMS,
    CAPTION,
    PASSAGES,
    Curves,
    cell_for_aims,
    curves_of,
    figure_at,
    gradient_side,
    kvtc_side,
    own_side,
    ratio_cell,
    release_side,
)
from passages import Passage, key_passages, passages
from self_training import SelfTrained, self_trained
from setting import QUALITIES, Setting
from trained_codec import TrainedCodec, trained_codec
from workloads import Model

KEY_PASSAGES = 3
OTHER_BATCH = 48
# These give about 4 and 8 bits to each component of KVTC's truncated basis.
WIDE_BUDGETS = (0.9, 1.7)


def at_other_batch(codec: TrainedCodec, passage: Passage) -> Path:
    path = passage.cache.with_name(f"{passage.cache.stem}-batch.slot")
    text = passage.cache.with_suffix(".txt").read_text()
    return codec.setting.workloads.cache_of(codec.model, path, text, "-ub", OTHER_BATCH)


def keys_of(codec: TrainedCodec) -> list[Score]:
    """Of the original, of that at another batch size, and then of ours by quality."""
    scores = [Score() for _ in range(2 + len(AIMS))]
    for passage in key_passages(codec.setting.workloads, codec.model, KEY_PASSAGES):
        codec.judge.begin(passage, scores[0])
        codec.judge.add(at_other_batch(codec, passage), 0, scores[1])
        for quality, score in zip(AIMS, scores[2:], strict=True):
            codec.add_packed(["--quality", quality], score)
    return scores


def size_column(floor: float, curves: Curves) -> dict[str, str]:
    landed = dict(zip(reversed(QUALITIES.values()), curves["serve"], strict=True))
    return {
        "the engine's noise floor, nats": f"{floor:.2g}",
        "**times smaller than f16, at those KLs above the floor**": cell_for_aims(
            lambda kl: f"{16 / figure_at(curves['serve'], kl):.1f}"
        ),
        "at the setting: KL above the floor, over its aim": cell_for_aims(
            lambda kl: f"{landed[kl].kl / kl:.2f}"
        ),
        "at the setting: times smaller than f16": cell_for_aims(
            lambda kl: f"{16 / landed[kl].rate:.1f}"
        ),
    }


def rival_column(curves: Curves) -> dict[str, str]:
    def over_kvtc(kl: float) -> str:
        """If KVTC never gets so close, its finest setting gives a bound."""
        ours = figure_at(curves["serve"], kl)
        forms = [curve for form, curve in curves.items() if form.startswith("KVTC")]
        if np.isfinite(best := min(at_kl(curve, kl, "rate") for curve in forms)):
            return f"{ours / best:.2f}"
        finest = [curve[-1] for curve in forms]
        bound = ours / min(score.rate for score in finest)
        return f"under {bound:.2f}, as its least KL is {min(score.kl for score in finest):.2g}"

    cells = {
        "bytes over those of a profile with gradients": ratio_cell(curves, "serve", "gradients"),
        "bytes over KVTC's": cell_for_aims(over_kvtc),
    }
    if "release" not in curves:
        return cells
    own = {
        "bytes over those of release 1.0, which has gradients": ratio_cell(
            curves, "serve", "release"
        )
    }
    return cells | own


def key_column(keys: Sequence[Score]) -> dict[str, str]:
    found = "{2}; {3} ({0}; {1})".format(*(sum(score.keys_found) for score in keys))
    return {
        f"of {len(keys[0].keys_found)} keys, found (the original; at another batch size)": found
    }


def cost_column(trained: SelfTrained) -> dict[str, str]:
    return {
        "tokens stored when training began": f"{trained.tokens:,}",
        "the profile, MB": f"{trained.profile_bytes / 1e6:.1f}",
        "tokens that repay it, beside exact rows": f"{trained.repaid_after_tokens:,}",
        "seconds until all sessions were lossy": f"{trained.seconds:.0f}",
        "the server's time for the probes, in prefilled tokens": f"{trained.probe_tokens:,.0f}",
        "the same with calibration and the sample": f"{trained.server_tokens:,.0f}",
        "the time to fit the bases, over the tokens' prefill": f"{trained.fit_prefills:.2f}",
        "the longest wait of four requests, in batches": f"{trained.wait_batches:.2f}",
        "the proxy's peak memory, MiB": f"{trained.peak_bytes >> 20:,}",
    }


def columns_of(setting: Setting, model: Model) -> list[dict[str, str]]:
    torch.set_num_threads(1)
    with trained_codec(setting, model) as codec:
        sides = [own_side(codec, "serve"), gradient_side(codec), kvtc_side(codec)]
        floor, curves = curves_of(codec, sides)
        sizes = size_column(floor, curves) | rival_column(curves) | key_column(keys_of(codec))
        return [sizes, cost_column(codec.trained)]


def run(setting: Setting, model: Model) -> None:
    models = {"f16 weights": model, "Q4_K_M weights": quantised(model, "Q4_K_M")}
    results = each_on_a_core(functools.partial(columns_of, setting), list(models.values()))
    tabulate(setting, model, dict(zip(models, results, strict=True)))


def widest_curves(setting: Setting, model: Model, of_kvtc: bool) -> tuple[float, Curves]:
    torch.set_num_threads(1)
    scratch = setting.scratch / ("kvtc" if of_kvtc else "kvtrie")
    scratch.mkdir()
    with trained_codec(dataclasses.replace(setting, scratch=scratch), model) as codec:
        if of_kvtc:
            return curves_of(codec, [kvtc_side(codec, WIDE_BUDGETS)])
        release = [release_side(codec, setting.beside)] if setting.beside else []
        return curves_of(codec, [own_side(codec, "serve"), gradient_side(codec), *release])


def run_widest(setting: Setting) -> None:
    """Each prefill takes minutes, so there is one column, and no keys are planted."""
    model = setting.smollm2("1.7B")
    weights = quantised(model, "Q4_K_M")
    workloads = setting.workloads.of(weights)
    # Both cores need these, so they are made first.
    trained = self_trained(workloads, weights)
    passages(workloads, weights, "measuring", PASSAGES)
    (_, rivals), (floor, curves) = each_on_a_core(
        functools.partial(widest_curves, setting, weights), [True, False]
    )
    tables = [size_column(floor, curves) | rival_column(curves | rivals), cost_column(trained)]
    tabulate(setting, model, {"Q4_K_M weights": tables})


def run_sizes(setting: Setting) -> None:
    """These are the sizes alone, with Q4_K_M weights and no rival."""
    columns = {}
    for model in (setting.smollm2("1.7B"), setting.smollm2("360M"), setting.models[0]):
        with trained_codec(setting, quantised(model, "Q4_K_M")) as codec:
            column = size_column(*curves_of(codec, [own_side(codec, "serve")]))
            profile = f"{codec.trained.profile_bytes / 1e6:.0f}"
            columns[model.name] = column | {"the profile, MB": profile}
    setting.report.columns(f"With Q4_K_M weights. {CAPTION}", columns)


def tabulate(setting: Setting, model: Model, columns: dict[str, list[dict[str, str]]]) -> None:
    titles = [f"**{model.name}:** {CAPTION}", "What training took."]
    for title, table in zip(titles, zip(*columns.values(), strict=True), strict=True):
        setting.report.columns(title, dict(zip(columns, table, strict=True)))
