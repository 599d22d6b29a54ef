"""Makes blocks by decoding them: streams and symbols are invented as the decoder asks for them.

That reaches what no encoder would write, such as predictions from NaNs.
"""

import random
from dataclasses import dataclass, field

from reference.blocks import QUICK_START, Method
from reference.conventions import Cursor
from reference.range_coder import RangeCoder, SymbolTable
from reference.streams import STREAMS, Streams

from .wire import Fields, joined, packed, u, v

# For each stream, the least and the most of its bytes; where there are none, any byte will do.
Ranges = dict[int, tuple[int, int]]
MILD: Ranges = {1: (0x24, 0x2C), 6: (0, 40), 7: (0, 0), 8: (-14, -6), 11: (-4, 4)}
MILD |= dict.fromkeys((9, 10), (0, 16)) | dict.fromkeys((12, 13), (-3, 5))
WILD: Ranges = {11: (-64, 32)}


@dataclass
class Recipe:
    """How one block is made."""

    method: int = Method.PLAIN  # of a lossy block, its bands
    planes: int = 0  # or all that are left
    ranges: Ranges = field(default_factory=lambda: MILD)
    given: dict[int, bytes] = field(default_factory=dict)  # the start of a stream
    edits: Fields = field(default_factory=dict)
    longer: dict[int, int] = field(default_factory=dict)  # bytes to add to a stream, or to cut
    final_state: int = 2**16
    words_cut: int = 0
    quick: bool = False  # of a lossy block


class InventedStream(Cursor):
    def __init__(self, start: bytes, bounds: tuple[int, int], chance: random.Random) -> None:
        super().__init__(start)
        self.bounds = bounds
        self.chance = chance

    def take(self, size: int) -> bytes:
        least, most = self.bounds
        lacking = max(size - self.left(), 0)
        if least == most:
            self.data += u(8, least) * lacking
        else:
            self.data += u(8, *(self.chance.randint(least, most) for _ in range(lacking)))
        return super().take(size)


def invented_streams(recipe: Recipe, given: dict[int, bytes], chance: random.Random) -> Streams:
    starts = given | recipe.given
    return Streams(
        [
            InventedStream(starts.get(i, b""), recipe.ranges.get(i, (0, 255)), chance)
            for i in range(STREAMS)
        ]
    )


class Dice(RangeCoder):
    """Throws each state anew, and notes the steps so that they can be coded backwards."""

    def __init__(self, lanes: int, chance: random.Random) -> None:
        super().__init__([], [chance.getrandbits(16) for _ in range(lanes)])
        self.chance = chance
        self.steps: list[tuple[int, int, int, int]] = []

    def pop(self, lane: int, offset: int, frequency: int, bits: int) -> None:
        self.steps.append((lane, self.states[lane] % 2**bits - offset, frequency, bits))
        self.states[lane] = self.chance.getrandbits(16)

    def symbol(self, lane: int, table: SymbolTable) -> int:
        """Now and then each symbol is as likely as any other, so that the rare ones occur."""
        if self.chance.randrange(40) == 0:
            symbols = [n for n, frequency in table.frequencies.items() if frequency]
            self.states[lane] = table.starts[self.chance.choice(symbols)]
        return super().symbol(lane, table)

    def offset(self, lane: int) -> int | None:
        """Now and then each size is as likely as any other. An escape gets a mild pattern."""
        if self.chance.randrange(10) == 0:
            self.states[lane] = 1 << self.chance.randint(1, 15) | self.chance.getrandbits(1)
        offset = super().offset(lane)
        if offset is None:
            self.states[64 + lane] = self.chance.randint(0x3800, 0x3FFF)
        return offset

    def coded(self, final_state: int) -> tuple[list[int], list[int]]:
        words, states = [], [final_state] * len(self.states)
        for lane, start, frequency, bits in reversed(self.steps):
            s = states[lane]
            if s >= frequency << 32 - bits:
                words.append(s % 2**16)
                s >>= 16
            states[lane] = (s // frequency << bits) + s % frequency + start
        return words, states


def block_payload(recipe: Recipe, streams: Streams, dice: Dice | None) -> bytes:
    contents = [stream.data for stream in streams.streams]
    for number, more in recipe.longer.items():
        contents[number] = (contents[number] + bytes(max(more, 0)))[: len(contents[number]) + more]
    words, states = dice.coded(recipe.final_state) if dice else ([], [])
    fields = {
        "method": (QUICK_START if recipe.quick else b"") + v(recipe.method),
        "present": v(sum(1 << number for number, data in enumerate(contents) if data)),
        "streams": b"".join(packed(data) for data in contents if data),
        "after_streams": b"",
        "words": u(16, *words[recipe.words_cut :]),
        "states": u(32, *states),
    }
    return joined(fields, recipe.edits)


def distance_streams(distances: list[int]) -> dict[int, bytes]:
    return {4: u(8, *distances), 5: u(8, *(distance >> 8 for distance in distances))}


def exact_distances(method: int, rows: int, chance: random.Random) -> dict[int, bytes]:
    if method in (Method.PREDICTED, Method.QUICK):
        return distance_streams([chance.randint(1, r) for r in range(1, rows)])
    if method == Method.PROFILED:
        slots = sorted(2 * [*range(4, rows)])
        return distance_streams([chance.randint(slot % 4 + 1, slot) for slot in slots])
    return {}


def lossy_references(rows: int, most: int, chance: random.Random) -> dict[int, bytes]:
    """Weights of at most that size, and their distances."""
    weights = [
        [chance.randint(-most, most) if r > 1 and chance.randrange(3) else 0 for _ in range(2)]
        for r in range(1 + rows)
    ]
    distances = [chance.randint(1, r - 1) for r, pair in enumerate(weights) for w in pair if w]
    first, second = zip(*weights, strict=True)
    return distance_streams(distances) | {12: u(8, *first), 13: u(8, *second)}
