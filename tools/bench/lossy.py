"""The lossy codec beside its rivals, at equal effect on the model."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from fidelity import Judge, Score
from lossy_rivals import cachegen, kivi, kvtc, llama_types, turboquant
from lossy_rivals.base import Coded, LossyRival
from matplotlib.figure import Figure
from passages import Passage, key_passages, passages
from setting import QUALITIES, Setting, bytes_beside_profile
from slot_files import write_changed
from timing import Word, ask
from workloads import Model

OURS = "kvtrie"

Curves = dict[str, list[Score]]


@dataclass
class Bench:
    setting: Setting
    model: Model
    judge: Judge

    def count(self, in_full_run: int) -> int:
        return max(in_full_run * self.setting.documents // 3, 1)

    def add_ours(self, scores: Sequence[Score]) -> None:
        archive, decoded = self.setting.scratch / "one.kvt", self.setting.scratch / "decoded"
        cache = self.judge.passage.cache
        flags: list[Word] = [
            "--codec",
            "lossy",
            "--profile",
            self.setting.profile(self.model, "lossy"),
        ]
        for quality, score in zip(QUALITIES, scores, strict=True):
            archive.unlink(missing_ok=True)
            ask("pack", archive, cache, "--quality", quality, "--quiet", *flags)
            ask("unpack", archive, cache.name, "-o", decoded, "--force")
            self.judge.add(decoded, 8 * bytes_beside_profile(archive), score)

    def add_theirs(self, coded: Coded, score: Score) -> None:
        decoded = self.setting.scratch / "decoded"
        write_changed(self.judge.passage.cache, coded.planes.half().numpy(), decoded)
        self.judge.add(decoded, coded.bits, score)

    def ours(self, some: Sequence[Passage]) -> list[Score]:
        scores = [Score() for _ in QUALITIES]
        for passage in some:
            self.judge.begin(passage)
            self.add_ours(scores)
        return scores

    def curves(self, rivals: Sequence[LossyRival]) -> Curves:
        ours = [Score() for _ in QUALITIES]
        points: dict[str, dict[float, Score]] = defaultdict(dict)
        for passage in passages(self.setting.workloads, self.model, "measuring", self.count(6)):
            self.judge.begin(passage)
            self.add_ours(ours)
            for rival in rivals:
                for value in rival.settings:
                    for coded in rival.code(passage.cache, value):
                        self.add_theirs(coded, points[coded.form].setdefault(value, Score(value)))
        return {OURS: ours} | {form: list(scores.values()) for form, scores in points.items()}

    def retrieval(self, rival: LossyRival, equals: Sequence[tuple[str, float]]) -> list[Score]:
        """Of the original, then ours by quality, then the rival in those forms and settings."""
        scores = [Score() for _ in range(1 + 2 * len(QUALITIES))]
        for passage in key_passages(self.setting.workloads, self.model, self.count(9)):
            self.judge.begin(passage, scores[0])
            self.add_ours(scores[1 : 1 + len(QUALITIES)])
            for (form, value), score in zip(equals, scores[-len(equals) :], strict=True):
                coded = next(c for c in rival.code(passage.cache, value) if c.form == form)
                self.add_theirs(coded, score)
        return scores


def at_kl(curve: Sequence[Score], kl: float, figure: str) -> float:
    """Between the first point that is as good and the one before, in logarithms; else infinite."""
    index = next((i for i, score in enumerate(curve) if score.kl <= kl), None)
    if index is None:
        return float("inf")
    # Before the cheapest point the curve is drawn on, which can only flatter the rival.
    worse, better = curve[max(index, 1) - 1 : max(index, 1) + 1]
    share = np.log(kl / worse.kl) / np.log(better.kl / worse.kl)
    return float(getattr(worse, figure) ** (1 - share) * getattr(better, figure) ** share)


def best_form(curves: Curves, family: str, kl: float) -> str:
    forms = [form for form in curves if form.startswith(family)]
    return min(forms, key=lambda form: at_kl(curves[form], kl, "rate"))


def tabulate(bench: Bench, curves: Curves, rivals: Sequence[LossyRival]) -> None:
    ours = curves[OURS]
    forms = [best_form(curves, "KVTC", score.kl) for score in ours]
    pairs = list(zip(forms, ours, strict=True))
    equals = [(form, at_kl(curves[form], score.kl, "setting")) for form, score in pairs]
    retrieved = bench.retrieval(rivals[0], equals)
    keys = [f"{np.mean(score.keys_found):.1%}" for score in retrieved]
    rows = [
        ["", *QUALITIES],
        ["mean KL, nats", *(f"{score.kl:.4f}" for score in ours)],
        ["bits a value", *(f"{score.rate:.3f}" for score in ours)],
        ["ratio to f16", *(f"{16 / score.rate:.0f}" for score in ours)],
        ["same likeliest token", *(f"{np.mean(score.agreements):.1%}" for score in ours)],
        ["perplexity over the original's", *(f"{score.perplexity_ratio:.3f}" for score in ours)],
    ]
    for rival in rivals:
        rates = [at_kl(curves[best_form(curves, rival.name, s.kl)], s.kl, "rate") for s in ours]
        cells = [
            f"{score.rate / rate:.3f} of {rate:.2f}" if np.isfinite(rate) else "never as good"
            for score, rate in zip(ours, rates, strict=True)
        ]
        rows.append([f"bits over those of {rival.name}, at that KL", *cells])
    rows.append(["KVTC's best form", *(form.removeprefix("KVTC, ") for form in forms)])
    tails = [f"{s.p99:.3f} ({at_kl(curves[form], s.kl, 'p99'):.3f})" for form, s in pairs]
    rows.append(["99th percentile of KL (KVTC's)", *tails])
    found = [f"{a} ({b})" for a, b in zip(keys[1:4], keys[4:], strict=True)]
    planted = len(retrieved[0].keys_found)
    rows.append([f"of {planted} keys, found (KVTC's); the original finds {keys[0]}", *found])
    before = np.array(retrieved[0].keys_found)
    flips = [
        f"-{(before & ~after).sum()} +{(after & ~before).sum()}"
        for after in (np.array(score.keys_found) for score in retrieved[1:])
    ]
    changes = [f"{a} ({b})" for a, b in zip(flips[:3], flips[3:], strict=True)]
    rows.append(["keys lost and gained beside the original (KVTC's)", *changes])
    margins = np.array(retrieved[0].key_margins)
    leads = [f"{margins[~np.array(s.keys_found)].max(initial=0):.2f}" for s in retrieved[1:]]
    surest = [f"{a} ({b})" for a, b in zip(leads[:3], leads[3:], strict=True)]
    rows.append(["the original's lead on the surest lost key, nats (KVTC's)", *surest])
    for kind, title in (("code", "Python source"), ("languages", "four other languages")):
        scores = bench.ours(passages(bench.setting.workloads, bench.model, kind, bench.count(4)))
        cells = [
            f"{score.kl / kl:.2f}, at {score.rate:.3f} bits"
            for score, kl in zip(scores, QUALITIES.values(), strict=True)
        ]
        rows.append([f"KL over the setting on {title}", *cells])
    passage_count = len(ours[0].agreements)
    bench.setting.report.table(f"**{bench.model.name}:** {passage_count} passages.", rows)


def plot(all_curves: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(2.8 + 4 * len(all_curves), 4), layout="constrained")
    grid = figure.subplots(1, len(all_curves), squeeze=False, sharey=True)
    for axes, (name, curves) in zip(grid.flat, all_curves.items(), strict=True):
        for form, scores in curves.items():
            style = {"color": "black", "lw": 2} if form == OURS else {"lw": 1}
            axes.plot([s.rate for s in scores], [s.kl for s in scores], "o-", label=form, **style)
        axes.set(title=name, xscale="log", yscale="log", ylim=(5e-4, 0.3))
        axes.set_xticks(ticks := [0.125, 0.25, 0.5, 1, 2, 4, 8], [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
    figure.supxlabel("bits a value")
    figure.supylabel("mean KL, nats")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def rivals_of(setting: Setting, model: Model) -> list[LossyRival]:
    workloads = setting.workloads
    calibration = workloads.training_caches(model, setting.training_tokens)
    return [
        kvtc.rival(model, calibration, setting.profile_path(model, "lossy").with_suffix(".kvtc")),
        turboquant.rival(model),
        kivi.rival(),
        cachegen.rival(workloads.document(model, 0)),
        llama_types.rival(model, *(workloads.document(model, 0, kind) for kind in ("f16", "q8_0"))),
    ]


def run(setting: Setting) -> None:
    setting.report.text("![Mean KL against bits a value](lossy.png)")
    all_curves = {}
    checks = [["", "rival", "measured (expected)"]]
    for model in setting.models:
        rivals = rivals_of(setting, model)
        checks += [[model.name, rival.name, rival.check()] for rival in rivals]
        with contextlib.closing(Judge(model)) as judge:
            bench = Bench(setting, model, judge)
            all_curves[model.name] = bench.curves(rivals)
            tabulate(bench, all_curves[model.name], rivals)
    setting.report.table("The rivals beside their published behaviour.", checks)
    plot(all_curves, setting.report.folder / "lossy.png")
