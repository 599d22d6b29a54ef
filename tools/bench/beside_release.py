"""The codecs that need a profile, beside those of release 1.0: their bytes, and their speed."""

import functools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from llama_tools import quantised
from lossy_curves import (
    AIMS,
    CAPTION,
    PASSAGES,
    curves_of,
    figure_at,
    gradient_floor,
    gradient_side,
    release_column,
    release_side,
)
from passages import passages
from self_training import self_trained
from setting import Setting
from timing import KVTRIE, Job, Word, ask, best_seconds, removing, require_equal
from trained_codec import trained_codec
from workloads import Model

COMMANDS = {
    "pack": "`pack`, times as fast",
    "verify": "`verify`, which decodes into memory, times as fast",
    "unpack": "`unpack`, to a file in memory, times as fast",
}


class Side(NamedTuple):
    program: Path
    begun: Path  # an archive that has the profile already
    flags: Sequence[Word]


def release_of(setting: Setting) -> Path:
    if not setting.beside:
        raise RuntimeError("this part needs --beside, with the program of release 1.0")
    return setting.beside


def models_of(setting: Setting) -> list[Model]:
    return [quantised(model, "Q4_K_M") for model in (setting.models[0], setting.smollm2("1.7B"))]


def speed_ups(setting: Setting, cache: Path, sides: Mapping[str, Side]) -> dict[str, float]:
    """Returns the time of each command of "release" over that of "ours", on one core.

    Each side's archive is left in the scratch folder, under its name.
    """
    output = setting.scratch / "output"
    jobs = {}
    for command in COMMANDS:
        for name, (program, begun, flags) in sides.items():
            archive = setting.scratch / name
            words: dict[str, list[Word]] = {
                "pack": [cache, "--name", "a", *flags],
                "verify": ["a", "--quiet"],
                "unpack": ["a", "-o", output, "--quiet"],
            }
            fresh = functools.partial(shutil.copyfile, begun, archive)
            before = fresh if command == "pack" else removing(output)
            jobs[f"{name} {command}"] = Job([program, command, archive, *words[command]], before, 1)
    best = best_seconds(jobs, setting.rounds)
    print(", ".join(f"{name} {time:.2f} s" for name, time in best.items()), flush=True)
    return {command: best[f"release {command}"] / best[f"ours {command}"] for command in COMMANDS}


def lossy_column(setting: Setting, model: Model) -> dict[str, str]:
    release = release_of(setting)
    with trained_codec(setting, model) as codec:
        floor, curves = curves_of(codec, [gradient_side(codec), release_side(codec, release)])

        def side(program: Path, name: str, own_floor: float, kl: float) -> Side:
            """Its setting is the one that gave that KL above the floor."""
            total = own_floor + figure_at(curves[name], kl, "setting")
            flags = codec.lossy_flags(["--max-kl", f"{total:.5f}"])
            return Side(program, codec.gradient_archive(name, program), flags)

        ratios = [
            speed_ups(
                setting,
                codec.judge.passage.cache,
                {
                    "release": side(release, "release", floor, kl),
                    "ours": side(KVTRIE, "gradients", gradient_floor(codec), kl),
                },
            )
            for kl in AIMS.values()
        ]
    return release_column(curves) | {
        title: "; ".join(f"{each[command]:.2f}" for each in ratios)
        for command, title in COMMANDS.items()
    }


def run_lossy(setting: Setting) -> None:
    columns = {model.name: lossy_column(setting, model) for model in models_of(setting)}
    setting.report.columns(f"{CAPTION} Times are at equal KL, on one core.", columns)


def exact_column(setting: Setting, model: Model) -> dict[str, str]:
    workloads = setting.workloads.of(model)
    trained = self_trained(workloads, model)
    cache = passages(workloads, model, "measuring", PASSAGES)[-1].cache
    engine: list[Word] = ["--model", model.path, "--quiet"]
    sides = {}
    for name, program in (("release", release_of(setting)), ("ours", KVTRIE)):
        profile = workloads.folder / f"{trained.tokens}-exact-{name}.kvp"
        if not profile.exists():
            ask("train", "-o", profile, *trained.caches(), *engine, program=program)
        begun = setting.scratch / f"{model.name}-{name}.kvt"
        first: list[Word] = ["--prompt", "One, two, three, four.", "--name", "first"]
        ask("capture", begun, *first, "--profile", profile, *engine, program=program)
        sides[name] = Side(program, begun, engine)
    ratios = speed_ups(setting, cache, sides)
    require_equal(cache, setting.scratch / "output")
    added = {
        name: (setting.scratch / name).stat().st_size - side.begun.stat().st_size
        for name, side in sides.items()
    }
    return {"bytes over those of release 1.0": f"{added['ours'] / added['release']:.3f}"} | {
        title: f"{ratios[command]:.2f}" for command, title in COMMANDS.items()
    }


def run_exact(setting: Setting) -> None:
    columns = {model.name: exact_column(setting, model) for model in models_of(setting)}
    setting.report.columns("One passage at the default level with a profile, on one core.", columns)
