"""What a changed cache does to the model's next predictions, measured through the engine."""

import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from passages import NEXT_TOKENS, Passage
from slot_files import read_planes
from timing import KVTRIE
from workloads import Model


@dataclass
class Score:
    """Of one codec at one setting, over all the passages."""

    setting: float = 0
    bits: float = 0
    values: int = 0
    divergences: list[float] = field(default_factory=list)
    agreements: list[float] = field(default_factory=list)
    perplexity_ratios: list[float] = field(default_factory=list)
    key_margins: list[float] = field(default_factory=list)  # the least lead of its tokens, in nats

    @property
    def keys_found(self) -> list[bool]:
        return [margin > 0 for margin in self.key_margins]

    @property
    def rate(self) -> float:
        return self.bits / self.values

    @property
    def kl(self) -> float:
        return float(np.mean(self.divergences))

    @property
    def p99(self) -> float:
        return float(np.percentile(self.divergences, 99))

    @property
    def perplexity_ratio(self) -> float:
        return float(np.exp(np.mean(np.log(self.perplexity_ratios))))


class Judge:
    """It keeps the model loaded, and the predictions after the current passage's own cache."""

    def __init__(self, model: Model) -> None:
        command = [KVTRIE.with_name("kvtrie_judge"), model.path]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def close(self) -> None:
        self.process.communicate()

    def ask(self, request: dict[str, Any]) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def begin(self, passage: Passage, original: Score | None = None) -> None:
        self.passage = passage
        request = {"reference": str(passage.cache), "text": passage.following}
        answer = self.ask(request | {"tokens": NEXT_TOKENS})
        self.values = sum(plane.size for plane in read_planes(passage.cache))
        if original:
            self.note(answer, 16 * self.values, original)

    def add(self, cache: Path, bits: float, score: Score) -> None:
        self.note(self.ask({"cache": str(cache)}), bits, score)

    def note(self, answer: Any, bits: float, score: Score) -> None:
        score.bits += bits
        score.values += self.values
        score.divergences += answer["divergences"]
        score.agreements.append(answer["top_agreement"])
        score.perplexity_ratios.append(answer["perplexity"] / answer["reference_perplexity"])
        if any(part.stop > len(answer["margins"]) for part in self.passage.answers):
            raise RuntimeError(f"the questions after {self.passage.cache} have too many tokens")
        score.key_margins += [min(answer["margins"][part]) for part in self.passage.answers]
