"""`kvtrie serve` before a stock llama-server, with the official OpenAI client."""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import openai
from llama_tools import call, stock_server
from setting import Setting
from timing import KVTRIE, WORK, Word, ask
from workloads import Model

FOLDER = WORK / "serve"
ARCHIVE, SLOTS = FOLDER / "chats.kvt", FOLDER / "slots"
TURNS_BETWEEN_RESTARTS = 5
REPLY_TOKENS = 16
COMPARED_TOKENS = 48
WARM_TURNS = 6

Messages = list[Any]


@dataclass
class Reply:
    text: str = ""
    reused: int = 0
    first_seconds: float = 0
    seconds: float = 0
    server_seconds: float = 0


def chat(port: int, messages: Messages, tokens: int = REPLY_TOKENS) -> Reply:
    transport = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    with openai.OpenAI(base_url=url, api_key="none", http_client=transport) as client:
        reply, completions, start = Reply(), client.chat.completions, time.perf_counter()
        for chunk in completions.create(
            model="", messages=messages, max_tokens=tokens, temperature=0, stream=True
        ):
            reply.text += "".join(choice.delta.content or "" for choice in chunk.choices)
            reply.seconds = time.perf_counter() - start
            if reply.text and not reply.first_seconds:
                reply.first_seconds = reply.seconds
            if timings := getattr(chunk, "timings", None):
                reply.reused = timings["cache_n"]
                reply.server_seconds = (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
    return reply


def tokens_of(port: int, messages: Messages, reply: str = "") -> list[int]:
    text = call(port, "/apply-template", {"messages": messages})["prompt"] + reply
    return list(call(port, "/tokenize", {"content": text, "add_special": True})["tokens"])


def common_length(a: list[int], b: list[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


@dataclass
class Rig:
    model: Model
    program: Word
    upstream: int = 0
    totals: Counter[str] = field(default_factory=Counter)

    def alone(self) -> contextlib.AbstractContextManager[int]:
        return stock_server(self.model, SLOTS, program=self.program)

    @contextlib.contextmanager
    def proxied(self) -> Iterator[int]:
        """A new server behind a new proxy, which gets SIGTERM at the end."""
        with self.alone() as upstream, (FOLDER / "log").open("a") as log:
            words: list[Word] = [KVTRIE, "serve", ARCHIVE, "--upstream", f"127.0.0.1:{upstream}"]
            words += ["--slot-dir", SLOTS, "--port", 0, "--json"]
            self.upstream, start = upstream, log.tell()
            with subprocess.Popen([*map(str, words)], stdout=subprocess.PIPE, stderr=log) as proxy:
                try:
                    while "listening" not in (text := (FOLDER / "log").read_text()[start:]):
                        if proxy.poll() is not None:
                            raise RuntimeError(text)
                        time.sleep(0.02)
                    yield int(text.strip().rpartition(":")[2])
                finally:
                    proxy.terminate()
                    self.totals.update(json.loads(proxy.communicate()[0]))

    def forget(self) -> None:
        ARCHIVE.unlink(missing_ok=True)
        self.totals.clear()


def turns_of(setting: Setting, rig: Rig) -> list[list[Messages]]:
    """For each conversation, the requests that fit the context."""
    with rig.alone() as port:
        return [
            [
                messages[:end]
                for end in range(len(messages))
                if messages[end]["role"] == "assistant"
                and len(tokens_of(port, messages[:end])) <= rig.model.tokens
            ]
            for messages in setting.workloads.conversations(setting.conversations)
        ]


def replay(rig: Rig, turns: list[list[Messages]]) -> dict[str, str]:
    requests = [m for row in itertools.zip_longest(*turns) for m in row if m]
    seen: list[list[int]] = []
    ideal = reused = 0
    rig.forget()
    for batch in itertools.batched(requests, TURNS_BETWEEN_RESTARTS):
        with rig.proxied() as port:
            for messages in batch:
                reply, prompt = chat(port, messages), tokens_of(port, messages)[:-1]
                ideal += max((common_length(prompt, s) for s in seen), default=0)
                reused += reply.reused
                seen.append(tokens_of(port, messages, reply.text))
    ask("verify", ARCHIVE)
    to_archive, to_slots = (rig.totals[f"{k}_written_bytes"] for k in ("archive", "slot_file"))
    return {
        "requests": str(len(requests)),
        "tokens that an ideal prefix cache reuses": f"{ideal:,}",
        "reused, by the server's `cache_n`": f"{reused:,} ({reused / ideal:.1%})",
        "MB written to the archive a turn": f"{to_archive / len(requests) / 1e6:.1f}",
        "MB written to slot files a turn": f"{to_slots / len(requests) / 1e6:.0f}",
    }


def first_token(rig: Rig, turns: list[list[Messages]], rounds: int) -> dict[str, str]:
    """For conversations whose last request ends with the user's words, the longest first."""
    with rig.alone() as port:
        pairs = [
            (len(tokens_of(port, after)), before, after)
            for talk in turns
            for before, after in itertools.pairwise(talk)
            if after[-1]["role"] == "user"
        ]
    rows, equal = [], 0
    for length, before, after in sorted(pairs, key=lambda pair: -pair[0])[:rounds]:
        # A client sends back the reply that it got.
        with rig.alone() as port:
            said = {"role": "assistant", "content": chat(port, before).text}
            after = [*before, said, after[-1]]
            uninterrupted, length = chat(port, after, COMPARED_TOKENS), len(tokens_of(port, after))
        with rig.alone() as port:
            cold = chat(port, after, 1).seconds
        rig.forget()
        with rig.proxied() as port:
            chat(port, before)
        with rig.proxied() as port:
            restored = chat(port, after, COMPARED_TOKENS)
        equal += restored.text == uninterrupted.text
        rows.append((length, cold, restored.first_seconds, uninterrupted.first_seconds))
    ratios = sorted(cold / warm for _, cold, warm, _ in rows)
    middle = [statistics.median(column) for column in zip(*rows, strict=True)]
    return {
        "tokens in the prompt after a restart": f"{middle[0]:,.0f}",
        "first token: alone; with kvtrie; never restarted, s": "{:.2f}; {:.2f}; {:.2f}".format(
            *middle[1:]
        ),
        "sooner with kvtrie": ", ".join(f"{ratio:.1f}x" for ratio in ratios),
        "greedy replies equal to the uninterrupted server's": f"{equal} of {len(rows)}",
    }


def warm_turns(rig: Rig, talk: list[Messages], rounds: int) -> dict[str, str]:
    """One server takes each turn both ways, since two processes differ by more than is sought."""
    replies: dict[tuple[int, int], list[Reply]] = {}
    rig.forget()
    with rig.proxied() as proxy:
        for number, turn in itertools.product(range(rounds), range(1, WARM_TURNS + 1)):
            for way in (1, 0) if (turn + number) % 2 else (0, 1):
                port = (rig.upstream, proxy)[way]
                chat(port, talk[turn - 1], 1)
                # Going back saves the turn, so each repetition begins its new messages differently.
                first, *others = talk[turn][len(talk[turn - 1]) :]
                marked = first | {"content": f"{number}{way} {first['content']}"}
                reply = chat(port, [*talk[turn - 1], marked, *others])
                replies.setdefault((way, turn), []).append(reply)
    ways = [[runs for (w, _), runs in replies.items() if w == way] for way in (0, 1)]
    alone, proxied = (sum(min(r.seconds for r in runs) for runs in way) for way in ways)
    outside = [
        f"{1000 * statistics.median(r.seconds - r.server_seconds for s in way for r in s):.0f}"
        for way in ways
    ]
    reused = [sum(r.reused for runs in way for r in runs) for way in ways]
    if reused[0] != reused[1]:
        raise RuntimeError(f"the two ways did not do the same work: they reused {reused}")
    return {
        f"{WARM_TURNS} warm turns: alone; with kvtrie, s": f"{alone:.2f}; {proxied:.2f}",
        "longer with kvtrie": f"{proxied / alone - 1:+.1%}",
        "a turn's time outside the model: alone; with kvtrie, ms": "; ".join(outside),
    }


def run(setting: Setting) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    SLOTS.mkdir(parents=True)
    rig = Rig(setting.models[0], os.environ["KVTRIE_CURRENT_SERVER"])
    turns = turns_of(setting, rig)
    rows = warm_turns(rig, max(turns, key=len), setting.rounds)
    rows = replay(rig, turns) | first_token(rig, turns, setting.rounds) | rows
    setting.report.table(
        f"{setting.conversations} interleaved conversations of {setting.models[0].name}, with the"
        f" server and the proxy restarted every {TURNS_BETWEEN_RESTARTS} requests.",
        [["", "llama-server, built for this CPU"], *map(list, rows.items())],
    )
