"""Show kvtrie at work: with a model, on conversations; without one, on the caches in samples/."""

import argparse
import json
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDER = ROOT / "build" / "demo"

EXCHANGES = {
    "hours": ("When do you close on Saturday?", "On Saturday we close at five."),
    "loans": ("How many books can I borrow?", "You may borrow up to twelve books at a time."),
    "fines": ("What if a book is late?", "A late book costs ten pence a day."),
    "chess": ("Is there a chess club?", "Yes, it meets on Thursday at six."),
}
CHATS = {
    "hours": ["hours"],
    "loans": ["loans"],
    "loans-then-fines": ["loans", "fines"],
    "loans-then-chess": ["loans", "chess"],
}
QUESTION = "What is the loan period for a book?"


def show(*words: str) -> None:
    print(f"\n$ kvtrie {shlex.join(words)}", flush=True)
    subprocess.run([ROOT / "build/bin/kvtrie", *words], cwd=FOLDER, check=True)


def ask(*words: str) -> Any:
    command = [str(ROOT / "build/bin/kvtrie"), *words, "--json"]
    return json.loads(
        subprocess.run(command, cwd=FOLDER, check=True, stdout=subprocess.PIPE).stdout
    )


def write_chats(path: Path) -> None:
    rules = (HERE / "library.txt").read_text(encoding="utf-8")
    lines = []
    for name, topics in CHATS.items():
        messages = [{"role": "system", "content": rules}]
        for question, answer in (EXCHANGES[topic] for topic in topics):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": answer})
        lines.append(json.dumps({"name": name, "messages": messages}) + "\n")
    path.write_text("".join(lines), encoding="utf-8")


def print_sizes() -> None:
    totals = ask("inspect", "chats.kvt")
    source, archive = totals["source_bytes"], totals["archive_bytes"]
    sharing = totals["tokens"] / totals["stored_tokens"]
    print(
        f"\nAs files these caches take {source / 1e6:.2f} MB, and the archive"
        f" {archive / 1e6:.2f} MB:\n{sharing:.2f}x from sharing,"
        f" times {source / archive / sharing:.2f}x from coding."
    )


def with_model(model: Path) -> None:
    (FOLDER / "model.gguf").symlink_to(model.resolve())
    write_chats(FOLDER / "chats.jsonl")
    flags = ["--model", "model.gguf"]
    show("capture", "chats.kvt", *flags, "--file", "chats.jsonl")
    show("inspect", "chats.kvt")
    show("verify", "chats.kvt")
    flags += ["--chat", "--prompt", QUESTION, "--temp", "0", "-n", "40"]
    show("resume", "chats.kvt", "loans", *flags)
    print_sizes()

    restored = ask("resume", "chats.kvt", "loans", *flags)
    # The same tokens with nothing to restore: that chat alone, into an archive of its own.
    chat = (FOLDER / "chats.jsonl").read_text(encoding="utf-8").splitlines()[1]
    (FOLDER / "one.jsonl").write_text(chat, encoding="utf-8")
    cold = ask("capture", "cold.kvt", "-m", "model.gguf", "--file", "one.jsonl", "--no-surprisal")
    restore_s, prefill_s = restored["restore_seconds"], cold["prefill_seconds"]
    print(
        f"Restoring {restored['restored_tokens']} tokens took {restore_s:.2f} s, and prefilling"
        f" them {prefill_s:.2f} s: {prefill_s / restore_s:.0f}x.\nconda-forge's llama.cpp has no"
        " AVX; a build for this CPU prefills faster (docs/benchmarks.md)."
    )


def without_model() -> None:
    print(
        "\nNo model could be fetched, so this runs on the small caches in samples/caches. They come"
        " from a tiny\nrandom model, and show sharing but not real ratios; nothing is resumed."
    )
    shutil.copytree(ROOT / "samples" / "caches", FOLDER / "caches")
    show("pack", "chats.kvt", "caches")
    show("inspect", "chats.kvt")
    show("unpack", "chats.kvt", "-o", "unpacked")
    show("verify", "chats.kvt", "--against", "caches")
    print_sizes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    model = parser.parse_args().model
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    if model:
        with_model(model)
    else:
        without_model()
    print(f"The archive is {FOLDER.relative_to(ROOT)}/chats.kvt, and the program build/bin/kvtrie.")


if __name__ == "__main__":
    main()
