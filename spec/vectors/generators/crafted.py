"""Valid vectors that the writer would never make, but that every reader must decode."""

from collections.abc import Callable
from typing import Any, cast

from reference.blocks import Method
from reference.conventions import MIB, Place, h128
from reference.elements import BF16, BYTES, F16, F32, I32, Q4_1, Q5_0, Q8_0, STORABLE, TYPES
from reference.layouts import Arrangement, RecordTable
from reference.records import RecordKind
from reference.segments import Run
from reference.sessions import Codec, Span
from reference.slots import FP8_FEATURE, WIDE_FEATURE

from .coded_tokens import coded_session, token_code
from .container import index_key
from .dice import MILD, WILD, Recipe
from .draft import Draft, shape, track
from .notes import lost_notes, sound_notes
from .profiles import basis, predictor, profile_file, wide_basis
from .states import state_blocks, steps
from .wire import counted, sv, text, u, v, vs, zstd

EVERY_TYPE = [shape(kind, 32) for kind in TYPES if not kind.fp8]  # of version 1.0
NUMBERS = EVERY_TYPE[2:]
MILD_LOSSY = MILD | {0: (0, 12), 10: (0, 24), 11: (-40, 0), 12: (0, 8)}


def plain_blocks(d: Draft) -> None:
    d.session(track(d.segment(EVERY_TYPE, 3, Recipe(planes=4, ranges=WILD), Recipe(ranges=WILD))))
    paired = Recipe(Method.PAIRED, ranges=WILD)
    d.session(track(d.segment([shape(), shape(F16, 48)], 3, paired)), name=b"paired")


def predicted_blocks(d: Draft) -> None:
    shapes = [*EVERY_TYPE, shape(F16, 80), shape(BF16, 5)]
    copies = Recipe(Method.PREDICTED, given={11: u(8, 0, -128, 32, -128, -64)})
    d.session(track(d.segment(shapes, 5, copies)), name=b"mild")
    d.session(track(d.segment(shapes, 6, Recipe(Method.PREDICTED, ranges=WILD))), name=b"wild")
    far = Recipe(Method.PREDICTED, given={11: bytes(3) + u(8, -128) * 508})
    d.session(track(d.segment([shape()], 512, far)), name=b"far references")


def quick_blocks(d: Draft) -> None:
    """The fine grids have buckets that do not convert exactly. Some scales count as 0."""
    shapes = [shape(F16, 96), shape(BF16, 32), shape(Q8_0, 128)]
    given = {11: u(8, 0, -128, 8, -128, -8), 0: bytes(2), 1: u(8, 0x7C, 0)}
    d.session(track(d.segment(shapes, 7, Recipe(Method.QUICK, given=given))), name=b"mild")
    # The means are positive, or rounding would depend on bits that the dice leave out.
    fine = Recipe(Method.QUICK, ranges=MILD | {6: (0, 0), 7: (8, 40), 8: (-50, -40), 11: (0, 32)})
    d.session(track(d.segment(shapes, 3, fine)), name=b"fine")


def near_copies(d: Draft) -> None:
    shapes = [*EVERY_TYPE, shape(F16, 3)]
    for name, ranges, base in (
        (b"mild", MILD | {1: (0, 1), 8: (-90, -10)}, Recipe(Method.PREDICTED)),
        (b"wild", WILD, Recipe(ranges=WILD)),
    ):
        first = Recipe(Method.NEAR_COPY, 3, ranges, given={11: u(8, -128, 32, -64)})
        recipes = first, Recipe(Method.NEAR_COPY, ranges=ranges)
        copy = d.segment(shapes, 3, *recipes, base=d.segment(shapes, 4, base), base_row=1)
        d.session(track(copy), name=name)


def profiled_blocks(d: Draft) -> None:
    shapes = [shape(Q8_0, 64), shape(Q4_1, 128), shape(F16, 64)]
    profile = d.profile(
        predictor([32] * len(NUMBERS), d.chance, period=32, size=32, depth=1, most=32767),
        predictor([64, 128, 64], d.chance, period=64, size=16, depth=1),
    )
    mild, wild = Recipe(Method.PROFILED), Recipe(Method.PROFILED, ranges=WILD)
    for name, rows, recipes, rotated in (
        (b"mild", 6, [Recipe(Method.PREDICTED, 1), mild], False),
        (b"wild", 5, [wild], True),
    ):
        stored = d.segment(
            NUMBERS, rows, *recipes, profile=profile, position=2**32 - 3, rotated=rotated
        )
        d.session(track(stored), name=name)
    recipes = [Recipe(planes=1, ranges=MILD | {0: (0x20, 0x30)}), mild]
    stored = d.segment(shapes, 9, *recipes, profile=profile, predictor=1, position=7, rotated=True)
    d.session(track(stored), name=b"rotated")


def fp8_blocks(d: Draft) -> None:
    """Wild blocks have patterns with bits that are not stored, and predict from NaNs."""
    d.features = FP8_FEATURE
    shapes = [shape(kind, 32) for kind in TYPES if kind.fp8]
    profile = d.profile(predictor([32, 32], d.chance, period=32, size=32, depth=1, most=32767))
    odd_width = shape(shapes[0].type, 5)
    for name, ranges in (("mild", MILD | {8: (-50, 10)}), ("wild", WILD)):
        plain = d.segment(shapes, 6, Recipe(ranges=WILD))
        for method, planes, aids in (
            (Method.PREDICTED, [*shapes, odd_width], {}),
            (Method.NEAR_COPY, shapes, {"base": plain}),
            (Method.PROFILED, shapes, {"profile": profile, "position": 9, "rotated": True}),
        ):
            stored = d.segment(planes, 6, Recipe(method, ranges=ranges), **cast(Any, aids))
            d.session(track(stored), name=f"{name} {method.name.lower()}".encode())
    chunks = [d.chunk(shape(each.type, 128), 2, Recipe(Method.PREDICTED)) for each in shapes]
    arrays = [(each.type, [chunk]) for each, chunk in zip(shapes, chunks, strict=True)]
    d.session(name=b"arrays", arrays=arrays)


def lossy_blocks(d: Draft, quick: bool = False) -> None:
    widths = [32, 32, 32, 32]
    groups = [(2, 1), (3, 2), (1, 1), (2, 0)]
    profile = d.profile(
        basis(widths, d.chance, groups=groups, order=[2, 0, 3, 1], period=32, size=32),
        basis(widths, role=2, period=32, size=8, head=32, groups=[(8, 0)]),
        basis([32], d.chance, groups=[(2, 2)], head=32, period=32, size=4, most=32767),
    )
    lossy_sessions(d, profile, quick)


def wide_blocks(d: Draft, quick: bool = False) -> None:
    """The third matrix gives both places and joined tiles, and the last basis's weights wrap."""
    d.features, widths = WIDE_FEATURE, [32, 32, 32, 32]
    matrices = [(4, 3, 2), (3, 0, 0), (2, 2, 1), (2, 2, 1), (1, 1, 0)]
    profile = d.profile(
        wide_basis(widths, d.chance, matrices=matrices, order=[2, 0, 3, 1], period=32, size=32),
        wide_basis(widths, d.chance, role=4, period=32, size=8, head=32),
        wide_basis([32], d.chance, matrices=[(2, 2, 2)] * 3 + [(2, 1, 0)], scale=255, head=32),
    )
    lossy_sessions(d, profile, quick)


def lossy_sessions(d: Draft, profile: int, quick: bool) -> None:
    shapes = [shape(kind, 32) for kind in STORABLE]
    for name, recipe, rotated in (
        (b"mild", Recipe(2, ranges=MILD_LOSSY), False),
        (b"rotated", Recipe(1, ranges=MILD_LOSSY), True),
        (b"wild", Recipe(2, ranges={0: (0, 12)}), True),
    ):
        recipe.quick = quick
        first = d.segment(
            shapes, 7, recipe, profile=profile, position=5, rotated=rotated, lossy=True
        )
        refined = d.segment(
            shapes,
            3,
            recipe,
            parent=first.after(4),
            profile=profile,
            predictor=int(name == b"mild"),
            position=9,
            rotated=rotated,
            lossy=True,
            base=first,
            base_row=4,
        )
        d.session(track(refined, Span(refined.after(), 7)), name=name, codec=Codec.LOSSY)
    long = Recipe(1, quick=quick, ranges=MILD_LOSSY | {0: (1, 3)})
    stored = d.segment([shape(BF16, 32)], 40, long, profile=profile, predictor=2, lossy=True)
    d.session(track(stored), name=b"wrapping sums", codec=Codec.LOSSY)


def modelled_blocks(d: Draft) -> None:
    """The remembered rows have NaNs and huge values, and the first ones are not modelled."""
    d.use_model("llama")
    shapes = [shape(kind, 64) for kind in (F32, Q8_0, BF16, F16)]
    tokens = [1, 259, 0, 77, 78]
    first = d.segment(shapes, 2, Recipe(ranges=WILD))
    recipes = Recipe(Method.NEAR_COPY, 1, MILD | {1: (0, 1)}), Recipe(Method.NEAR_COPY)
    run = Run(2, 0, 0, tokens[2:])
    second = d.segment(
        shapes, 3, *recipes, parent=first.after(), position=2, run=run, earlier=first
    )
    rows = track(second, Span(second.after(), 5))
    d.session(d.token_list(*tokens), rows, codec=Codec.MODEL, listed=True)


def changing_rotation(d: Draft) -> None:
    """Remembered rows are transformed as the segment that attends to them says."""
    d.use_model("llama")
    shapes, recipe = [shape(Q8_0, 64)] * 4, Recipe(Method.NEAR_COPY, ranges=MILD | {1: (0, 1)})
    first = d.segment(shapes, 2, recipe, run=Run(2, 0, 0, [1, 2]))
    second = d.segment(
        shapes,
        1,
        recipe,
        parent=first.after(),
        position=2,
        rotated=True,
        run=Run(2, 0, 0, [3]),
        earlier=first,
    )
    rows = track(second, Span(second.after(), 3))
    d.session(d.token_list(1, 2, 3), rows, codec=Codec.MODEL, listed=True)


def odd_model(d: Draft) -> None:
    tokens = [259, 0, *(d.chance.randrange(260) for _ in range(34))]
    state, rest = token_code(d.use_model("odd"), tokens)
    coded_session(d, tokens, v(tokens[0]) + u(64, state) + rest)


def odd_layouts(d: Draft) -> None:
    shapes = [shape(F32, 3), shape(Q5_0, 64), shape(BYTES, 6), shape(I32, 2)]
    first = d.segment(shapes, 4)
    second = d.segment(shapes, 3, parent=first.after(2))
    rows = track(second, Span(second.after(2), 3), Span(first.after(), 1))
    transposed, spaced, dense, _ = rows.section.planes
    transposed.arrangement = Arrangement.TRANSPOSED
    spaced.arrangement, spaced.heads, spaced.stride = Arrangement.BY_HEAD, 2, 4 * 22 + 5
    dense.arrangement, dense.heads, dense.stride = Arrangement.BY_HEAD, 3, 4 * 2
    shuffled = rows.section._replace(runs=[range(3, 4), range(2), range(2, 3)], sliding=True)
    empty = track(first)._replace(spans=[])
    tables = [
        (RecordTable(0, 5000, 3, 2), v(2) + sv(1) + sv(-1) + sv(0) + v(4998) + sv(1) * 3),
        (RecordTable(0, 2, 16, 0), v(2) + sv(-(2**31)) * 16),
        (RecordTable(0, 0, 1, 0), b""),
    ]
    arrays = [
        (F16, [d.chunk(shape(F16, 128), 2, Recipe(Method.PREDICTED)), d.chunk(shape(F16, 3))]),
        (BF16, [d.chunk(shape(BF16, 48), 1, Recipe(Method.PREDICTED))]),
        (F32, [d.chunk(shape(F32, 128 * 513), 1, Recipe(ranges=dict.fromkeys(range(4), (1, 1))))]),
        (I32, [d.chunk(shape(I32, 128), 2, Recipe(ranges=dict.fromkeys(range(4), (0, 1))))]),
        (BYTES, [d.bytes_chunk(bytes(range(256)))]),
        (BYTES, []),
    ]
    d.session(
        d.token_list(5, -1, 2**31 - 1),
        rows._replace(section=shuffled),
        empty._replace(section=empty.section._replace(rows=0, runs=[])),
        listed=True,
        tables=tables,
        arrays=arrays,
    )


def odd_encodings(d: Draft) -> None:
    """A `v` that is longer than need be, and `packed` data in several zstd frames."""
    frames = zstd(bytes(100)) + u(32, 0x184D2A50, 1) + b"s" + zstd(bytes(100))
    recipe = Recipe(ranges={0: (0, 0)}, edits={"streams": v(200) + text(frames)})
    rows = track(d.segment([shape(BYTES, 100)], 2, recipe))
    d.session(rows, edits={"kv_heads": b"\x81" + b"\x80" * 8 + b"\0", "format": text(b"later")})


def at_the_bounds(d: Draft) -> None:
    """Each field is as large as it may be, where that takes little room."""
    labels = counted(text(bytes([n])) + text(b"") for n in range(256))
    edits = {"format": text(b"f" * 32), "kv_heads": v(2**32 - 1), "labels": labels}
    rows = track(d.segment(parent=Place(512, 1), edits={"anchors": v(4) + (v(1) + u(64, 1)) * 4}))
    d.session(rows._replace(section=rows.section._replace(first_position=2**31 - 1)), edits=edits)

    by_head = vs(BYTES.id, 3, 0, Arrangement.BY_HEAD, 3, 2**46 // 3, 2**32 - 1)
    wide = vs(0, 0, 0) + counted([by_head] + [vs(BYTES.id, MIB, 0, 0)] * 2047) + v(2**46) * 2048
    # Parts of no bytes lie nowhere, so the file is one gap.
    narrow = vs(0, 0, 0, 1, BYTES.id, 1, 0, 0, 2)
    layout = counted([wide + v(0)] + [narrow + v(0)] * 1023) + vs(0, 0)
    d.session(name=b"empty parts", more_bytes=4, body={"layout": layout})


def later_copy(d: Draft) -> None:
    """A good copy of a block replaces one that is damaged."""
    stored = d.segment()
    d.session(track(stored))
    d.commit()
    d.flip(8192 + 40)
    key = stored.segment.blocks[0].id
    d.append(RecordKind.BLOCK, key, d.payloads[RecordKind.BLOCK, key])


def older_slot(d: Draft) -> None:
    """As after a crash between the writes of the two slots."""
    d.session(track(d.segment()))
    d.commit()
    d.session(track(d.segment()), name=b"b")
    d.append(RecordKind.USE, h128(b"b"), vs(3) + sv(1_700_000_000))
    d.commit(slots=(4096,))


def unknown_table(d: Draft) -> None:
    d.session(track(d.segment()))
    d.index |= {index_key(15, key): b"from a later version" for key in (0, 1)}


CRAFTED: dict[str, Callable[[Draft], bytes | None]] = {
    "crafted_plain": plain_blocks,
    "crafted_predicted": predicted_blocks,
    "crafted_near_copies": near_copies,
    "crafted_profiled": profiled_blocks,
    "crafted_lossy": lossy_blocks,
    "crafted_modelled": modelled_blocks,
    "crafted_layouts": odd_layouts,
    "crafted_encodings": odd_encodings,
    "crafted_bounds": at_the_bounds,
    "crafted_rotation": changing_rotation,
    "crafted_odd_model": odd_model,
    "crafted_fp8": fp8_blocks,
    "crafted_wide": wide_blocks,
    "crafted_wide_profile_file": lambda d: profile_file(
        predictor([16, 16]), wide_basis([16, 16], d.chance, matrices=[(2, 1, 0)])
    ),
    "crafted_quick": quick_blocks,
    "crafted_quick_lossy": lambda d: lossy_blocks(d, quick=True),
    "crafted_quick_wide": lambda d: wide_blocks(d, quick=True),
    "crafted_states": state_blocks,
    "crafted_steps_profile_file": lambda d: profile_file(
        predictor([16]), basis([16]), steps((100, 4, 16), (8, 1, 16), (2**16, 128, 128))
    ),
    "crafted_notes": sound_notes,
    "crafted_lost_notes": lost_notes,
    "later_copy": later_copy,
    "older_slot": older_slot,
    "unknown_table": unknown_table,
    "crafted_profile_file": lambda d: profile_file(
        predictor([16, 16], d.chance), basis([16, 16], groups=[(2, 1)]), basis([16, 16], role=2)
    ),
}
