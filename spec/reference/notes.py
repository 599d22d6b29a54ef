"""format.md, "Notes". Nothing here rejects an archive: a bad note counts as missing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from .archive import Archive
from .census import meet
from .conventions import MIB, Cursor, Packed, digest_bytes, h128
from .decoder import Decoder
from .records import RecordKind
from .rules import Rejected
from .sessions import Codec, Session

SERVING_KEY = h128(b"serving")
Note = TypeVar("Note")


class PastABound(Exception):
    pass


class Vocabulary(NamedTuple):
    file_name: bytes
    pieces: list[bytes]


class Totals(NamedTuple):
    requests: int
    prompt_tokens: int
    reused_tokens: int
    restores: int
    restored_tokens: int
    restore_us: int
    timed_tokens: int
    timed_us: int
    saved_tokens: int
    saved_us: int


class Miss(NamedTuple):
    time: int
    requests: int
    model: bytes
    reason: bytes
    session: bytes
    position: int


class ServingRecord(NamedTuple):
    models: dict[int, tuple[bytes, Totals]]  # by the identity's hash, with its name
    misses: list[Miss]
    servers: list[tuple[int, bool]]


def vocabulary_key(weights: int) -> int:
    return h128(b"vocabulary" + digest_bytes(weights))


def bounded(cursor: Cursor, most: int) -> int:
    if (number := cursor.v()) > most:
        raise PastABound
    return number


def short_text(cursor: Cursor) -> bytes:
    return cursor.take(bounded(cursor, 4096))


def read_note(archive: Archive, key: int, parse: Callable[[Cursor], Note]) -> Note | None:
    try:
        payload = Cursor(archive.payload(RecordKind.NOTE, key))
        size = bounded(payload, 32 * MIB)
        content = Cursor(Packed(size, payload.take(bounded(payload, size))).unpack())
        payload.end()
        note = parse(content)
        content.end()
    except (Rejected, PastABound):
        return None
    return note


def parse_vocabulary(content: Cursor) -> Vocabulary:
    file_name = short_text(content)
    sizes = [bounded(content, 1024) for _ in range(content.v())]
    return Vocabulary(file_name, [content.take(size) for size in sizes])


def parse_miss(content: Cursor) -> Miss:
    time, requests = content.sv(), content.v()
    model, reason, session = (short_text(content) for _ in range(3))
    return Miss(time, requests, model, reason, session, bounded(content, 2**24))


def parse_serving_record(content: Cursor) -> ServingRecord:
    models = {}
    for _ in range(content.v()):
        identity, name = content.u(64), short_text(content)
        models[identity] = name, Totals(*(content.v() for _ in Totals._fields))
    misses = [parse_miss(content) for _ in range(bounded(content, 20))]
    servers = [(content.u(64), content.flag()) for _ in range(bounded(content, 16))]
    return ServingRecord(models, misses, servers)


def read_vocabulary(archive: Archive, weights: int) -> Vocabulary | None:
    vocabulary = read_note(archive, vocabulary_key(weights), parse_vocabulary)
    meet("vocabulary", "sound" if vocabulary else "missing")
    return vocabulary


def read_serving_record(archive: Archive) -> ServingRecord | None:
    record = read_note(archive, SERVING_KEY, parse_serving_record)
    meet("serving record", "sound" if record else "missing")
    return record


def text_of(tokens: Sequence[int], pieces: Sequence[bytes]) -> bytes:
    text = bytearray()
    for before, token in zip([0, *tokens], tokens, strict=False):
        if token >= len(pieces):
            mode, piece = "unknown", "\ufffd".encode()
        elif token >= 0:
            mode, piece = "piece", pieces[token]
        elif token < -2 or before >= 0:
            mode, piece = "medium", b"[media]"
        else:
            mode, piece = "none", b""
        meet("token's text", mode)
        text += piece
    return bytes(text)


def session_text(decoder: Decoder, session: Session) -> bytes | None:
    """None if it has no token list, or its vocabulary is missing. Coded tokens need the model."""
    vocabulary = read_vocabulary(decoder.archive, session.model.weights)
    if vocabulary is None or session.tokens is None:
        return None
    if session.codec >= Codec.TOKENS:
        tokens = decoder.decode(session)
    else:
        tokens = decoder.section(session, 0).planes[0].tobytes()
    return text_of(np.frombuffer(tokens, "<i4").tolist(), vocabulary.pieces)
