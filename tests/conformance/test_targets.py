"""Every SIMD target decodes the frozen vectors. `./run matrix` has other builds do it too."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM
from vectors import VALID

DECODE = os.environ.get("KVTRIE_DECODE", "").split() or [PROGRAM.with_name("kvtrie_decode")]


@pytest.mark.parametrize("vector", VALID, ids=repr)
def test_each_target_gives_the_frozen_bytes(vector, tmp_path):
    model = vector.model_words(tmp_path.parent)
    subprocess.run([*DECODE, vector.path, "decoded", *model], check=True)
    targets = list(Path("decoded").iterdir())
    assert Path("decoded/scalar") in targets and len(targets) > 1
    sessions = sorted(vector.sessions, key=lambda session: os.fsencode(session.name))
    for target in targets:
        assert len(list(target.iterdir())) == len(sessions)
        for number, session in enumerate(sessions):
            assert session.matches((target / str(number)).read_bytes()), (target, session.name)
