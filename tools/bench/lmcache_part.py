"""The LMCache plug-in beside LMCache's own codecs, which need an environment of their own."""

import json
import os
import subprocess
from pathlib import Path

from setting import Setting
from timing import ROOT

PROGRAMS = ROOT / ".pixi" / "envs" / "integrations" / "bin"


def run(setting: Setting) -> None:
    text = setting.workloads.corpus / "lcet10.txt"
    profile = setting.profile(setting.models[0], "lossy")
    command = [PROGRAMS / "python", Path(__file__).with_name("lmcache_codecs.py"), text, profile]
    path = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    rows = json.loads(subprocess.check_output(command, env=os.environ | path).splitlines()[-1])
    title = "SmolLM2's chunks in bf16, from one process to another through Valkey."
    setting.report.table(title, rows)
