"""Decides whether stored rows are those that the live model would compute for this prompt.

An identity cannot know of every setting. So each restore runs a few tokens through the first
layers, and compares. Nothing is remembered, as such a setting may change at any time.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import _torch_cache
from ._arrays import StoredLayer
from ._errors import optional
from ._torch_probe import Outline, run
from ._torch_tensors import tensor_of

_torch = optional("torch", "kvtrie.transformers")

_CHECKED_TOKENS = 16
_CHECKED_LAYERS = 3
# How far a row may be from the live one, as a share of its size. A run in bf16 gives
# about 0.01, and q4_0 about 0.1. The lossy codec may leave nothing of a row that the model hardly
# reads, which gives 1. Unrelated rows give 1.4.
EXACT_TOLERANCE = 0.05
QUANTISED_TOLERANCE = 0.25
LOSSY_TOLERANCE = 1.2


class _Enough(Exception):
    """This ends a run once the layers that are compared have their rows."""


def _rope_limits(model: Any) -> Iterator[tuple[str, int]]:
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
    for kind, limit in _rope_limits(model):
        if max(stored_tokens, prompt_tokens) <= limit:
            continue
        # A long session may have begun with the short factors, which only exact rows can show.
        if kind != "longrope" or min(stored_tokens, prompt_tokens) <= limit or is_lossy:
            return True
    return False


def _live_rows(
    model: Any, outline: Outline, tokens: Sequence[int], positions: Sequence[int], last_layer: int
) -> dict[int, tuple[Any, Any]]:
    cache, rows = outline.empty_cache(model), {}
    update = cache.update

    def record(key_states: Any, value_states: Any, layer_idx: int, *more: Any, **named: Any) -> Any:
        rows[layer_idx] = (key_states, value_states)
        if layer_idx == last_layer:
            raise _Enough
        return update(key_states, value_states, layer_idx, *more, **named)

    cache.update = record
    try:
        run(model, tokens, cache, positions)
    except _Enough:
        return rows
    finally:
        del cache.update
    # Some models go to their cache's layers directly.
    filled = [(i, layer) for i, layer in enumerate(cache.layers) if _torch_cache.has_rows(layer)]
    return {i: (layer.keys, layer.values) for i, layer in filled} | rows


def _distances(stored: StoredLayer, cells: list[int], live: tuple[Any, Any]) -> Iterator[Any]:
    """Yields, for K and for V, the distance of each of those rows from the first live ones."""
    for array, tensor in zip(stored, live, strict=True):
        if array is not None:
            ours = tensor_of(array[:, cells], "cpu")[0].float()
            theirs = tensor[0, :, : len(cells)].float().cpu()
            yield (ours - theirs).norm(dim=(0, 2)) / theirs.norm(dim=(0, 2)).clamp(min=1e-30)


def distance_from_live(
    model: Any, outline: Outline, rows: Mapping[int, StoredLayer], prompt: Sequence[int], text: int
) -> float:
    """Returns how far the rows are from the model's. The first `text` tokens stand for no media."""
    whole = [index for index in outline.rows if rows[index].positions[0] == 0]
    varies = any(_rope_limits(model))
    found = [0.0]
    # The last token makes a RoPE that changes with the length take that of the prompt.
    last = [len(prompt) - 1] if varies else []
    if whole and text:
        layers = [index for index in whole if index < _CHECKED_LAYERS] or whole[:1]
        cells = list(range(min(text, _CHECKED_TOKENS)))
        tokens = [prompt[cell] for cell in cells] + [prompt[0] for _ in last]
        live = _live_rows(model, outline, tokens, cells + last if varies else (), layers[-1])
        for index in layers:
            # A few rows may be far off where rounding chose another expert.
            found += [d.quantile(0.7) for d in _distances(rows[index], cells, live[index])]
    if (varies or not whole) and 0 in rows and not outline.rest.states:
        # A row of the first layer depends only on its token and position, wherever it is.
        first = int(rows[0].positions[0])
        steps = [2**power - 1 for power in range(32)] + [text - 1 - first]
        cells = sorted({step for step in steps if 0 <= step < text - first})
        if cells:
            positions = [first + cell for cell in cells]
            tokens = [prompt[position] for position in positions] + [prompt[0] for _ in last]
            live = _live_rows(model, outline, tokens, positions + last, 0)
            found += [d.max() for d in _distances(rows[0], cells, live[0])]
    return float(_torch.tensor([float(distance) for distance in found]).max())
