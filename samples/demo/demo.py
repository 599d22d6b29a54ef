"""Show kvtrie at work: a chat that outlasts a restart, or with no model, the caches in samples/."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PROGRAM = Path(os.environ.get("KVTRIE_PROGRAM", ROOT / "build" / "bin" / "kvtrie"))
ARCHIVE = "chats.kvt"
LOG = Path("serve.log")
# The limit on each wait. It is generous, as conda-forge's llama-server is built without AVX.
TIMEOUT_S = 300

Chat = list[dict[str, str]]


@dataclass
class Prompt:
    """What the server's own reply says of a request's prompt."""

    tokens: int
    reused_tokens: int


def heading(text: str) -> None:
    print(f"\n== {text}")


def show(*words: str) -> None:
    print(f"\n$ kvtrie {shlex.join(words)}", flush=True)
    subprocess.run([PROGRAM, *words], check=True)


def call(port: int, route: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=TIMEOUT_S) as reply:
        return json.load(reply)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for_server(port: int, proxy: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while proxy.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            call(port, "/health")
            return
        time.sleep(0.1)
    sys.exit(f"demo: the server did not start; see {LOG.resolve()}")


@contextlib.contextmanager
def serving(port: int) -> Iterator[None]:
    """Runs `kvtrie serve` with its llama-server, and stops both as Ctrl-C would."""
    server = ["llama-server", "-m", "model.gguf", "-c", "4096", "--port", str(port)]
    words = ["serve", ARCHIVE, "--", *server]
    print(f"\n$ kvtrie {shlex.join(words)}", flush=True)
    with LOG.open("ab") as log:
        proxy = subprocess.Popen([PROGRAM, *words], stdout=log, stderr=log)
    try:
        wait_for_server(port, proxy)
        yield
    finally:
        proxy.terminate()
        status = proxy.wait()
    if status != 0:
        sys.exit(f"demo: kvtrie serve ended with status {status}; see {LOG.resolve()}")
    print("\nkvtrie has saved the cache, and both it and llama-server have ended.")


def new_chat() -> Chat:
    return [{"role": "system", "content": (HERE / "library.txt").read_text(encoding="utf-8")}]


def ask(port: int, chat: Chat, question: str) -> Prompt:
    """Adds the question and the model's answer to the chat, and prints both."""
    print(f"\n  user:  {question}", flush=True)
    chat.append({"role": "user", "content": question})
    # So small a model rambles after its first sentence.
    body = {"messages": chat, "temperature": 0, "max_tokens": 32, "stop": ["."]}
    reply = call(port, "/v1/chat/completions", body)
    answer = reply["choices"][0]["message"]["content"] + "."
    chat.append({"role": "assistant", "content": answer})
    timings = reply["timings"]
    reused, prefilled = timings["cache_n"], timings["prompt_n"]
    print(f"  model: {' '.join(answer.split())}")
    print(f"  llama-server reports that it reused {reused} tokens, and prefilled {prefilled}.")
    return Prompt(reused + prefilled, reused)


def print_sizes() -> None:
    command = [str(PROGRAM), "inspect", ARCHIVE, "--json"]
    totals = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(
        f"\nAs files these caches take {totals['source_bytes'] / 1e6:.2f} MB, and the archive takes"
        f" {totals['archive_bytes'] / 1e6:.2f} MB.\nThey have {totals['tokens']} tokens, of which"
        f" {totals['stored_tokens']} are stored, since a common prefix is kept once."
    )


def with_model(model: Path) -> None:
    Path("model.gguf").symlink_to(model)
    port, chat = free_port(), new_chat()

    heading("A chat begins. The model must first read, or prefill, a long system prompt.")
    with serving(port):
        ask(port, chat, "What is the loan period for a book?")

    heading("After a restart, the same chat goes on. Only its new question is prefilled.")
    with serving(port):
        prompt = ask(port, chat, "How many books may a member borrow?")
        if prompt.reused_tokens == 0:
            sys.exit(f"demo: nothing was restored; see {LOG.resolve()}")
        print(f"\nWithout kvtrie, the new server would have prefilled all {prompt.tokens} tokens.")

    heading("The archive has the conversation.")
    show("list", ARCHIVE, "--conversations")
    print_sizes()


def without_model() -> None:
    heading("No model could be fetched, so this packs the caches in samples/caches.")
    print("They are from a tiny random model, so they show sharing, but not real ratios.")
    shutil.copytree(ROOT / "samples" / "caches", "caches")
    show("pack", ARCHIVE, "caches")
    show("inspect", ARCHIVE)
    show("unpack", ARCHIVE, "-o", "unpacked")
    show("verify", ARCHIVE, "--against", "caches")
    print_sizes()


def print_next_steps(archive: Path) -> None:
    heading("What to do next")
    program = os.path.relpath(PROGRAM, ROOT)
    print(f"""
Look inside this archive:
  {program} inspect {os.path.relpath(archive, ROOT)}
Put kvtrie before your own llama-server command:
  {program} serve chats.kvt -- llama-server -m YOUR_MODEL.gguf --port 8080
Install it with `./run install ~/.local`, and read docs/getting-started.md.""")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF file")
    parser.add_argument(
        "--under", type=Path, default=ROOT / "build", help="where the folder `demo` is made anew"
    )
    args = parser.parse_args()
    model, folder = args.model and args.model.resolve(), args.under.resolve() / "demo"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)
    if model:
        with_model(model)
    else:
        without_model()
    print_next_steps(folder / ARCHIVE)


if __name__ == "__main__":
    main()
