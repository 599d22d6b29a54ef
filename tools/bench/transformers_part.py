"""Restoring a cache into transformers, which needs an environment of its own, beside `unpack`."""

import json
import os
import subprocess
from pathlib import Path

from setting import Setting
from timing import ROOT

PYTHON = ROOT / ".pixi" / "envs" / "integrations" / "bin" / "python"


def run(setting: Setting) -> None:
    text = setting.workloads.corpus / "lcet10.txt"
    command = [PYTHON, Path(__file__).with_name("transformers_restoring.py"), text]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build" / "python")}
    rows = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    setting.report.table(
        "4,096 tokens of SmolLM2-135M are restored into transformers, beside `Archive.unpack` into"
        " a file in memory. A model's first restore also hashes its weights and tries its cache.",
        rows,
    )
