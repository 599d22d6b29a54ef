"""Breaches of "Conventions" and "Sessions"."""

from reference.conventions import MIB, ROOT, Place, h128
from reference.elements import BYTES, F8_E4M3, F16, F32, I32
from reference.layouts import RecordTable
from reference.sessions import Chunk, Codec, Span

from ..dice import Recipe
from ..draft import Draft, shape, track
from ..wire import counted, digest, f32, text, v, vs, zstd
from .cases import ZEROS, Case, Cases, bare, lossy
from .layouts import no_rows

# The body of a session of 100 zero bytes.
BODY = bytes(104)


def edited(**edits: bytes) -> Case:
    return lambda d: bare(d, b"a", **edits)


def with_body(size: int, stored: bytes) -> Case:
    return lambda d: d.session(more_bytes=100, edits={"body": v(size) + text(stored)})


def with_kl(kl: float) -> Case:
    return lambda d: d.session(
        codec=Codec.LOSSY, more_bytes=4, edits={"lossy": f32(kl) + digest(1)}
    )


def with_spans(*spans: tuple[int, int], rows: int | None = None) -> Case:
    """Each is the rows of its place in a segment of two rows, and its own."""

    def make(d: Draft) -> None:
        stored = d.segment()
        places = [Span(Place(at, stored.id) if at else ROOT, count) for at, count in spans]
        whole = track(stored, *places)
        if rows is not None:
            whole = whole._replace(section=whole.section._replace(rows=rows, runs=[range(rows)]))
        d.session(whole)

    return make


def many_segments(d: Draft) -> None:
    stored = d.segment([shape(BYTES, 1)], 1)
    d.session(track(stored, *[Span(stored.after(), 1)] * (2**16 + 1)))


def many_pieces(d: Draft) -> None:
    d.session(track(d.segment()), arrays=[(BYTES, [d.bytes_chunk(b"x")] * 2**20)])


def split_unit(d: Draft) -> None:
    chunk = d.chunk(shape(F16, 1))
    d.session(arrays=[(F16, [Chunk(1, chunk.block)] * 2)])


def huge_file(size: int) -> Case:
    """It only claims the size."""
    return edited(size=v(size))


def of_tokens(**body: bytes) -> Case:
    return lambda d: d.session(d.token_list(1, 2), codec=Codec.TOKENS, listed=True, body=body)


CASES: Cases = {
    "v_overflow": edited(kv_heads=b"\x80" * 9 + b"\x02"),
    "v_overflow-long": edited(kv_heads=b"\x80" * 10 + b"\0"),
    "kl_range-zero": with_kl(0),
    "kl_range-nan": with_kl(float("nan")),
    "packed_frames-fewer": with_body(104, zstd(BODY[:-1])),
    "packed_frames-more": with_body(104, zstd(BODY + b"\0")),
    "packed_larger": with_body(104, b"".join(zstd(BODY[:8]) for _ in range(13))),
    "structure_short": edited(body=b""),
    "structure_long-session": edited(end=b"\0"),
    "structure_long-skeleton": lambda d: d.session(more_bytes=4, body={"end": b"\0"}),
    "enumeration-codec": edited(codec=v(5)),
    "enumeration-origin": edited(origin=v(4)),
    "enumeration-rotation": edited(rotation=v(3)),
    "flag-cut_short": edited(cut_short=v(2)),
    "kv_heads": edited(kv_heads=v(2**32)),
    "name_empty": lambda d: bare(d, b""),
    "codec_tokens": lambda d: (d.use_model("llama"), d.session(codec=Codec.MODEL, more_bytes=4)),
    "codec_tokens-empty_list": lambda d: d.session(
        no_rows([shape(I32, 1)]),
        codec=Codec.TOKENS,
        listed=True,
        edits={"digest": digest(h128(b""))},
    ),
    "codec_model": lambda d: d.session(d.token_list(1), codec=Codec.MODEL, listed=True),
    "lossy_rows": lambda d: d.session(track(lossy(d))),
    "session_digest": edited(digest=digest(1)),
    "span_empty-rows": with_spans((1, 0), (2, 2)),
    "span_empty-place": with_spans((0, 1)),
    "span_sum": with_spans((2, 2), rows=1),
    "path_short": with_spans((2, 3)),
    "place_outside": with_spans((3, 2)),
    "chunk_size-unit": split_unit,
    "chunk_size-zero": lambda d: d.session(arrays=[(BYTES, [Chunk(0, 1), d.bytes_chunk(b"x")])]),
    "chunk_sum": lambda d: d.session(arrays=[(BYTES, [d.bytes_chunk(b"xy")])], array_size=1),
    "surprisals": lambda d: d.session(
        d.token_list(1, 2), listed=True, body={"surprisals": text(bytes(3))}
    ),
    "tokens_layout": lambda d: d.session(
        d.token_list(1, 2), codec=Codec.TOKENS, listed=True, tables=[(RecordTable(0, 0, 1, 0), b"")]
    ),
    "tokens_types": of_tokens(skeleton=vs(F32.id, 1, 0)),
    "feature_missing-tokens": of_tokens(skeleton=vs(F16.id, F8_E4M3.id, 0)),
    "limit_file": huge_file(2**46 + 1),
    "limit_file_by_default": huge_file(2**40 + 1),
    "limit_name": lambda d: bare(d, b"n" * 4097),
    "limit_label": edited(labels=counted([text(b"key") + text(b"x" * 4097)])),
    "limit_model_text-name": edited(model_name=text(b"x" * 4097)),
    "limit_model_text-settings": edited(settings=text(b"x" * 4097)),
    "limit_format": edited(format=text(b"x" * 33)),
    "limit_labels": edited(labels=counted(text(b"%03d" % n) + text(b"x") for n in range(257))),
    "limit_tokens": edited(tokens=v(2**24 + 2)),
    "limit_body": lambda d: d.session(more_bytes=32 * MIB - 3),
    "limit_chunk": lambda d: d.session(
        arrays=[(BYTES, [d.chunk(shape(BYTES, MIB + 1), 1, Recipe(ranges=ZEROS))])]
    ),
    "limit_pieces": many_pieces,
    "limit_segments": many_segments,
}
