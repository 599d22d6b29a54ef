"""Curves of bytes against KL for the lossy codec's profiles and their rivals, on equal passages."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from fidelity import Score
from lossy import at_kl
from lossy_rivals import kvtc
from passages import passages
from setting import QUALITIES
from slot_files import write_changed
from timing import Word, ask
from trained_codec import TrainedCodec, take_floor_off

AIMS = {name: QUALITIES[name] for name in ("high", "medium")}
# Both profiles with gradients get a finer point than `high`, which often lands above its aim.
FINEST_AIM = 0.0007
PASSAGES = 3
CAPTION = f"{PASSAGES} passages. Two figures are for `high` and for `medium`."

Curves = dict[str, list[Score]]
Points = dict[str, dict[float, Score]]  # by curve and setting
# Each of these adds the judge's current passage to some of the curves. It is also given the floor.
Side = Callable[[Points, Score], None]


def own_side(codec: TrainedCodec, name: str, begun: Path | None = None) -> Side:
    def add(points: Points, floor: Score) -> None:
        for quality, aim in reversed(QUALITIES.items()):
            codec.add_packed(["--quality", quality], points[name][aim], begun)

    return add


def gradient_floor(codec: TrainedCodec) -> float:
    return ask("inspect", codec.gradient_profile("gradients"))["floor_kl"] or 0


def gradient_side(codec: TrainedCodec) -> Side:
    begun = codec.gradient_archive("gradients")
    add_qualities = own_side(codec, "gradients", begun)
    own_floor = gradient_floor(codec)

    def add(points: Points, floor: Score) -> None:
        add_qualities(points, floor)
        total: list[Word] = ["--max-kl", f"{own_floor + FINEST_AIM:.5f}"]
        codec.add_packed(total, points["gradients"][FINEST_AIM], begun)

    return add


def release_side(codec: TrainedCodec, program: Path) -> Side:
    begun = codec.gradient_archive("release", program)

    def add(points: Points, floor: Score) -> None:
        for aim in (*reversed(QUALITIES.values()), FINEST_AIM):
            total: list[Word] = ["--max-kl", f"{aim + floor.kl:.5f}"]  # Its aims include the floor.
            codec.add_packed(total, points["release"][aim], begun, program)

    return add


def kvtc_side(codec: TrainedCodec, budgets: Sequence[float] = (0.45, 0.9, 1.7, 3)) -> Side:
    rival = kvtc.rival(codec.model, codec.trained.caches(), codec.kept("kvtc"))

    def add(points: Points, floor: Score) -> None:
        cache = codec.judge.passage.cache
        for budget in budgets:
            for coded in rival.code(cache, budget):
                write_changed(cache, coded.planes.half().numpy(), codec.decoded)
                codec.judge.add(codec.decoded, coded.bits, points[coded.form][budget])
                del coded  # The next one needs its memory.

    return add


def curves_of(codec: TrainedCodec, sides: Sequence[Side]) -> tuple[float, Curves]:
    """Returns the floor, and each codec's scores above it, from the coarsest on."""
    floor = Score()
    points: Points = defaultdict(lambda: defaultdict(Score))
    for passage in passages(codec.setting.workloads, codec.model, "measuring", PASSAGES):
        codec.judge.begin(passage)
        codec.add_floor(floor)
        for side in sides:
            side(points, floor)
    for score in (score for curve in points.values() for score in curve.values()):
        take_floor_off(score, floor)
    for form, curve in points.items():
        for aim, score in curve.items():
            score.setting = aim
        pairs = (f"{score.rate:.3f} at {score.kl:.4f}" for score in curve.values())
        print(f"{codec.model.name}, {form}: bits a value {', '.join(pairs)}", flush=True)
    return floor.kl, {form: list(curve.values()) for form, curve in points.items()}


def figure_at(curve: Sequence[Score], kl: float, figure: str = "rate") -> float:
    """Past the finest point, the line through the last two is drawn on."""
    if curve[-1].kl <= kl:
        return at_kl(curve, kl, figure)
    worse, better = curve[-2:]
    share = np.log(kl / worse.kl) / np.log(better.kl / worse.kl)
    return float(getattr(worse, figure) ** (1 - share) * getattr(better, figure) ** share)


def cell_for_aims(cell: Callable[[float], str]) -> str:
    return "; ".join(cell(aim) for aim in AIMS.values())


def ratio_cell(curves: Curves, first: str, second: str) -> str:
    """Returns the first curve's bytes over the second's, at each aim."""
    return cell_for_aims(
        lambda kl: f"{figure_at(curves[first], kl) / figure_at(curves[second], kl):.2f}"
    )


def release_column(curves: Curves) -> dict[str, str]:
    """Release 1.0 trains only with gradients, so it stands beside such a profile of ours."""
    return {
        "release 1.0: times smaller than f16": cell_for_aims(
            lambda kl: f"{16 / figure_at(curves['release'], kl):.1f}"
        ),
        "**with gradients: bytes over those of release 1.0**": ratio_cell(
            curves, "gradients", "release"
        ),
    }
