"""Sizes and speeds beside the rivals, on caches that trained models made."""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import agent
import beside_release
import crossing
import curve
import daily
import documents
import exact_speed
import growth
import hot_loops
import lmcache_part
import lossy
import lossy_history
import model_codecs
import near_copies
import neon
import plain
import policies
import prediction
import restoring
import scale
import serve_capacity
import serve_lossy
import serve_reuse
import serve_space
import serving
import states
import training
import transformers_part
from report import Report
from setting import FAST, Setting
from timing import ROOT, WORK, describe_run, keep_freed_memory
from workloads import MEASURING_FILES, TRAINING_FILES, Model, Workloads

PARTS: dict[str, Callable[[Setting], None]] = {
    "train": training.run,
    "curve": curve.run,
    "documents": documents.run,
    "exact-speed": exact_speed.run,
    "agent": agent.run,
    "restore": restoring.run,
    "serve": serving.run,
    "serve-reuse": lambda setting: serve_reuse.run(setting.report, setting.workloads.corpus),
    "serve-space": lambda setting: serve_space.run(setting.report),
    "daily": daily.run,
    "lossy-sizes": serve_lossy.run_sizes,
    "serve-lossy": lambda setting: serve_lossy.run(setting, setting.models[0]),
    "serve-lossy-360m": lambda setting: serve_lossy.run(setting, setting.smollm2("360M")),
    "serve-lossy-1.7b": serve_lossy.run_widest,
    "serve-capacity": serve_capacity.run,
    "lossy": lossy.run,
    "lossy-long": lossy_history.run_long,
    "lossy-rounds": lossy_history.run_rounds,
    "lossy-release": beside_release.run_lossy,
    "profile-release": beside_release.run_exact,
    "states": states.run_fidelity,
    "states-turns": states.run_turns,
    "states-speed": states.run_speed,
    "model": model_codecs.run,
    "prediction": prediction.run,
    "policies": policies.run,
    "near-copies": near_copies.run,
    "sharing": plain.sharing,
    "speed": plain.speeds,
    "loops": hot_loops.run,
    "neon": neon.run,
    "lmcache": lmcache_part.run,
    "transformers": transformers_part.run,
    "crossing": crossing.run,
    "memory": plain.memory,
    "length": scale.long_session,
    "sessions": scale.many_sessions,
    "appends": scale.many_appends,
    "refusals": scale.refusals,
    "train-wide": training.run_wide,
    "train-70b": training.run_largest,
    "growth": lambda setting: growth.run(setting.report, None),
}
QUICK_PARTS = ["train", "documents", "restore", "agent", "near-copies", "loops"]
# These give every figure of the README.
HEADLINE_PARTS = ["lossy-sizes", "agent", "serve"]
PARTS_BESIDE_RELEASE = ["lossy-release", "profile-release", "states-turns"]


def setting_of(args: argparse.Namespace, report: Report, scratch: Path) -> Setting:
    workloads = Workloads(args.corpus)
    if args.quick:
        return Setting(
            workloads,
            report,
            scratch,
            models=[Model("SmolLM2", args.models / "smollm2.gguf", 2048, 8192, 1e5)],
            elements=["f16", "q8_0"],
            documents=1,
            conversations=2,
            training_tokens=8192,
            appends=300,
            rounds=1,
            swapped_turns=2,
            listed_sessions=[100, 1000],
        )
    return Setting(
        workloads,
        report,
        scratch,
        models=[
            Model("SmolLM2", args.models / "smollm2.gguf", 4096, 8192, 1e5),
            Model("GPT-2", args.models / "gpt2.gguf", 1024, 1024, 0),
        ],
        elements=["f16", "bf16", "q8_0"],
        documents=3,
        conversations=8,
        training_tokens=49152,
        appends=args.appends,
        rounds=3,
        swapped_turns=3,
        listed_sessions=[1000, 3000, 10_000],
        beside=args.beside,
    )


def run_part(name: str, args: argparse.Namespace, report: Report) -> bool:
    """A failure is shown and the run goes on, as the other parts take hours."""
    start = time.perf_counter()
    report.begin_part(name)
    with tempfile.TemporaryDirectory(dir=FAST, prefix="kvtrie-bench-") as scratch:
        try:
            PARTS[name](setting_of(args, report, Path(scratch)))
        except Exception:
            traceback.print_exc()
            return False
    report.close_part(name)
    seconds = time.perf_counter() - start
    print(f"\nWritten to {report.folder / 'results.md'}, after {seconds:.0f} s", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--models", type=Path, required=True)
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument("--only", choices=PARTS, nargs="+")
    parts.add_argument(
        "--headline",
        action="store_const",
        dest="only",
        const=HEADLINE_PARTS,
        help="only the parts that the README's figures are from",
    )
    parser.add_argument("--quick", action="store_true", help="less of everything, not for docs/")
    parser.add_argument("--appends", type=int, default=2000, help="10,000 take an hour")
    parser.add_argument(
        "--beside", type=Path, help="release 1.0's program, for the parts that compare with it"
    )
    args = parser.parse_args()
    for name in MEASURING_FILES + TRAINING_FILES:
        if not (args.corpus / name).is_file():
            parser.error(f"{args.corpus} has no {name}; docs/benchmarks.md says where it is from")
    WORK.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    report = Report(WORK if args.quick else ROOT / "docs", describe_run(), list(PARTS))
    print(report.run)
    usual = [name for name in PARTS if args.beside or name not in PARTS_BESIDE_RELEASE]
    names = args.only or (QUICK_PARTS if args.quick else usual)
    failed = [name for name in names if not run_part(name, args, report)]
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
