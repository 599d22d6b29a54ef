"""Runs clang-tidy on the given sources, but for those that have passed just as they are.

A pass is remembered outside the checkout, by a hash of the source, the project's headers that it
includes, its compile command, the checks and the pinned tools.
"""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "tidy"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PASSED = CACHE / "kvtrie-build" / "tidy"


@functools.cache
def included_by(path: Path) -> list[Path]:
    names = re.findall(r'#\s*include [<"](.+?)[>"]', path.read_text())
    # The public header is installed under another path.
    places = (ROOT, path.parent, ROOT / "tools" / "api", ROOT / "tests" / "release" / "include")
    paths = (
        place / form
        for name in names
        for place in places
        for form in {name, name.removeprefix("kvtrie/")}
    )
    return [found for found in paths if found.is_file()]


def key_of(source: Path, command: str) -> str:
    files, unread = {ROOT / ".clang-tidy", ROOT / "pixi.toml", source}, [source]
    while unread:
        fresh = set(included_by(unread.pop())) - files
        files |= fresh
        unread += fresh
    texts = [command.replace(str(ROOT), ""), *(path.read_text() for path in sorted(files))]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def passes(source: Path, build: Path, command: str) -> bool:
    mark = PASSED / key_of(source, command)
    if mark.exists():
        return True
    done = subprocess.run(
        ["clang-tidy", "--quiet", "-p", build, source], capture_output=True, text=True
    )
    if done.returncode == 0:
        mark.touch()
    else:
        print(done.stdout, done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    # A source that this machine's build has is checked as that compiles it.
    commands = {
        Path(entry["file"]).resolve(): (build, entry.get("command") or " ".join(entry["arguments"]))
        for build in (BUILD / "other_systems", BUILD)
        for entry in json.loads((build / "compile_commands.json").read_text())
    }
    sources = [Path(word).resolve() for word in sys.argv[1:]]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(
            pool.map(lambda source: passes(source, *commands.get(source, (BUILD, ""))), sources)
        )
    sys.exit(0 if all(results) else f"clang-tidy failed on {results.count(False)} files")


if __name__ == "__main__":
    main()
