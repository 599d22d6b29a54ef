"""Each hot loop beside what limits it, for each SIMD target from AVX2 up."""

import json
import subprocess

from setting import Setting
from timing import KVTRIE, pinned


def run(setting: Setting) -> None:
    cache = setting.workloads.document(setting.models[0], 0)
    with pinned(1):
        targets = json.loads(subprocess.check_output([KVTRIE.with_name("kvtrie_loops"), cache]))
    rows = [["loop", "unit", "limit", *(f"{target}: rate (limit), share" for target in targets)]]
    by_loop = [{one["loop"]: one for one in loops} for loops in targets.values()]
    for name, first in by_loop[0].items():
        cells = [
            f"{one['rate']:.2f} ({one['most']:.1f}), {one['rate'] / one['most']:.0%}" if one else ""
            for one in (loops.get(name) for loops in by_loop)
        ]
        rows.append([name, first["unit"], first["limit"], *cells])
    setting.report.table("On one core, at SmolLM2's shapes.", rows)
