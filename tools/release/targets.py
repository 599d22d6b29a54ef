"""The systems that kvtrie is released for, and how Zig's compiler is set up for each."""

import importlib.util
import os
import platform
from dataclasses import dataclass
from pathlib import Path

# The Linux programs and the wheel run with this C library or a later one: Debian 10, RHEL 8.
GLIBC = (2, 28)


@dataclass(frozen=True)
class Target:
    name: str
    system: str  # as CMake names it
    processor: str
    triple: str  # as Zig names it
    cpu: str = "baseline"

    @property
    def is_this_machine(self) -> bool:
        machine = {"AMD64": "x86_64", "arm64": "aarch64"}.get(
            platform.machine(), platform.machine()
        )
        return (self.system, self.triple.partition("-")[0]) == (platform.system(), machine)


TARGETS = {
    target.name: target
    for target in (
        Target("linux-x86_64", "Linux", "x86_64", "x86_64-linux-gnu.{}.{}".format(*GLIBC)),
        Target("linux-aarch64", "Linux", "aarch64", "aarch64-linux-gnu.{}.{}".format(*GLIBC)),
        Target("windows-x86_64", "Windows", "AMD64", "x86_64-windows-gnu"),
        Target("macos-arm64", "Darwin", "arm64", "aarch64-macos.13.3", "apple_m1"),
    )
}


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise SystemExit(f"{name} is missing: pip install -r tools/release/requirements.txt")
    return Path(spec.origin).parent


def write_if_changed(path: Path, text: str) -> None:
    """Keeps the time of a file that has not changed, so that nothing is built again."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def write_toolchain(target: Target, folder: Path) -> Path:
    """Writes a CMake toolchain file into the folder, with a script for each tool that it names."""
    folder.mkdir(parents=True, exist_ok=True)
    zig = package_folder("ziglang") / "zig"
    flags = f"-target {target.triple} -mcpu={target.cpu} -g0"
    tools = {
        "C_COMPILER": f"cc {flags}",
        "CXX_COMPILER": f"c++ {flags}",
        "ASM_COMPILER": f"cc {flags}",
        "AR": "ar",
        "RANLIB": "ranlib",
        "RC_COMPILER": "rc",
    }
    lines = [
        "set(KVTRIE_ZIG ON)",
        # Zig's linker writes no list of what it read, and strips a program by itself.
        "set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)",
        'set(CMAKE_EXE_LINKER_FLAGS_INIT "-s")',
        'set(CMAKE_MODULE_LINKER_FLAGS_INIT "-s")',
        # CMake insists on this tool for macOS, but uses it only on shared libraries.
        "set(CMAKE_INSTALL_NAME_TOOL unused)",
    ]
    if not target.is_this_machine:
        lines.append(f"set(CMAKE_SYSTEM_NAME {target.system})")
        lines.append(f"set(CMAKE_SYSTEM_PROCESSOR {target.processor})")
    for variable, arguments in tools.items():
        script = folder / (variable.lower() + (".cmd" if os.name == "nt" else ""))
        command = f'"{zig}" {arguments}'
        text = f"@{command} %*\n" if os.name == "nt" else f'#!/bin/sh\nexec {command} "$@"\n'
        write_if_changed(script, text)
        script.chmod(0o755)
        lines.append(f'set(CMAKE_{variable} "{script.as_posix()}" CACHE FILEPATH "")')
    write_if_changed(folder / "toolchain.cmake", "\n".join([*lines, ""]))
    return folder / "toolchain.cmake"
