"""format.md, "Lossy blocks", "Codes" and "Quick lossy blocks": from a block to coefficients."""

from functools import cache
from typing import NamedTuple

import numpy as np

from . import streams as stream
from .arrays import Floats, Integers, floats, hex_float, integers, power_of_two, wrap
from .bases import Basis
from .blocks import QUICK_START
from .census import meet
from .conventions import Cursor
from .range_coder import ESCAPE, RangeCoder, SymbolTable, read_coder
from .rules import Rule, require
from .streams import Streams, read_streams

EIGHTHS = ("1", "1.172c", "1.307", "1.4bfe", "1.6a0a", "1.8ace", "1.ae8a", "1.d582")


class Coefficients(NamedTuple):
    values: Floats  # the mean, and then each row
    quick_steps: Floats | None  # of a quick block, as a column


@cache
def total_of(table: SymbolTable) -> int:
    return sum(frequency * abs(n) for n, frequency in table.frequencies.items() if n != ESCAPE)


@cache
def nudges(table: SymbolTable) -> dict[int, int]:
    total = total_of(table)
    found = {}
    for n in table.frequencies:
        above = 256 * (4096 * abs(n) - total)
        towards_zero = abs(above) // (total + 1024) * (1 if above >= 0 else -1)
        found[n] = min(towards_zero, 1024)
    return found


def learn(nudge_sum: int, n: int, rate: int = 1280) -> int:
    return (nudge_sum * (rate // (n + 2)) + 8192) >> 14


class Codes:
    """Reads a block's codes, and learns their spreads as it goes."""

    def __init__(self, coder: RangeCoder, basis: Basis) -> None:
        self.coder = coder
        self.tables = basis.tables
        self.spread = 32 * basis.levels
        self.offset = [0] * len(basis.chains)
        self.seen = [0] * len(basis.chains)

    def choice(self, wanted: int) -> tuple[SymbolTable, int]:
        """A table, and a shift."""
        shift = max(wanted - 21, 0) >> 2
        return self.tables[wanted - 4 * shift], shift

    def completed(self, lane: int, symbol: int, shift: int, kind: str) -> int:
        """The code for a symbol, with its raw bits."""
        if symbol == ESCAPE:
            meet("escape", kind)
            return (self.coder.raw(lane, 16) + 2**15) % 2**16 - 2**15
        meet(f"{kind} raw bits", shift > 0)
        return (symbol << shift) + self.coder.raw(lane, shift) - (1 << shift >> 1)

    def code(self, lane: int, wanted: int) -> tuple[int, int]:
        """A code, and its nudge."""
        table, shift = self.choice(wanted)
        symbol = self.coder.symbol(lane, table)
        return self.completed(lane, symbol, shift, "lossy"), nudges(table)[symbol]

    def row(self, level: int, tiles: int, is_mean: bool) -> Integers:
        drift = -32 * level - (512 if is_mean else 0)
        codes: list[int] = []
        for t in range(tiles):
            tile = slice(16 * t, 16 * t + 16)
            wanted = wrap((self.spread[tile] + self.offset[t] + drift + 896) >> 6, 16)
            read = [self.code(i % 4, w) for i, w in enumerate(np.clip(wanted, 0, 60).tolist())]
            codes += [code for code, _ in read]
            nudge = integers([nudge for _, nudge in read])
            drift += learn(int(nudge.sum()), min(t, 10))
            # No later tile of this row looks at these, so they need not wait for its end.
            if not is_mean:
                self.offset[t] += learn(int(nudge.sum()), min(self.seen[t], 30))
                self.seen[t] += 1
                self.spread[tile] += (nudge + 32) >> 6
        return wrap(integers(codes), 16)


class QuickCodes(Codes):
    """Its offsets belong to bands."""

    def band(self, wanted: Integers) -> tuple[list[int], Integers]:
        """The codes, and their nudges."""
        lanes = [*enumerate(map(self.choice, np.clip(wanted, 0, 60).tolist()))][::-1]
        symbols = [self.coder.symbol(lane, table) for lane, (table, _) in lanes]
        codes, found = [], []
        for (lane, (table, shift)), symbol in zip(lanes, symbols, strict=True):
            codes.append(self.completed(lane, symbol, shift, "quick lossy"))
            divisor = total_of(table) + 1024
            slope = min((2**18 + (divisor >> 1)) // divisor, 255)
            size = abs((codes[-1] + (1 << shift >> 1)) >> shift)
            found.append(min(slope * (4 * size + 1) - 256, 1024))
        return codes[::-1], integers(found[::-1])

    def row(self, level: int, tiles: int, is_mean: bool) -> Integers:
        drift = -32 * level - (512 if is_mean else 0)
        codes: list[int] = []
        for b, first in enumerate(range(0, 16 * tiles, 64)):
            band = slice(first, min(first + 64, 16 * tiles))
            read, nudge = self.band((self.spread[band] + self.offset[b] + drift + 896) >> 6)
            codes += read
            drift += learn(int(nudge.sum()), min(b, 3), 320)
            if not is_mean:
                self.offset[b] += learn(int(nudge.sum()), min(self.seen[b], 30), 320)
                self.seen[b] += 1
                self.spread[band] += (nudge + 32) >> 6
        return integers(codes)


def lanes_of(quick: bool) -> int:
    return 64 if quick else 4


def decode_coefficients(
    bands: int, streams: Streams, coder: RangeCoder, basis: Basis, rows: int, quick: bool
) -> Coefficients:
    width, tiles = len(basis.levels), len(basis.chains)
    codes = (QuickCodes if quick else Codes)(coder, basis)
    gains = np.repeat(streams.unsigned(stream.REFERENCE_GAIN, bands), 64)[:width]

    coefficients = np.zeros((1 + rows, width), np.float32)
    steps = np.zeros((1 + rows, 1), np.float32)
    for r in range(1 + rows):
        level = int(streams.signed(stream.ROW_LEVEL, 1)[0])
        coded_tiles = min(int(streams.unsigned(0, 1)[0]) * -(-tiles // 255), tiles)
        meet("coded tiles", "all" if coded_tiles == tiles else "some" if coded_tiles else "none")
        prediction = np.zeros(width, np.float32)
        for number, source in enumerate((stream.PREVIOUS_WEIGHT, stream.REFERENCE_WEIGHT)):
            if weight := int(streams.signed(source, 1)[0]):
                meet("lossy reference", number)
                reference = r - int(streams.wide(stream.DISTANCE, 1)[0])
                require(1 <= reference < r, Rule.LOSSY_REFERENCE)
                factors = floats(weight * gains) * np.float32(2**-8)
                prediction[: len(gains)] += factors * coefficients[reference, : len(gains)]
        steps[r] = step = power_of_two(level >> 3) * hex_float(EIGHTHS[level & 7])
        row = prediction[: 16 * coded_tiles] + floats(codes.row(level, coded_tiles, r == 0)) * step
        coefficients[r, : len(row)] = np.clip(row, -(2**40), 2**40)
    return Coefficients(coefficients, steps if quick else None)


def read_coefficients(payload: bytes, basis: Basis, rows: int) -> Coefficients:
    cursor = Cursor(payload.removeprefix(QUICK_START))
    quick = payload.startswith(QUICK_START)
    bands = cursor.at_most(-(-len(basis.levels) // 64), Rule.BANDS)
    streams = read_streams(cursor, 65_536, Rule.LOSSY_STREAMS_SIZE)
    coder = read_coder(cursor, lanes_of(quick))
    coefficients = decode_coefficients(bands, streams, coder, basis, rows, quick)
    streams.end()
    coder.end()
    return coefficients
