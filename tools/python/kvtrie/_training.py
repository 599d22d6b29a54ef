"""Training on text, with a model that runs in Python. The steps are the native trainer's."""

import abc
import json
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import DTYPES, NAMES, Array
from ._errors import InvalidArgumentError, UnsupportedError
from ._model import native_of
from ._progress import Progress
from ._upkeep import whole

# This many tokens show the shape of a cache, and whether the model has gradients.
SAMPLE_TOKENS = 16
# These are K and V by the layer's index, as heads x tokens x channels.
Pairs = dict[int, tuple[Array, Array]]
Floats = NDArray[np.float32]


class Runner(abc.ABC):
    """A model and a cache, whose sliding layers keep all their rows."""

    def __init__(self, tokenizer: Any, sliding: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.sliding = sliding
        self.rows: Pairs = {}
        self.states: dict[str, Array] = {}
        self.progress = Progress(visible=False)

    @abc.abstractmethod
    def run(self, tokens: list[int]) -> Any:
        """Appends the tokens to the cache, and gives the logits after each."""

    @abc.abstractmethod
    def gradients(self, tokens: list[int], temperature: float) -> Pairs:
        """By the cache, of the loss on labels that are drawn from the model's own predictions."""

    def append(self, tokens: list[int]) -> None:
        self.run(tokens)

    def has_gradients(self) -> bool:
        """Tries them. Those of the rows would say nothing of recurrent states."""
        if self.states:
            return False
        try:
            found = [g for pair in self.gradients([0, 1], 1).values() for g in pair]
        except (RuntimeError, ValueError):  # An operation has no derivative.
            return False
        return all(np.isfinite(g.astype(np.float32)).all() and g.any() for g in found)

    def state_shape(self) -> tuple[int, int]:
        """Returns the rows and columns of a head's recurrent state, or zeros if it stays exact.

        A profile knows a state by its place. So a runner that gives a shape must have f32 states,
        whose names are in the order of those in a session that the engine saves.
        """
        return 0, 0

    def length(self) -> int:
        return max((keys.shape[1] for keys, _ in self.rows.values()), default=0)

    def start(self) -> None:
        self.rows, self.states = {}, {}

    def save(self) -> bytes:
        """Returns the cache as a safetensors file in the plain layout."""
        tensors = {f"states.{name}": state for name, state in self.states.items()}
        for index, (keys, values) in self.rows.items():
            tensors |= {f"layers.{index}.keys": keys, f"layers.{index}.values": values}
            if index in self.sliding:
                tensors[f"layers.{index}.positions"] = np.arange(self.length(), dtype=np.int32)
        if odd := [array.dtype for array in tensors.values() if array.dtype not in NAMES]:
            raise UnsupportedError(f"a model whose cache holds {odd[0]} cannot be trained on text")
        entries, end = {}, 0
        for name, array in tensors.items():
            dtype, span = NAMES[array.dtype].upper(), [end, end := end + array.nbytes]
            entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        arrays = [array.tobytes() for array in tensors.values()]
        return b"".join([len(header).to_bytes(8, "little"), header, *arrays])

    def restore(self, file: bytes) -> None:
        """Goes back to a file that `save` gave, whose values may have been changed since."""
        start = 8 + int.from_bytes(file[:8], "little")
        tensors = {}
        for name, entry in json.loads(file[8:start]).items():
            begin, end = entry["data_offsets"]
            data = bytearray(memoryview(file)[start + begin : start + end])
            array = np.frombuffer(data, DTYPES[entry["dtype"].lower()])
            tensors[name] = array.reshape(entry["shape"])
        self.start()
        for name, array in tensors.items():
            group, _, rest = name.partition(".")
            if group == "states":
                self.states[rest] = array
            elif rest.endswith(".keys"):
                index = int(rest.partition(".")[0])
                self.rows[index] = (array, tensors[f"layers.{index}.values"])

    def predict(self, tokens: list[int]) -> Floats:
        return np.ascontiguousarray(self.run(tokens), np.float32).reshape(-1)

    def probe(self, tokens: list[int], temperature: float) -> list[tuple[bytes, int, int, Floats]]:
        """For each plane: its last row, which tells it, its width, a head's, and its gradient."""
        gradients = self.gradients(tokens, temperature)
        self.run(tokens)
        planes = []
        for index, pair in self.rows.items():
            for rows, gradient in zip(pair, gradients[index], strict=True):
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
    threads: int,
    progress: bool | None,
) -> None:
    if (whole(context, "context") or 0) < 2:
        raise InvalidArgumentError("the context has at least 2 tokens")
    threads = whole(threads, "threads") or 0
    most = whole(max_tokens, "max_tokens") or 0
    passages = passages_of(texts, runner.tokenizer, int(context), most)
    least = _native.least_lossy_tokens if lossy else 1
    if max(map(len, passages), default=0) < least:
        raise InvalidArgumentError(
            f"no text fills a context of {least} tokens; give longer ones, or lossy=False"
        )
    runner.append(max(passages, key=len)[:SAMPLE_TOKENS])
    if not runner.rows:
        raise UnsupportedError("a model with no attention layer has no rows to train a profile on")
    heads = {keys.shape[2] for keys, _ in runner.rows.values()}
    hints = [
        (head, 0, list(radians)) for radians in ropes for head in heads if 2 * len(radians) <= head
    ]
    runner.progress = Progress(progress)
    try:
        _native.train_on_text(output, native_of(identity), hints, runner, passages, lossy, threads)
    finally:
        runner.progress.end()
