"""How the time to list, search and show conversations grows with the number of sessions."""

import itertools
import os
import re
import shutil
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from llama_tools import call, stock_server
from numpy.typing import NDArray
from self_training import wait_for
from serve_rig import TinyRig, tiny_rig
from setting import Setting
from slot_files import write_slot
from timing import KVTRIE, Job, Word, ask, best_seconds
from workloads import Model

TURNS = 5  # Each leaves a session.
SYSTEM_TOKENS, USER_TOKENS, REPLY_TOKENS = 200, 100, 200
ROW_VALUES = 8
CONVERSATIONS_AT_A_TIME = 20
ROUNDS = 7
SOUGHT = "the quince orchard"  # The first conversation alone has it, in its last turn.
ADDRESS = re.compile(r"the dashboard is at (\S+)")
PAGE = "the dashboard's page"

Tokens = NDArray[np.int32]


@dataclass
class ChatMaker:
    """Conversations in ChatML, whose messages are stretches of one text."""

    text: Tokens
    sought: Tokens
    marks: dict[str, Tokens]  # These open each role's message.
    end: Tokens

    def message(self, role: str, content: Tokens) -> Tokens:
        return np.concatenate([self.marks[role], content, self.end])

    def turns(self, number: int) -> Iterator[Tokens]:
        """Yields the whole conversation after each of its turns."""
        rng = np.random.default_rng(number)
        tokens = self.message("system", self.text[:SYSTEM_TOKENS])
        for turn in range(TURNS):
            asked, said = (
                self.text[rng.integers(len(self.text) - count) :][:count]
                for count in (USER_TOKENS, REPLY_TOKENS)
            )
            if turn == 0:  # No two conversations open alike.
                asked = self.text[number * USER_TOKENS :][:USER_TOKENS]
            if number == 0 and turn == TURNS - 1:
                asked = np.concatenate([asked, self.sought])
            new = self.message("user", asked), self.message("assistant", said)
            tokens = np.concatenate([tokens, *new])
            yield tokens


def chat_maker(setting: Setting, model: Model) -> ChatMaker:
    with stock_server(model, setting.scratch, program=os.environ["KVTRIE_CURRENT_SERVER"]) as port:

        def tokens(text: str) -> Tokens:
            return np.array(call(port, "/tokenize", {"content": text})["tokens"], np.int32)

        return ChatMaker(
            tokens(setting.workloads.text("wikitext2-test.txt")),
            tokens(f" {SOUGHT}"),
            {role: tokens(f"<|im_start|>{role}\n") for role in ("system", "user", "assistant")},
            tokens("<|im_end|>\n"),
        )


def write_session(path: Path, tokens: Tokens) -> None:
    """A row follows from its token and its place, so that equal prefixes have equal rows."""
    angles = np.outer(tokens + np.arange(len(tokens)), np.arange(1, ROW_VALUES + 1))
    write_slot(path, tokens, 1, lambda index: np.sin(angles + index).astype(np.float16))


def add_chats(archive: Path, model: Model, maker: ChatMaker, numbers: range, batch: Path) -> None:
    """Conversations go on side by side, so that their turns are scattered as in daily use."""
    for group in itertools.batched(numbers, CONVERSATIONS_AT_A_TIME):
        batch.mkdir()
        for number in group:
            for turn, tokens in enumerate(maker.turns(number)):
                write_session(batch / f"{turn}-{number}", tokens)
        ask("pack", archive, batch, "--model", model.path, "--any-shape", "--quiet")
        shutil.rmtree(batch)


def check_listing(archive: Path, sessions: int) -> None:
    listed = ask("list", archive, "--conversations")["conversations"]
    if [conversation["turns"] for conversation in listed] != [TURNS] * (sessions // TURNS):
        raise RuntimeError(f"{sessions} sessions were listed as {len(listed)} conversations")
    found = ask("list", archive, "--conversations", "--grep", SOUGHT)["conversations"]
    if len(found) != 1:
        raise RuntimeError(f"the search found {len(found)} conversations")


def page_seconds(rig: TinyRig, model: Model) -> float:
    latest = ask("list", rig.archive, "--conversations")["conversations"][0]["id"]
    opener, times = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    with rig.proxied(model.path, "-c", 2048, own=["--dashboard"]) as proxy:
        wait_for(proxy, lambda: ADDRESS.search(proxy.log.read_text()))
        (address,) = ADDRESS.findall(proxy.log.read_text())
        for _ in range(ROUNDS):
            start = time.perf_counter()
            with opener.open(address) as reply:
                page = reply.read().decode()
            times.append(time.perf_counter() - start)
            if latest not in page:
                raise RuntimeError("the page lacks the latest conversation")
    return min(times)


def run(setting: Setting) -> None:
    model, sizes = setting.models[0], setting.listed_sessions
    maker = chat_maker(setting, model)
    commands: dict[str, list[Word]] = {
        "`list`": [],
        "`list --conversations`": ["--conversations"],
        "`list --conversations --grep TEXT`": ["--conversations", "--grep", SOUGHT],
    }
    jobs, best = {}, {}
    with tiny_rig() as rig:
        grown = rig.folder / "grown.kvt"
        for before, sessions in itertools.pairwise([0, *sizes]):
            numbers = range(before // TURNS, sessions // TURNS)
            add_chats(grown, model, maker, numbers, setting.scratch / "batch")
            archive = shutil.copyfile(grown, rig.folder / f"{sessions}.kvt")
            check_listing(archive, sessions)
            for name, flags in commands.items():
                jobs[f"{name} {sessions}"] = Job([KVTRIE, "list", archive, *flags])
            shutil.copyfile(grown, rig.archive)
            best[f"{PAGE} {sessions}"] = page_seconds(rig, model)
        best |= best_seconds(jobs, ROUNDS)
        tokens = ask("inspect", grown)["stored_tokens"]
    rows = [["", *(f"{sessions:,} sessions, ms" for sessions in sizes), "growth over linear"]]
    for name in (*commands, PAGE):
        times = [best[f"{name} {sessions}"] for sessions in sizes]
        growth = times[-1] / times[-2] * sizes[-2] / sizes[-1]
        rows.append([name, *(f"{1e3 * seconds:.0f}" for seconds in times), f"{growth:.2f}"])
    setting.report.table(
        f"Conversations of {TURNS} turns; the largest archive stores {tokens:,} tokens. Best of"
        f" {ROUNDS}. Growth is a session's time in the last archive over that in the one before.",
        rows,
    )
