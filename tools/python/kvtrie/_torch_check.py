"""Decides whether stored rows are those that the live model would compute for this prompt.

An identity cannot know of every setting. So each restore runs a few tokens through the first
layers, and compares. No such result is remembered, as a setting may change at any time.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from . import _token_check
from ._arrays import Array, Layer, StoredLayer, as_numpy
from ._rope import radians_in
from ._row_agreement import MOST_LOSSY_ANGLE, SINK_ROWS, rope_angle, row_errors
from ._torch_probe import Outline, is_precise, probe_tokens, run_until

_CHECKED_TOKENS = 16
_CHECKED_LAYERS = 3
_ANGLE_TOKENS = 32
# How far a row may be from the live one, as a share of its size. A run in bf16 gives
# about 0.01, and q4_0 about 0.1. Unrelated rows give 1.4.
_EXACT_TOLERANCE = 0.05
_QUANTISED_TOLERANCE = 0.25
# A whole cache is compared with a prefill in runs of this many tokens. Rounding moves the deepest
# rows of SmolLM2 in bf16 by an RMS of about 0.02.
_PREFILL_TOKENS = 256
_PREFILL_TOLERANCE_32_BITS = 0.001
_PREFILL_TOLERANCE_FEWER_BITS = 0.04

_SelfTest = Callable[[Any, Outline], bool]
_verdicts: weakref.WeakKeyDictionary[Any, dict[_SelfTest, bool]] = weakref.WeakKeyDictionary()


def rope_limits(model: Any) -> Iterator[tuple[str, int]]:
    """Yields each RoPE that changes with the length, and the most tokens for which it does not."""
    config = model.config.get_text_config(decoder=True)
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for rope in [given, *(value for value in given.values() if isinstance(value, dict))]:
        kind = str(rope.get("rope_type") or rope.get("type"))
        longest = getattr(config, "max_position_embeddings", 0)
        if kind == "longrope":
            original = getattr(config, "original_max_position_embeddings", longest)
            yield kind, rope.get("original_max_position_embeddings", original)
        elif "dynamic" in kind:
            # At the very limit, the model keeps the frequencies of any longer run before.
            yield kind, longest - 1


def rope_differs(model: Any, stored_tokens: int, prompt_tokens: int, is_lossy: bool) -> bool:
    """Returns whether a session of that length may be rotated otherwise than such a prompt is."""
    for kind, limit in rope_limits(model):
        if max(stored_tokens, prompt_tokens) <= limit:
            continue
        # A long session may have begun with the short factors, which only exact rows can show.
        if kind != "longrope" or min(stored_tokens, prompt_tokens) <= limit or is_lossy:
            return True
    return False


def _live_rows(
    model: Any, outline: Outline, tokens: Sequence[int], positions: Sequence[int], last_layer: int
) -> dict[int, tuple[Any, Any]]:
    return run_until(model, tokens, outline.empty_cache(model), last_layer, positions)


def _first_layer(
    model: Any, outline: Outline, tokens: Sequence[int], positions: Sequence[int] = ()
) -> list[Array]:
    return [as_numpy(t[0].float()) for t in _live_rows(model, outline, tokens, positions, 0)[0]]


def _first_values(model: Any, outline: Outline, tokens: Sequence[int]) -> Array:
    return _first_layer(model, outline, tokens)[1]


def _needs_no_context(model: Any, outline: Outline) -> bool:
    """Returns whether a row of the first layer depends only on its token and its position."""
    tokens, cells = probe_tokens(model), [1, 3, 7]
    whole = _first_layer(model, outline, tokens)
    apart = _first_layer(model, outline, [tokens[cell] for cell in cells], cells)
    tolerance = 1e-3 if model.dtype.itemsize >= 4 else _EXACT_TOLERANCE / 2
    return all(
        row_errors(ours, theirs[:, cells]).max() <= tolerance
        for ours, theirs in zip(apart, whole, strict=True)
    )


def _values_show_tokens(model: Any, outline: Outline) -> bool:
    values_of = partial(_first_values, model, outline)
    return _token_check.depends_only_on_token(values_of, probe_tokens(model))


def _passes(test: _SelfTest, model: Any, outline: Outline) -> bool:
    """These tests are of the architecture, so each is run once for a model."""
    verdicts = _verdicts.setdefault(model, {})
    if test not in verdicts:
        try:
            verdicts[test] = 0 in outline.rows and bool(test(model, outline))
        except Exception:
            verdicts[test] = False
    return verdicts[test]


def check_tokens(
    model: Any, outline: Outline, layer: Layer | None, tokens: Array, wanted: Array
) -> bool:
    """Raises unless the first layer has the rows of these tokens, wherever `wanted` is true.

    Both arrays are batch x tokens. Returns False if this model's rows cannot show that.
    """
    if layer is None or layer.values is None or not _passes(_values_show_tokens, model, outline):
        return False
    values = as_numpy(layer.values)
    first = tokens.shape[1] - values.shape[2]
    if len(values) != len(tokens) or first < 0:
        return False
    sequences, cells = np.nonzero(wanted[:, first:])
    if not cells.size:
        return True
    rows = values[sequences, :, cells].swapaxes(0, 1).astype(np.float32)
    values_of = partial(_first_values, model, outline)
    try:
        wrong = _token_check.wrong_cells(values_of, tokens[sequences, first + cells], rows)
    except (IndexError, RuntimeError):
        return False  # The model cannot run these tokens, so it will never restore them.
    if wrong.size:
        raise _token_check.refusal(first + int(cells[wrong[0]]))
    return True


def matches_prefill(
    model: Any, outline: Outline, layers: Mapping[int, Layer], tokens: Sequence[int]
) -> bool:
    """Returns whether a prefill of these first tokens gives one sequence's rows, in all layers."""
    limit = _PREFILL_TOLERANCE_32_BITS if is_precise(model) else _PREFILL_TOLERANCE_FEWER_BITS
    if any(
        layer.positions is not None and layer.positions[0] >= len(tokens)
        for layer in layers.values()
    ):
        return False  # A window has moved past all of these tokens.
    cache, errors = outline.empty_cache(model), []
    for start in range(0, len(tokens), _PREFILL_TOKENS):
        end = min(start + _PREFILL_TOKENS, len(tokens))
        try:
            live = run_until(model, tokens[start:end], cache, len(cache.layers))
        except (IndexError, RuntimeError):
            return False
        for index, layer in layers.items():
            first = 0 if layer.positions is None else int(layer.positions[0])
            if (count := end - max(start, first)) <= 0:
                continue
            for array, tensor in zip(layer, live[index], strict=True):
                if array is not None:
                    ours = array[:, end - first - count : end - first].astype(np.float32)
                    truth = as_numpy(tensor[0, :, -count:].float())
                    if ours.shape != truth.shape:
                        return False
                    errors.append(np.sqrt(np.mean(row_errors(ours, truth) ** 2)))
    return bool(errors and np.max(errors) <= limit)


def _errors(stored: StoredLayer, cells: list[int], live: Sequence[Array]) -> Iterator[Array]:
    """Yields, for K and for V, the error of each of those rows from the first live ones."""
    for array, truth in zip(stored, live, strict=True):
        if array is not None:
            yield row_errors(array[:, cells].astype(np.float32), truth[:, : len(cells)])


def difference_from_live(
    model: Any,
    outline: Outline,
    rows: Mapping[int, StoredLayer],
    prompt: Sequence[int],
    text: int,
    *,
    is_lossy: bool,
    is_coarse: bool,
) -> str | None:
    """Says how the rows differ from the model's, if they do. `text` tokens stand for no media."""
    whole = [index for index in outline.rows if rows[index].positions[0] == 0]
    found, angle = [0.0], 0.0
    # The last token makes a RoPE that changes with the length take that of the prompt.
    last = [len(prompt) - 1] if any(rope_limits(model)) else []
    if whole and text:
        layers = [index for index in whole if index < _CHECKED_LAYERS] or whole[:1]
        cells = list(range(min(text, SINK_ROWS if is_lossy else _CHECKED_TOKENS)))
        tokens = [prompt[cell] for cell in cells + last]
        live = _live_rows(model, outline, tokens, cells + last if last else (), layers[-1])
        for index in layers:
            truths = [as_numpy(tensor[0].float()) for tensor in live[index]]
            # A few rows may be far off where rounding chose another expert.
            found += [float(np.quantile(e, 0.7)) for e in _errors(rows[index], cells, truths)]
    first = int(rows[0].positions[0]) if 0 in rows else text
    if (count := text - first) > 0 and _passes(_needs_no_context, model, outline):
        # Another RoPE hardly shows at the first positions, so later rows are compared as well.
        is_rough = is_lossy or is_coarse
        spread = sorted({min(2**power, count) - 1 for power in range(32)})
        cells = list(range(count)[-_ANGLE_TOKENS:]) if is_rough else spread
        positions = [first + cell for cell in cells] + last
        truths = _first_layer(model, outline, [prompt[at] for at in positions], positions)
        if not is_rough:
            found += [float(errors.max()) for errors in _errors(rows[0], cells, truths)]
        elif count >= _ANGLE_TOKENS and (ropes := [len(rope) for rope in radians_in(model)]):
            pairs = min(truths[0].shape[-1] // 2, *ropes)
            angle = rope_angle(rows[0].keys[:, cells], truths[0][:, : len(cells)], pairs)
    if not (distance := np.max(found)) <= (_QUANTISED_TOLERANCE if is_coarse else _EXACT_TOLERANCE):
        return (
            f"its rows are {distance:.0%} away from those that the model computes now; a setting"
            " differs, or it was run at other positions, as padding without position_ids is"
        )
    if not angle <= MOST_LOSSY_ANGLE:
        return f"its last keys are turned {angle:.2f} radians from those that the model computes"
    return None
