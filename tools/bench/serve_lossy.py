"""The profile that `kvtrie serve` trains by itself, beside those with gradients and beside KVTC."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from cores import each_on_a_core
from fidelity import Score
from llama_tools import quantised
from lossy import at_kl
from lossy_rivals import kvtc
from passages import Passage, key_passages, passages
from self_training import SelfTrained
from setting import QUALITIES, Setting
from slot_files import write_changed
from timing import Word
from trained_codec import TrainedCodec, take_floor_off, trained_codec
from workloads import Model

AIMS = {name: QUALITIES[name] for name in ("high", "medium")}
PASSAGES, KEY_PASSAGES = 3, 3
OTHER_BATCH = 48

Curves = dict[str, list[Score]]
Points = dict[str, dict[float, Score]]  # by curve and setting
# Each of these adds the judge's current passage to some of the curves. It is also given the floor.
Side = Callable[[Points, Score], None]


def own_side(codec: TrainedCodec, name: str, begun: Path | None = None) -> Side:
    def add(points: Points, floor: Score) -> None:
        for quality, aim in reversed(QUALITIES.items()):
            codec.add_packed(["--quality", quality], points[name][aim], begun)

    return add


def release_side(codec: TrainedCodec, program: Path) -> Side:
    begun = codec.gradient_archive("release", program)

    def add(points: Points, floor: Score) -> None:
        for aim in reversed(QUALITIES.values()):
            total: list[Word] = ["--max-kl", f"{aim + floor.kl:.4f}"]  # Its aims include the floor.
            codec.add_packed(total, points["release"][aim], begun, program)

    return add


def kvtc_side(codec: TrainedCodec) -> Side:
    rival = kvtc.rival(codec.model, codec.trained.caches(), codec.kept("kvtc"))

    def add(points: Points, floor: Score) -> None:
        cache = codec.judge.passage.cache
        for budget in rival.settings[2:]:
            for coded in rival.code(cache, budget):
                write_changed(cache, coded.planes.half().numpy(), codec.decoded)
                codec.judge.add(codec.decoded, coded.bits, points[coded.form][budget])

    return add


def rivals_of(codec: TrainedCodec) -> list[Side]:
    sides = [own_side(codec, "gradients", codec.gradient_archive("gradients")), kvtc_side(codec)]
    return [*sides, release_side(codec, codec.setting.beside)] if codec.setting.beside else sides


def curves_of(codec: TrainedCodec, rivals: Sequence[Side]) -> tuple[float, Curves]:
    """Returns the floor, and each codec's scores above it, from the coarsest on."""
    floor = Score()
    points: Points = defaultdict(lambda: defaultdict(Score))
    for passage in passages(codec.setting.workloads, codec.model, "measuring", PASSAGES):
        codec.judge.begin(passage)
        codec.add_floor(floor)
        for side in (own_side(codec, "serve"), *rivals):
            side(points, floor)
    for score in (score for curve in points.values() for score in curve.values()):
        take_floor_off(score, floor)
    return floor.kl, {form: list(curve.values()) for form, curve in points.items()}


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


def figure_at(curve: Sequence[Score], kl: float, figure: str = "rate") -> float:
    """Past the finest point, the line through the last two is drawn on."""
    if curve[-1].kl <= kl:
        return at_kl(curve, kl, figure)
    worse, better = curve[-2:]
    share = np.log(kl / worse.kl) / np.log(better.kl / worse.kl)
    return float(getattr(worse, figure) ** (1 - share) * getattr(better, figure) ** share)


def each(cell: Callable[[float], str]) -> str:
    return "; ".join(cell(aim) for aim in AIMS.values())


def size_column(floor: float, curves: Curves) -> dict[str, str]:
    landed = dict(zip(reversed(QUALITIES.values()), curves["serve"], strict=True))
    return {
        "the engine's noise floor, nats": f"{floor:.2g}",
        "**times smaller than f16, at those KLs above the floor**": each(
            lambda kl: f"{16 / figure_at(curves['serve'], kl):.1f}"
        ),
        "at the setting: KL above the floor, over its aim": each(
            lambda kl: f"{landed[kl].kl / kl:.2f}"
        ),
        "at the setting: times smaller than f16": each(lambda kl: f"{16 / landed[kl].rate:.1f}"),
    }


def rival_column(curves: Curves) -> dict[str, str]:
    def over(first: str, second: str, figure: str = "rate") -> str:
        pair = [
            functools.partial(figure_at, curves[name], figure=figure) for name in (first, second)
        ]
        return each(lambda kl: f"{pair[0](kl) / pair[1](kl):.2f}")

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
        "bytes over those of a profile with gradients": over("serve", "gradients"),
        "bytes over KVTC's": each(over_kvtc),
    }
    if "release" not in curves:
        return cells
    return cells | {
        "bytes over those of release 1.0, which has gradients": over("serve", "release"),
        "with gradients: bytes over those of release 1.0": over("gradients", "release"),
        "with gradients: CPU time of `pack` over its": over("gradients", "release", "pack_seconds"),
        "the same for `unpack`": over("gradients", "release", "unpack_seconds"),
    }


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
        floor, curves = curves_of(codec, rivals_of(codec))
        sizes = size_column(floor, curves) | rival_column(curves) | key_column(keys_of(codec))
        return [sizes, cost_column(codec.trained)]


def run(setting: Setting, model: Model) -> None:
    models = {"f16 weights": model, "Q4_K_M weights": quantised(model, "Q4_K_M")}
    results = each_on_a_core(functools.partial(columns_of, setting), list(models.values()))
    tabulate(setting, model, dict(zip(models, results, strict=True)))


def run_widest(setting: Setting) -> None:
    """Each prefill takes minutes, so there is one column, and no keys are planted."""
    model = setting.smollm2("1.7B")
    with trained_codec(setting, quantised(model, "Q4_K_M")) as codec:
        tables = [size_column(*curves_of(codec, [])), cost_column(codec.trained)]
    tabulate(setting, model, {"Q4_K_M weights": tables})


def run_widest_rivals(setting: Setting) -> None:
    model = setting.smollm2("1.7B")
    with trained_codec(setting, quantised(model, "Q4_K_M")) as codec:
        _, curves = curves_of(codec, rivals_of(codec))
    tabulate(setting, model, {"Q4_K_M weights": [rival_column(curves)]})


def tabulate(setting: Setting, model: Model, columns: dict[str, list[dict[str, str]]]) -> None:
    titles = [
        f"**{model.name}:** {PASSAGES} passages. Two figures are for `high` and for `medium`.",
        "What training took.",
    ]
    for title, table in zip(titles, zip(*columns.values(), strict=True), strict=False):
        rows = ([row, *(cells[row] for cells in table)] for row in table[0])
        setting.report.table(title, [["", *columns], *rows])
