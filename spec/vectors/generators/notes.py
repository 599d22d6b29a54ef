"""Archives with notes, sound and otherwise. Their sessions decode either way."""

from collections.abc import Sequence

from reference.conventions import MIB, h64, h128
from reference.notes import SERVING_KEY, vocabulary_key
from reference.records import RecordKind

from .draft import Draft
from .wire import counted, digest, joined, packed, sv, text, u, v, vs, zstd

PIECES = (b"the", b" tide", b"", b" \xe2\x98", b"\x82")
LONG_TEXT = text(b"x" * 4097)


def vocabulary(pieces: Sequence[bytes] = PIECES, /, **edits: bytes) -> bytes:
    fields = {
        "file_name": text(b"tides"),
        "sizes": counted(v(len(piece)) for piece in pieces),
        "pieces": b"".join(pieces),
        "end": b"",
    }
    return packed(joined(fields, edits))


def served_model(weights: int, name: bytes, first_total: int) -> bytes:
    return u(64, h64(digest(weights))) + text(name) + vs(*range(first_total, first_total + 10))


def miss(**edits: bytes) -> bytes:
    fields = {
        "time": sv(1_700_000_000),
        "requests": v(3),
        "model": text(b"first"),
        "reason": text(b"it differs from a stored chat"),
        "session": text(b"a"),
        "position": v(1),
    }
    return joined(fields, edits)


def serving_record(**edits: bytes) -> bytes:
    fields = {
        "models": counted([served_model(1, b"first", 10), served_model(2, b"second", 200)]),
        "misses": counted([miss()]),
        "servers": counted([u(64, 7) + v(1)]),
        "end": b"",
    }
    return packed(joined(fields, edits))


# Each of these payloads counts as missing.
BAD_VOCABULARIES = {
    "empty payload": b"",
    "long payload": vocabulary() + b"\0",
    "large content": v(32 * MIB + 1) + text(zstd(bytes(100))),
    "bad frame": v(100) + text(b"no zstd"),
    "long file name": vocabulary(file_name=LONG_TEXT),
    "huge count": vocabulary(sizes=v(2**62)),
    "long piece": vocabulary([b"x" * 1025]),
    "short content": vocabulary(pieces=b"the"),
    "long content": vocabulary(end=b"\0"),
}
BAD_SERVING_RECORDS = {
    "huge count": serving_record(models=v(2**62)),
    "long model name": serving_record(models=counted([served_model(1, b"x" * 4097, 1)])),
    "21 misses": serving_record(misses=counted([miss()] * 21)),
    "long model": serving_record(misses=counted([miss(model=LONG_TEXT)])),
    "long reason": serving_record(misses=counted([miss(reason=LONG_TEXT)])),
    "long session": serving_record(misses=counted([miss(session=LONG_TEXT)])),
    "far position": serving_record(misses=counted([miss(position=v(2**24 + 1))])),
    "17 servers": serving_record(servers=counted([u(64, 7) + v(0)] * 17)),
    "flag": serving_record(servers=counted([u(64, 7) + v(2)])),
    "short content": serving_record(servers=b""),
    "long content": serving_record(end=b"\0"),
}


def chat(d: Draft, name: str, weights: int, tokens: Sequence[int] = (0, 1, 2, 3, 4)) -> None:
    edits = {"weights": digest(weights)}
    d.session(d.token_list(*tokens), name=name.encode(), listed=True, edits=edits)


def sound_notes(d: Draft) -> None:
    """Later notes replace earlier ones, fields are at their bounds, and one key is unknown."""
    chat(d, "a", 1)
    chat(d, "media", 1, (-1, -1, 0, -7, -2, -2, -3, -2, 1, 6, 2**31 - 1))
    chat(d, "no vocabulary", 2)
    d.append(RecordKind.NOTE, vocabulary_key(1), vocabulary([b"replaced"]))
    d.append(RecordKind.NOTE, SERVING_KEY, serving_record(models=v(0)))
    d.commit()
    longest = text(b"x" * 4096)
    d.append(
        RecordKind.NOTE, vocabulary_key(1), vocabulary([*PIECES, b"x" * 1024], file_name=longest)
    )
    misses = [miss(time=sv(-1), reason=longest, session=text(b"gone"), position=v(2**24))]
    record = serving_record(
        misses=counted(misses + [miss(requests=v(n)) for n in range(1, 20)]),
        servers=counted(u(64, n) + v(n % 2) for n in range(16)),
    )
    d.append(RecordKind.NOTE, SERVING_KEY, record)
    d.append(RecordKind.NOTE, h128(b"later"), packed(b"from a later version"))


def lost_notes(d: Draft) -> None:
    """Each session is named for what is wrong with its vocabulary. A sound serving record is
    replaced by a malformed one."""
    d.append(RecordKind.NOTE, SERVING_KEY, serving_record())
    chat(d, "damaged", 1)
    d.append(RecordKind.NOTE, vocabulary_key(1), vocabulary())
    d.flip(len(d.data) - 1)
    for weights, (name, payload) in enumerate(BAD_VOCABULARIES.items(), 2):
        chat(d, name, weights)
        d.append(RecordKind.NOTE, vocabulary_key(weights), payload)
    d.append(RecordKind.NOTE, SERVING_KEY, BAD_SERVING_RECORDS["21 misses"])
