"""What a server that reuses nothing replies, and how far another reply strays from that."""

import math
import os
from dataclasses import dataclass
from typing import Any

from llama_tools import call
from swap_clients import REPLY_TOKENS, Messages

CANDIDATES = 5


@dataclass
class Expected:
    text: str
    steps: list[Any]  # Each generated token, with the likeliest ones in its place.

    def lead_over(self, text: str) -> float:
        """Returns the nats by which this reply's token leads where the other `text` parts."""
        rest, leads = text.encode(), []
        shared = len(os.path.commonprefix([rest, self.text.encode()]))
        for step in self.steps:
            fits = begins_with(rest, step)
            # A token that fits may only be the start of the one that came, as " a" is of " and".
            leads += [
                step["logprob"] - top["logprob"]
                for top in step["top_logprobs"]
                if begins_with(rest, top) and (not fits or len(top["bytes"]) > shared)
            ]
            if not fits:
                break
            rest, shared = rest[len(step["bytes"]) :], shared - len(step["bytes"])
        return min(leads, default=math.inf)

    def distance(self, other: "Expected") -> float:
        """Returns the most that a candidate's log-probability differs, until the replies part."""
        most = 0.0
        for ours, theirs in zip(self.steps, other.steps, strict=False):
            a, b = ({t["id"]: t["logprob"] for t in s["top_logprobs"]} for s in (ours, theirs))
            most = max([most, *(abs(a[token] - b[token]) for token in a.keys() & b.keys())])
            if ours["id"] != theirs["id"]:
                break
        return most


def begins_with(text: bytes, token: Any) -> bool:
    """The token that ends a reply has no bytes, and fits only where no text is left."""
    return text.startswith(bytes(token["bytes"])) if token["bytes"] else not text


def expect(port: int, messages: Messages, cache_prompt: bool) -> Expected:
    body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
    body |= {"logprobs": True, "top_logprobs": CANDIDATES, "cache_prompt": cache_prompt}
    (choice,) = call(port, "/v1/chat/completions", body)["choices"]
    return Expected(choice["message"]["content"], choice["logprobs"]["content"])
