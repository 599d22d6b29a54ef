"""pip's way into the build: scikit-build-core, with the compiler and libraries that ./run installs.

With KVTRIE_OWN_TOOLCHAIN set, nothing is installed, and CMake must find them all by itself.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "prepare_metadata_for_build_wheel",
]

RUN = Path(__file__).resolve().parents[3] / "run"


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    if not os.environ.get("KVTRIE_OWN_TOOLCHAIN"):
        listing = subprocess.run(
            ["sh", RUN, "wheel-environment"], check=True, stdout=subprocess.PIPE
        ).stdout
        for entry in filter(None, os.fsdecode(listing).split("\0")):
            name, _, value = entry.partition("=")
            os.environ[name] = value
    return str(build.build_wheel(wheel_directory, config_settings, metadata_directory))
