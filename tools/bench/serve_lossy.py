"""The profile that `kvtrie serve` trains by itself, beside one with gradients and beside KVTC."""

import contextlib
import dataclasses
import functools
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from cores import each_on_a_core
from fidelity import Judge, Score
from llama_tools import quantised
from lossy import at_kl
from lossy_rivals import kvtc
from passages import Passage, key_passages, passages
from self_training import SelfTrained, self_trained
from setting import QUALITIES, Setting
from slot_files import read_planes, write_changed
from timing import Word, ask
from workloads import Model

AIMS = {name: QUALITIES[name] for name in ("high", "medium")}
PASSAGES, KEY_PASSAGES = 3, 3
OTHER_BATCH = 48
SINKS = 4
LEAST_EXCESS = 1e-5


@dataclass
class Bench:
    setting: Setting
    model: Model
    trained: SelfTrained
    judge: Judge

    @property
    def decoded(self) -> Path:
        return self.setting.scratch / "decoded"

    def add_floor(self, score: Score) -> None:
        planes = np.stack(read_planes(self.judge.passage.cache))
        flips = np.random.default_rng(1).integers(0, 2, planes[:, SINKS:].shape, np.uint16)
        planes.view(np.uint16)[:, SINKS:] ^= flips
        write_changed(self.judge.passage.cache, planes, self.decoded)
        self.judge.add(self.decoded, 0, score)

    def add_packed(self, quality: str, score: Score, profile: Path | None = None) -> None:
        """With no profile, it goes into a copy of the archive that `serve` has left."""
        archive, cache = self.setting.scratch / "one.kvt", self.judge.passage.cache
        archive.unlink(missing_ok=True)
        if not profile:
            shutil.copyfile(self.trained.archive, archive)
        flags: list[Word] = ["--codec", "lossy", "--quality", quality, "--no-measure", "--quiet"]
        flags += ["--model", self.model.path]
        if profile:
            flags += ["--profile", profile]
        added = ask("pack", archive, cache, *flags)
        ask("unpack", archive, cache.name, "-o", self.decoded, "--force")
        self.judge.add(self.decoded, 8 * (added["bytes_added"] - added["profile_bytes"]), score)

    def kept(self, name: str) -> Path:
        """Returns where something that is fitted on as many tokens is kept between runs."""
        return self.setting.workloads.folder / f"{self.trained.tokens}-{name}"

    def gradient_profile(self) -> Path:
        path = self.kept("gradients.kvp")
        if not path.exists():
            flags: list[Word] = ["--model", self.model.path, "--codec", "lossy", "--quiet"]
            if not ask("train", "-o", path, self.trained.chats, *flags)["gradients"]:
                raise RuntimeError(f"{self.model.name} gives no gradients")
        return path

    def curves(self) -> tuple[float, dict[str, list[Score]]]:
        """Returns the floor, and each codec's scores above it, from the coarsest on."""
        workloads, gradients = self.setting.workloads, self.gradient_profile()
        calibration = workloads.training_caches(self.model, self.trained.tokens)
        rival = kvtc.rival(self.model, calibration, self.kept("kvtc"))
        floor = Score()
        points: dict[str, dict[float, Score]] = defaultdict(lambda: defaultdict(Score))
        for passage in passages(workloads, self.model, "measuring", PASSAGES):
            self.judge.begin(passage)
            self.add_floor(floor)
            for quality, aim in reversed(QUALITIES.items()):
                self.add_packed(quality, points["serve"][aim])
                self.add_packed(quality, points["gradients"][aim], gradients)
            for budget in rival.settings[2:]:
                for coded in rival.code(passage.cache, budget):
                    write_changed(passage.cache, coded.planes.half().numpy(), self.decoded)
                    self.judge.add(self.decoded, coded.bits, points[coded.form][budget])
        for score in (score for curve in points.values() for score in curve.values()):
            score.divergences = [max(score.kl - floor.kl, LEAST_EXCESS)]
        return floor.kl, {form: list(curve.values()) for form, curve in points.items()}

    def at_other_batch(self, passage: Passage) -> Path:
        path = passage.cache.with_name(f"{passage.cache.stem}-batch.slot")
        text = passage.cache.with_suffix(".txt").read_text()
        return self.setting.workloads.cache_of(self.model, path, text, "-ub", OTHER_BATCH)

    def keys(self) -> list[Score]:
        """Of the original, of that at another batch size, and then of ours by quality."""
        scores = [Score() for _ in range(2 + len(AIMS))]
        for passage in key_passages(self.setting.workloads, self.model, KEY_PASSAGES):
            self.judge.begin(passage, scores[0])
            self.judge.add(self.at_other_batch(passage), 0, scores[1])
            for quality, score in zip(AIMS, scores[2:], strict=True):
                self.add_packed(quality, score)
        return scores


def rate_at(curve: Sequence[Score], kl: float) -> float:
    """Past the finest point, the line through the last two is drawn on."""
    if curve[-1].kl <= kl:
        return at_kl(curve, kl, "rate")
    worse, better = curve[-2:]
    share = np.log(kl / worse.kl) / np.log(better.kl / worse.kl)
    return float(worse.rate ** (1 - share) * better.rate**share)


def column(bench: Bench) -> dict[str, str]:
    floor, curves = bench.curves()
    keys = bench.keys()

    def each(cell: Callable[[float], str]) -> str:
        return "; ".join(cell(aim) for aim in AIMS.values())

    def ours(kl: float) -> float:
        return rate_at(curves["serve"], kl)

    def best_kvtc(kl: float) -> float:
        return min(rate_at(curve, kl) for form, curve in curves.items() if form.startswith("KVTC"))

    landed = dict(zip(reversed(QUALITIES.values()), curves["serve"], strict=True))
    planted = len(keys[0].keys_found)
    found = "{2}; {3} ({0}; {1})".format(*(sum(score.keys_found) for score in keys))
    return {
        "the engine's noise floor, nats": f"{floor:.2g}",
        "**times smaller than f16, at those KLs above the floor**": each(
            lambda kl: f"{16 / ours(kl):.1f}"
        ),
        "bytes over those of a profile with gradients": each(
            lambda kl: f"{ours(kl) / rate_at(curves['gradients'], kl):.2f}"
        ),
        "bytes over KVTC's": each(lambda kl: f"{ours(kl) / best_kvtc(kl):.2f}"),
        "at the setting: KL above the floor, over its aim": each(
            lambda kl: f"{landed[kl].kl / kl:.2f}"
        ),
        "at the setting: times smaller than f16": each(lambda kl: f"{16 / landed[kl].rate:.1f}"),
        f"of {planted} keys, found (the original; at another batch size)": found,
    }


def cost_column(trained: SelfTrained) -> dict[str, str]:
    return {
        "tokens stored when training began": f"{trained.tokens:,}",
        "the profile, MB": f"{trained.profile_bytes / 1e6:.1f}",
        "tokens that repay it, beside exact rows": f"{trained.repaid_after_tokens:,}",
        "seconds until all sessions were lossy": f"{trained.seconds:.0f}",
        "the server's time for the probes, in prefilled tokens": f"{trained.probe_tokens:,.0f}",
        "the same with calibration and the sample": f"{trained.server_tokens:,.0f}",
        "the longest wait of four requests, in batches": f"{trained.wait_batches:.2f}",
        "the proxy's peak memory, MiB": f"{trained.peak_bytes >> 20:,}",
    }


def columns_of(setting: Setting, model: Model) -> list[dict[str, str]]:
    torch.set_num_threads(1)
    workloads = setting.workloads.of(model)
    own = dataclasses.replace(setting, workloads=workloads, scratch=setting.scratch / model.name)
    own.scratch.mkdir()
    trained = self_trained(workloads, model)
    with contextlib.closing(Judge(model)) as judge:
        return [column(Bench(own, model, trained, judge)), cost_column(trained)]


def run(setting: Setting, model: Model) -> None:
    models = {"f16 weights": model, "Q4_K_M weights": quantised(model, "Q4_K_M")}
    results = each_on_a_core(functools.partial(columns_of, setting), list(models.values()))
    columns = dict(zip(models, results, strict=True))
    titles = [
        f"**{model.name}:** {PASSAGES} passages. Two figures are for `high` and for `medium`.",
        "What training took.",
    ]
    for title, table in zip(titles, zip(*columns.values(), strict=True), strict=True):
        rows = ([row, *(cells[row] for cells in table)] for row in table[0])
        setting.report.table(title, [["", *columns], *rows])


def run_small(setting: Setting) -> None:
    run(setting, setting.models[0])


def run_larger(setting: Setting) -> None:
    small = setting.models[0]
    path = small.path.with_name("smollm2-360m.gguf")
    run(setting, dataclasses.replace(small, name="SmolLM2-360M", path=path))
