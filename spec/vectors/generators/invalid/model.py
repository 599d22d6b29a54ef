"""Breaches of model.md, and of what format.md asks of modelled sessions."""

from reference.blocks import Method
from reference.elements import F16, Q4_0, ElementType
from reference.segments import Run
from reference.sessions import Codec, Span

from ..coded_tokens import coded_session, token_code
from ..dice import MILD, Recipe
from ..draft import Draft, Stored, gguf, shape, track
from ..wire import digest, u, v
from .cases import ZEROS, Case, Cases

# Its rows are the model's own.
COPIES = Recipe(Method.NEAR_COPY, ranges=MILD | {8: (0, 0), 11: (-128, -128)})
TOKENS = [1, 40, 41, 42]


def modelled(
    d: Draft,
    *recipes: Recipe,
    layers: int = 2,
    token: int = 40,
    position: int = 0,
    kind: ElementType = F16,
    width: int = 32,
    planes: int = 4,
    model: str = "narrow",
) -> Stored:
    """By default its block is plain, so that only the checks need the model."""
    d.model_name, d.decoder.model = model, gguf(model)
    run = Run(layers, 0, 0, [1, token])
    recipes = recipes or (Recipe(ranges=ZEROS),)
    return d.segment([shape(kind, width)] * planes, 2, *recipes, position=position, run=run)


def hold(d: Draft, stored: Stored, *spans: Span, **edits: bytes) -> None:
    rows = track(stored, *spans)
    tokens = d.token_list(*TOKENS[: rows.section.rows])
    d.session(tokens, rows, codec=Codec.MODEL, listed=True, edits=edits)


def begins_inside(d: Draft) -> None:
    stored = modelled(d, COPIES)
    hold(d, stored, Span(stored.after(), 1))


def coded(
    tokens: list[int], final_state: int = 2**55, state: int | None = None, more: bytes = b""
) -> Case:
    def make(d: Draft) -> None:
        first_state, rest = token_code(d.use_model("narrow"), tokens, final_state)
        code = v(tokens[0]) + u(64, state or first_state) + rest + more
        coded_session(d, tokens, code)

    return make


CASES: Cases = {
    "model_other": lambda d: hold(
        d, modelled(d, COPIES), weights=digest(gguf("llama").fingerprint)
    ),
    "model_unsupported": lambda d: hold(d, modelled(d, width=64, model="yarn")),
    "modelled_rows": lambda d: d.session(track(modelled(d, COPIES))),
    "modelled_span": begins_inside,
    "modelled_position": lambda d: hold(d, modelled(d, COPIES, position=1)),
    "modelled_planes-width": lambda d: hold(d, modelled(d, width=64)),
    "modelled_planes-type": lambda d: hold(d, modelled(d, kind=Q4_0)),
    "modelled_planes-count": lambda d: hold(d, modelled(d, Recipe(planes=4), Recipe(), planes=6)),
    "modelled_token": lambda d: hold(d, modelled(d, token=260)),
    "run_layers-zero": lambda d: hold(d, modelled(d, layers=0)),
    "run_layers-more": lambda d: hold(d, modelled(d, layers=1025)),
    "run_token": lambda d: hold(d, modelled(d, token=2**31)),
    "run_blocks": lambda d: hold(d, modelled(d, layers=1)),
    "first_token": coded([260]),
    "token_state-low": coded([1], state=2**55 - 1),
    "token_state-high": coded([1], state=2**63),
    "token_slot": coded(TOKENS[:2], state=2**56 - 1),
    "token_state_final": coded(TOKENS, final_state=2**55 + 1),
    "structure_long-coded_tokens": coded(TOKENS, more=b"\0"),
}
