"""Whether any request reuses less with `kvtrie serve` than with llama-server alone."""

import argparse
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llama_tools import call
from report import Report
from serve_rig import TinyRig, run_alone, tiny_rig
from timing import Word

MODELS = {"plain": "llama", "window": "gemma3", "hybrid": "qwen35"}
TEMPLATE = """{% for m in messages %}<{{ m.role }}>{{ m.content }}</>
{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
# A tiny model's tokens are bytes, so each message is cut to this part. That leaves as many tokens
# as a real model would see.
KEPT_PART = 4
CONVERSATIONS, TURNS, REPLY_TOKENS = 6, 5, 16
# These allow only the letters a to z, so that a random model's reply is text.
LETTERS = [[3 + byte, 100] for byte in range(ord("a"), ord("z") + 1)]

Messages = list[dict[str, str]]


@dataclass
class Reply:
    text: str
    reused: int
    odds: dict[int, float]  # The log-probabilities of the likeliest first tokens.
    drafted: int
    accepted: int


def chat(port: int, messages: Messages, cache_prompt: bool = True) -> Reply:
    body = {
        "messages": messages,
        "max_tokens": REPLY_TOKENS,
        "temperature": 0,
        "logit_bias": LETTERS,
    }
    more = {"logprobs": True, "top_logprobs": 5, "cache_prompt": cache_prompt}
    reply = call(port, "/v1/chat/completions", body | more)
    choice, timings = reply["choices"][0], reply["timings"]
    return Reply(
        choice["message"]["content"],
        timings["cache_n"],
        {top["id"]: top["logprob"] for top in choice["logprobs"]["content"][0]["top_logprobs"]},
        timings.get("draft_n", 0),
        timings.get("draft_n_accepted", 0),
    )


def distance(a: Reply, b: Reply) -> float:
    return max(abs(a.odds[token] - b.odds[token]) for token in a.odds.keys() & b.odds.keys())


def workloads(corpus: Path) -> dict[str, list[Messages]]:
    """Each workload has a system prompt of its own, so that they share nothing."""
    lines = sorted((corpus / "agent-airline.jsonl").read_text().splitlines())[::4]

    def talks(title: str) -> list[Messages]:
        talks = [
            [
                {"role": m["role"], "content": m["content"][: 1 + len(m["content"]) // KEPT_PART]}
                for m in json.loads(line)["messages"]
            ]
            for line in lines[:CONVERSATIONS]
        ]
        for talk in talks:
            talk[0]["content"] = f"{title}. {talk[0]['content']}"
        return talks

    def turns(talk: Messages) -> list[Messages]:
        return [talk[:end] for end, m in enumerate(talk) if m["role"] == "assistant"]

    def in_rotation(talks: list[Messages]) -> Iterator[Messages]:
        rows = itertools.zip_longest(*(turns(talk)[:TURNS] for talk in talks))
        return (messages for row in rows for messages in row if messages)

    def with_title(requests: list[Messages]) -> Iterator[Messages]:
        for messages in requests:
            yield messages
            yield [{"role": "user", "content": f"Give this a title: {messages[-1]['content']}"}]

    trimmed = [[turn[0], *turn[1:][-5:]] for turn in turns(talks("Trimmed")[0])[2 : 2 + TURNS]]
    return {
        "agent": list(in_rotation(talks("Agent"))),
        "trimmed": trimmed
        + list(with_title([[t[0], *t[1:][-5:]] for t in turns(talks("Both")[2])[2 : 2 + TURNS]])),
        "side requests": list(with_title(turns(talks("Side")[3])[:TURNS])),
        "new chats": [turn for talk in talks("New") for turn in turns(talk)[:2]],
    }


def compare(
    rig: TinyRig, model: Path, flags: list[Word], loads: dict[str, list[Messages]]
) -> list[str]:
    requests = list(itertools.chain(*loads.values()))
    with rig.alone(model, *flags) as server:
        alone = [chat(server.port, messages) for messages in requests]
        # The engine's noise is how far its own replies move between a warm slot and an empty one.
        sample = list(zip(requests, alone, strict=True))[1::9]
        noise = max(distance(chat(server.port, m, cache_prompt=False), warm) for m, warm in sample)
    rig.archive.unlink(missing_ok=True)
    with rig.proxied(model, *flags) as proxy:
        ours = [chat(proxy.port, messages) for messages in requests]
        if proxy.counter("warnings"):
            raise RuntimeError(proxy.log.read_text())
    pairs = list(zip(ours, alone, strict=True))
    gains = iter([a.reused - b.reused for a, b in pairs])
    same = [a.text == b.text for a, b in pairs if a.reused == b.reused]
    others = [distance(a, b) for a, b in pairs if a.reused != b.reused]
    shares = [
        f"{sum(r.accepted for r in replies) / drafted:.2f}"
        for replies in (alone, ours)
        if (drafted := sum(r.drafted for r in replies))
    ]
    return [
        *(f"{min(itertools.islice(gains, len(load))):+}" for load in loads.values()),
        f"{sum(r.reused for r in ours) / sum(r.reused for r in alone):.3f}",
        f"{sum(same)} of {len(same)}",
        f"{max(others):.2g} ({noise:.2g})" if others else "",
        "; ".join(shares),
    ]


def run(report: Report, corpus: Path) -> None:
    loads = workloads(corpus)
    rows = [
        [
            "",
            "",
            *loads,
            "all reuse, times",
            "equal replies",
            "log-probability (noise)",
            "drafts accepted",
        ]
    ]
    with tiny_rig() as rig:
        template = rig.folder / "template.jinja"
        template.write_text(TEMPLATE)
        for kind, architecture in MODELS.items():
            model = rig.model(architecture, 4 if kind == "hybrid" else 2)
            draft: list[Word] = [
                "-md",
                model,
                "--spec-type",
                "draft-simple",
                "--spec-draft-p-min",
                0,
                "-td",
                1,
            ]
            set_ups: dict[str, list[Word]] = {
                "default": [],
                "`-np 1`": ["-np", 1],
                "`--cache-reuse 32`": ["--cache-reuse", 32],
                "a draft model": draft,
            }
            for title, flags in set_ups.items():
                flags = [*flags, "-c", 16384, "--chat-template-file", template]
                rows.append([kind, title, *compare(rig, model, flags, loads)])
                print(rows[-1], flush=True)
    report.table(
        f"Tiny random models, {sum(map(len, loads.values()))} requests for each row. "
        "Under each workload is the worst "
        "request's reused tokens with the proxy, less those with none.",
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    run_alone("serve-reuse", parser, lambda report, args: run(report, args.corpus))
