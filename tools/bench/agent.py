"""The trie: an agent's conversations, saved after every turn."""

import os
import shutil
import subprocess
from pathlib import Path

from setting import Setting, bytes_beside_profile
from timing import KVTRIE, WORK, Job, Word, ask, removing, require_equal, seconds

FOLDER = WORK / "agent"
SAVE, PREVIOUS, OUTPUT = FOLDER / "save", FOLDER / "previous", FOLDER / "output"
REPOSITORY, STREAM = FOLDER / "restic", FOLDER / "all.zst"
RESTIC: list[Word] = ["restic", "-q", "--no-cache", "--insecure-no-password", "-r", REPOSITORY]
LONG = "--long=31"


def call(*words: Word) -> None:
    subprocess.run([str(word) for word in words], check=True, stdout=subprocess.DEVNULL)


def folder_bytes(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def store_all(setting: Setting, archives: dict[str, list[Word]]) -> list[tuple[str, int]]:
    """Gives each save to every store, and returns their names and sizes. The last stays in SAVE."""
    saves = []
    call(*RESTIC, "init")
    with subprocess.Popen(["zstd", "-q", LONG, "-o", STREAM], stdin=subprocess.PIPE) as stream:
        assert stream.stdin is not None
        PREVIOUS.touch()
        for name in setting.workloads.agent_saves(setting.models[0], setting.conversations, SAVE):
            for archive, flags in archives.items():
                ask("pack", FOLDER / archive, SAVE, "--name", name, *flags)
            call(*RESTIC, "backup", "--force", SAVE)
            stream.stdin.write(SAVE.read_bytes())
            patch = FOLDER / f"{name}.patch"
            call("zstd", "-qq", LONG, f"--patch-from={PREVIOUS}", SAVE, "-o", patch)
            shutil.copyfile(SAVE, PREVIOUS)
            saves.append((name, SAVE.stat().st_size))
    return saves


def checked_seconds(script: str, *words: Word) -> float:
    """Of a shell script that leaves the last save in OUTPUT, which is its $0."""
    result = seconds(Job(["sh", "-ec", script, OUTPUT, *words], removing(OUTPUT)))
    require_equal(SAVE, OUTPUT)
    return result


def run(setting: Setting) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    profile = setting.profile(setting.models[0])
    archives: dict[str, list[Word]] = {
        "level 2": ["--level", 2],
        "level 6": ["--profile", profile],
    }
    saves = store_all(setting, archives)
    last, last_bytes = saves[-1]
    results = {}
    for archive in archives:
        ask("verify", FOLDER / archive)
        time = checked_seconds('"$@" -o "$0"', KVTRIE, "unpack", FOLDER / archive, last)
        results[f"kvtrie, {archive}"] = (bytes_beside_profile(FOLDER / archive), time)
    results["kvtrie, level 6, with its profile"] = (os.path.getsize(FOLDER / "level 6"), time)
    call(*RESTIC, "check", "--read-data")
    time = checked_seconds('"$@" > "$0"', *RESTIC, "dump", "latest", SAVE)
    results["restic"] = (folder_bytes(REPOSITORY, "*"), time)
    time = checked_seconds(f'zstd -dc {LONG} "$1" | tail -c {last_bytes} > "$0"', STREAM)
    results["zstd --long=31, over all saves"] = (STREAM.stat().st_size, time)
    patches = sorted(FOLDER.glob("*.patch"))
    step = f'zstd -dqq {LONG} --patch-from="$0" "$p" -o "$0.next"; mv "$0.next" "$0"'
    time = checked_seconds(f': > "$0"; for p; do {step}; done', *patches)
    results["zstd --patch-from the save before"] = (folder_bytes(FOLDER, "*.patch"), time)

    best = min(size for name, (size, _) in results.items() if not name.startswith("kvtrie"))
    rows = [["", "bytes", "over the best rival", "getting the last save, s"]]
    rows += [[k, f"{size:,}", f"{size / best:.3f}", f"{t:.2f}"] for k, (size, t) in results.items()]
    total = sum(size for _, size in saves)
    totals = ask("inspect", FOLDER / "level 2")
    distinct = total * totals["stored_tokens"] // totals["tokens"]
    setting.report.table(
        f"{len(saves)} saves of {setting.conversations} conversations, {total:,} bytes. The trie"
        f" alone leaves {distinct:,} ({total / distinct:.1f}x); the rest is the codec's.",
        rows,
    )
    shutil.rmtree(FOLDER)
