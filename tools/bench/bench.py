"""Sizes and speeds beside the rivals, on caches that trained models made."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import agent
import curve
import documents
import lossy
import model_codecs
import near_copies
import plain
import policies
import prediction
import restoring
import serving
import training
from report import Report
from setting import FAST, Setting
from timing import ROOT, WORK, machine
from workloads import MEASURING_FILES, TRAINING_FILES, Model, Workloads

PARTS: dict[str, Callable[[Setting], None]] = {
    "train": training.run,
    "documents": documents.run,
    "restore": restoring.run,
    "lossy": lossy.run,
    "lossy-rounds": lossy.run_rounds,
    "model": model_codecs.run,
    "curve": curve.run,
    "prediction": prediction.run,
    "policies": policies.run,
    "agent": agent.run,
    "serve": serving.run,
    "near-copies": near_copies.run,
    "sharing": plain.sharing,
    "speed": plain.speeds,
    "memory": plain.memory,
    "train-wide": training.run_wide,
}
QUICK_PARTS = ["train", "documents", "restore", "agent", "near-copies"]


def setting_of(args: argparse.Namespace, scratch: Path) -> Setting:
    workloads = Workloads(args.corpus)
    if args.quick:
        return Setting(
            workloads,
            Report(WORK),
            scratch,
            models=[Model("SmolLM2", args.models / "smollm2.gguf", 2048, 8192, 1e5)],
            elements=["f16", "q8_0"],
            documents=1,
            conversations=2,
            training_tokens=8192,
            rounds=1,
        )
    return Setting(
        workloads,
        Report(ROOT / "docs"),
        scratch,
        models=[
            Model("SmolLM2", args.models / "smollm2.gguf", 4096, 8192, 1e5),
            Model("GPT-2", args.models / "gpt2.gguf", 1024, 1024, 0),
        ],
        elements=["f16", "bf16", "q8_0"],
        documents=3,
        conversations=8,
        training_tokens=49152,
        rounds=3,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--only", choices=PARTS, nargs="+")
    parser.add_argument("--quick", action="store_true", help="less of everything, not for docs/")
    args = parser.parse_args()
    for name in MEASURING_FILES + TRAINING_FILES:
        if not (args.corpus / name).is_file():
            parser.error(f"{args.corpus} has no {name}; docs/benchmarks.md says where it is from")
    WORK.mkdir(parents=True, exist_ok=True)
    print(machine())
    for name in args.only or (QUICK_PARTS if args.quick else PARTS):
        with tempfile.TemporaryDirectory(dir=FAST, prefix="kvtrie-bench-") as scratch:
            setting = setting_of(args, Path(scratch))
            print(f"\n## {name}", flush=True)
            PARTS[name](setting)
            setting.report.close_part(name)
            print(f"\nWritten to {setting.report.folder / 'results.md'}")


if __name__ == "__main__":
    main()
