"""format.md, "Streams"."""

from collections.abc import Sequence

import numpy as np

from .arrays import Bytes, Integers
from .conventions import Cursor
from .rules import Rule, require

STREAMS = 14
DISTANCE, MEAN = 4, 6  # of their low bytes; the high ones are in the next
CHANNEL_LEVEL, PREVIOUS_GAIN, REFERENCE_GAIN = 8, 9, 10
ROW_LEVEL, PREVIOUS_WEIGHT, REFERENCE_WEIGHT = 11, 12, 13


class Streams:
    def __init__(self, streams: Sequence[Cursor]) -> None:
        self.streams = streams

    def bytes(self, stream: int, count: int) -> Bytes:
        return np.frombuffer(self.streams[stream].take(count), np.uint8)

    def unsigned(self, stream: int, count: int) -> Integers:
        return self.streams[stream].integers("u1", count)

    def signed(self, stream: int, count: int) -> Integers:
        return self.streams[stream].integers("i1", count)

    def wide(self, low_stream: int, count: int) -> Integers:
        return self.unsigned(low_stream, count) | self.unsigned(low_stream + 1, count) << 8

    def interleaved(self, streams: int, count: int) -> Bytes:
        """So many bytes, from each of the first so many streams in turn."""
        return np.stack([self.bytes(i, count // streams) for i in range(streams)], -1).ravel()

    def end(self) -> None:
        require(not any(stream.left() for stream in self.streams), Rule.STREAM_LONG)


def read_streams(block: Cursor, most: int, if_more: Rule) -> Streams:
    present = block.at_most(2**STREAMS - 1, Rule.STREAMS_PRESENT)
    streams = []
    for number in range(STREAMS):
        data = block.packed(most, if_more).unpack() if present >> number & 1 else b""
        most -= len(data)
        streams.append(Cursor(data, Rule.STREAM_SHORT))
    return Streams(streams)
