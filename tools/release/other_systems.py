"""Compiles the sources that only packages have, so that CI finds their errors in a minute.

It also writes their commands into FOLDER/compile_commands.json, as clang-tidy needs them.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sources import from_conda
from targets import TARGETS, write_toolchain

ROOT = Path(__file__).resolve().parents[2]
SOURCES = {
    "macos-arm64": ["format/os/macos/*.cpp", "format/os/posix/*.cpp"],
    "windows-x86_64": ["format/os/windows/*.cpp"],
    "linux-x86_64": ["codec/train/backends/eigen*.cpp"],
}
FLAGS = [
    *("-std=c++20", "-Wall", "-Wextra", "-Wshadow", "-Wno-missing-field-initializers", "-Werror"),
    *("-DNOMINMAX", "-DWIN32_LEAN_AND_MEAN"),
    *("-DKVTRIE_ROUTINES=baseline_routines", f"-I{ROOT}"),
]


def flags_of_system(compiler: Path) -> list[str]:
    """Returns what makes a plain Clang see the target and the headers that this compiler sees."""
    command = [str(compiler), "-E", "-v", "-x", "c++", "-"]
    said = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    words = [word.strip('"') for word in said.split()]
    folders = said.partition("<...> search starts here:")[2].partition("End of search")[0]
    return [
        f"--target={words[words.index('-triple') + 1]}",
        "-nostdinc",
        *(f"-D{words[at + 1]}" for at, word in enumerate(words) if word == "-D"),
        *(f"-isystem{line.strip()}" for line in folders.strip().splitlines()),
    ]


def main(folder: Path) -> None:
    libraries = from_conda()
    headers = [libraries["fmt"] / "include", libraries["eigen"] / "include" / "eigen3"]
    flags = [*FLAGS, *(f"-isystem{path}" for path in headers)]
    commands, entries = [], []
    for name, patterns in SOURCES.items():
        compiler = write_toolchain(TARGETS[name], folder / name).with_name("cxx_compiler")
        for_tidy = ["clang++", *flags_of_system(compiler), *flags]
        for source in sorted(path for pattern in patterns for path in ROOT.glob(pattern)):
            output = folder / name / f"{source.parent.name}-{source.stem}.o"
            commands.append([str(compiler), *flags, "-c", str(source), "-o", str(output)])
            arguments = [*for_tidy, "-c", str(source)]
            entries.append({"directory": str(ROOT), "file": str(source), "arguments": arguments})
    (folder / "compile_commands.json").write_text(json.dumps(entries))
    with ThreadPoolExecutor(2) as pool:
        if any(list(pool.map(subprocess.call, commands))):
            sys.exit("the code for another system does not compile")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
