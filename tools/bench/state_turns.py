"""A long conversation that `kvtrie serve` saves at every turn, and what a restart then reuses."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_tools import call
from serve_rig import Running, TinyRig
from setting import note_bytes
from state_rig import copy_archive, saved_after, serving
from timing import KVTRIE, Word, ask
from workloads import Model, Workloads

TURNS = 40
REPLY_TOKENS = 64
CONVERSATIONS = 8  # of the agent's, whose customers' messages and tools' results are the turns
Chat = list[dict[str, str]]


@dataclass
class Stored:
    tokens: int
    disk_bytes: int
    most_disk_bytes: int
    sessions: int
    profile_bytes: int
    prefilled: dict[str, int]  # by the kind of request after a restart


def reply_to(server: Running, chat: Chat) -> Any:
    # The grammar keeps the text valid, so that the server will give it.
    request = {"messages": chat, "max_tokens": REPLY_TOKENS, "seed": 1}
    return call(server.port, "/v1/chat/completions", request | {"grammar": "root ::= [ -~]*"})


def disk_bytes(path: Path) -> int:
    return 512 * path.stat().st_blocks - note_bytes(path)


def converse(
    workloads: Workloads, rig: TinyRig, model: Model, *flags: Word, program: Path = KVTRIE
) -> Stored:
    """The rig's archive is begun or added to. The replies are the model's own."""
    conversations = workloads.conversations(CONVERSATIONS)
    system = conversations[0][0]
    said = [m for m in itertools.chain(*conversations) if m["role"] in ("user", "tool")]
    messages = [{"role": "user", "content": message["content"]} for message in said]
    chat, most_bytes = [system], 0
    with serving(rig, model, *flags, program=program) as server:
        for message in messages[:TURNS]:
            with saved_after(server):
                reply = reply_to(server, [*chat, message])
            chat += [
                message,
                {"role": "assistant", "content": reply["choices"][0]["message"]["content"]},
            ]
            most_bytes = max(most_bytes, disk_bytes(rig.archive))
    stored = Stored(
        tokens=reply["usage"]["total_tokens"],
        disk_bytes=disk_bytes(rig.archive),
        most_disk_bytes=most_bytes,
        sessions=len(ask("list", rig.archive)["sessions"]),
        profile_bytes=ask("inspect", rig.archive)["bytes"]["profiles"],
        prefilled={},
    )
    other = messages[TURNS]
    requests = {
        "a next turn": [*chat, other],
        "a retried turn": chat[:-1],
        "an edited turn": [*chat[:-2], other],
        "a new chat": [system, other],
        "an edit of turn 30": [*chat[: 2 * 30 - 1], other],
    }
    kept = rig.archive.rename(rig.folder / "kept.kvt")
    for name, request in requests.items():
        copy_archive(kept, rig.archive)
        with serving(rig, model, *flags, program=program) as server:
            stored.prefilled[name] = reply_to(server, request)["timings"]["prompt_n"]
    rig.archive.unlink()
    return stored
