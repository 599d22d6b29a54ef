"""Training on text, with a model that runs in Python. The steps are the native trainer's."""

import abc
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Array, Layer, file_of, layers_in
from ._errors import InvalidArgumentError
from ._model import native_of

BATCH_TOKENS = 256
Pairs = list[tuple[Array, Array]]  # K and V of each layer, as heads x tokens x channels
Floats = NDArray[np.float32]


class Runner(abc.ABC):
    """A model and a cache, whose sliding layers keep all their rows."""

    def __init__(self, tokenizer: Any, sliding: Sequence[bool]) -> None:
        self.tokenizer = tokenizer
        self.sliding = sliding
        self.cache: Pairs = []

    @abc.abstractmethod
    def run(self, tokens: list[int]) -> Any:
        """Appends the tokens to the cache, and gives the logits after each."""

    @abc.abstractmethod
    def gradients(self, tokens: list[int], temperature: float) -> Pairs:
        """By the cache, of the loss on labels that are drawn from the model's own predictions."""

    def start(self) -> None:
        self.cache = []

    def restore(self, file: bytes) -> None:
        self.cache = [(layer.keys, layer.values) for layer in layers_in(file).values()]

    def save(self) -> bytes:
        positions = np.arange(self.cache[0][0].shape[1], dtype=np.int32)
        layers = {
            i: Layer(*pair, positions if self.sliding[i] else None)
            for i, pair in enumerate(self.cache)
        }
        return b"".join(piece.data for piece in file_of(layers))

    def append(self, tokens: list[int]) -> None:
        for first in range(0, len(tokens), BATCH_TOKENS):
            self.run(tokens[first : first + BATCH_TOKENS])

    def predict(self, tokens: list[int]) -> Floats:
        return np.ascontiguousarray(self.run(tokens), np.float32).reshape(-1)

    def probe(self, tokens: list[int], temperature: float) -> list[tuple[bytes, int, int, Floats]]:
        """For each plane: its last row, which tells it, its width, a head's, and its gradient."""
        gradients = self.gradients(tokens, temperature)
        self.run(tokens)
        planes = []
        for pairs in zip(self.cache, gradients, strict=True):
            for rows, gradient in zip(*pairs, strict=True):
                heads, _, channels = rows.shape
                by_position = np.ascontiguousarray(gradient.transpose(1, 0, 2), np.float32)
                planes.append(
                    (rows[:, -1].tobytes(), heads * channels, channels, by_position.reshape(-1))
                )
        return planes

    def has_digit(self, token: int) -> bool:
        return any(letter.isdigit() for letter in self.tokenizer.decode([token]))


def passages_of(
    texts: Iterable[str | Sequence[int]], tokenizer: Any, context: int, most: int
) -> list[list[int]]:
    """Up to `most` tokens, from all over the texts. Each passage begins as a text does."""
    passages: list[list[int]] = []
    for text in [texts] if isinstance(texts, str) else texts:
        ids = list(tokenizer.encode(text) if isinstance(text, str) else text)
        start = ids[:1] if ids and ids[0] == getattr(tokenizer, "bos_token_id", None) else []
        step = context - len(start)
        passages += [start + ids[at : at + step] for at in range(len(start), len(ids), step)]
    chosen, left = [], most
    for index in np.random.default_rng(0).permutation(len(passages)):
        if left > 0:
            chosen.append([int(token) for token in passages[index][:left]])
            left -= len(chosen[-1])
    return chosen


def train(
    output: str | os.PathLike[str],
    identity: Any,
    runner: Runner,
    ropes: Iterable[Sequence[float]],
    texts: Iterable[str | Sequence[int]],
    context: int,
    max_tokens: int,
    lossy: bool,
) -> None:
    if context < 2:
        raise InvalidArgumentError("the context has at least 2 tokens")
    passages = passages_of(texts, runner.tokenizer, context, max_tokens)
    least = _native.least_lossy_tokens if lossy else 1
    if max(map(len, passages), default=0) < least:
        raise InvalidArgumentError(
            f"no text fills a context of {least} tokens; give longer ones, or lossy=False"
        )
    runner.append(passages[0][:1])
    heads = {keys.shape[2] for keys, _ in runner.cache}
    hints = [
        (head, 0, list(radians)) for radians in ropes for head in heads if 2 * len(radians) <= head
    ]
    _native.train_on_text(output, native_of(identity), hints, runner, passages, lossy, 0)
