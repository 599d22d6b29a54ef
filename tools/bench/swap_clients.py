"""One greedy request through the official client of OpenAI, or that of Anthropic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anthropic
import openai

REPLY_TOKENS = 16

Messages = list[Any]  # The first is the system's.


@dataclass
class Reply:
    text: str
    reused: int
    prompt_tokens: int


Client = Callable[[int, str, Messages], Reply]


def ask_openai(port: int, model: str, messages: Messages) -> Reply:
    with openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        reply = client.chat.completions.create(
            model=model, messages=messages, max_tokens=REPLY_TOKENS, temperature=0
        ).model_dump()
    text = reply["choices"][0]["message"]["content"]
    return Reply(text, reply["timings"]["cache_n"], reply["usage"]["prompt_tokens"])


def ask_anthropic(port: int, model: str, messages: Messages) -> Reply:
    with anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{port}",
        api_key="none",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ) as client:
        reply = client.messages.create(
            model=model,
            system=messages[0]["content"],
            messages=messages[1:],
            max_tokens=REPLY_TOKENS,
            extra_body={"temperature": 0},
        )
    text = "".join(block.text for block in reply.content if block.type == "text")
    reused = reply.usage.cache_read_input_tokens or 0
    return Reply(text, reused, reused + reply.usage.input_tokens)
