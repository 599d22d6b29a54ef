"""Compares a restored mlx-lm cache with what the live model computes.

An identity covers weights and known settings. This catches the rest, such as a module that was
changed after loading, or an `identity=` that two different models were given.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _token_check
from ._arrays import Array
from ._errors import InvalidArgumentError
from ._mlx_cache import caches, first_rows, kind_of, mx, parts_of
from ._row_agreement import SINK_ROWS, row_errors

# The first tokens are run through all layers, and the last through the first layer only.
_FIRST_TOKENS = 32
_LAST_TOKENS = 4
# A row may be off by this share of its length. Batches of other sizes round differently, which
# moves deep rows of 16 bits by a few percent.
_TOLERANCE_OF_32_BITS = 0.005
_TOLERANCE_OF_16_BITS = 0.08
# Deep rows were computed from quantised ones, so they are off by more than their own rounding.
_ROUNDINGS = 3
_WITNESS_LOGITS = 64


def most_tokens(model: Any) -> float:
    """Returns the length beyond which a row depends on how long the prompt was."""
    limits = [np.inf]
    for module in model.modules():
        if "DynamicNTKScaling" in type(module).__name__:
            # InternLM3's module counts its heads as if they were tokens.
            is_internlm = type(module).__module__.endswith(".internlm3")
            heads = model.args.num_attention_heads if is_internlm else 0
            limits.append(module.max_position_embeddings - heads)
    return float(min(limits))


def _first_run(model: Any, tokens: Sequence[int]) -> tuple[Any, list[Any]]:
    """Returns some logits after the first tokens, and the cache. MLX computes only what is used."""
    cache = caches.make_prompt_cache(model)
    logits = model(mx.array([list(tokens[:_FIRST_TOKENS])]), cache=cache)
    return logits[0, :, :_WITNESS_LOGITS], cache


def witness(model: Any, tokens: Sequence[int], cache: list[Any]) -> dict[str, str]:
    """Returns metadata that shows how the model behaves, unless the cache's own rows do so."""
    if not tokens or all(first_rows(part) >= SINK_ROWS for part in parts_of(cache)):
        return {}
    logits = _first_run(model, tokens[:SINK_ROWS])[0]
    return {"kvtrie_logits": json.dumps(logits.astype(mx.float32).tolist())}


def check_source(model: Any, tokens: Sequence[int], cache: list[Any], shows_tokens: bool) -> None:
    """Refuses a cache that this model did not compute from these tokens, as far as that shows."""
    if len(cache) != len(usual := caches.make_prompt_cache(model)):
        raise InvalidArgumentError(f"the cache has {len(cache)} layers, and the model {len(usual)}")
    parts = list(parts_of(cache))
    offsets = [part.offset for part in parts if isinstance(getattr(part, "offset", None), int)]
    if not any(offsets) and all(getattr(part, "empty", lambda: True)() for part in parts):
        raise InvalidArgumentError("the cache is empty; pass it to the model as its cache first")
    if tokens and (held := max(offsets, default=0)) not in (0, len(tokens)):
        raise InvalidArgumentError(
            f"the cache holds {held} tokens, and {len(tokens)} are given;"
            " give just those that the model has run"
        )
    first = cache[0]
    is_plain = {kind_of(first), kind_of(usual[0])} <= {"KVCache", "RotatingKVCache"}
    if not shows_tokens or not is_plain or not tokens or first_rows(first) != len(tokens):
        return

    def values_of(some: list[int]) -> Array:
        new = caches.make_prompt_cache(model)
        model(mx.array([some]), cache=new)
        return np.array(new[0].values[0, :, : len(some)].astype(mx.float32))

    sample = list(dict.fromkeys(tokens))[:8]
    if len(sample) > 3 and _token_check.depends_only_on_token(values_of, sample):
        values = np.array(first.values[0, :, : len(tokens)].astype(mx.float32))
        if (wrong := _token_check.wrong_cells(values_of, np.array(tokens), values)).size:
            raise _token_check.refusal(int(wrong[0]))


def _error(stored: Any, live: Any) -> float:
    """Returns the relative error of the median row, as an expert's choice may flip for a few."""
    ours, theirs = (np.array(rows.astype(mx.float32)) for rows in (stored, live))
    if theirs.size == 0:
        return 0
    return float(np.median(row_errors(ours, theirs)))


def _tolerance(live: Any) -> float:
    return _TOLERANCE_OF_32_BITS if live.dtype == mx.float32 else _TOLERANCE_OF_16_BITS


def _has_rows_of(part: Any, live: Any, most: int) -> bool:
    """Compares the shapes and types of K and V, and up to `most` of their first rows."""
    count = min(first_rows(part), first_rows(live), most)
    for ours, theirs in ((part.keys, live.keys), (part.values, live.values)):
        if ours is None or theirs is None:
            return ours is theirs
        theirs, tolerance = theirs[..., :count, :], _tolerance(theirs)
        if kind_of(part) == "QuantizedKVCache":
            form = {"group_size": part.group_size, "bits": part.bits}
            ours = mx.dequantize(*(array[..., : max(count, 1), :] for array in ours), **form)
            if count != 0 and ours.shape == theirs.shape:
                rounded = mx.dequantize(*mx.quantize(theirs, **form), **form)
                tolerance = min(tolerance + _ROUNDINGS * _error(rounded, theirs), 1)
        ours = ours[..., :count, :]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        if not _error(ours, theirs) <= tolerance:
            return False
    return True


def _has_states_like(part: Any, live: Any) -> bool:
    """Compares the types and the batch, as other axes may grow with the tokens."""

    def forms(states: list[Any]) -> list[Any]:
        return [None if s is None else (s.shape[:1], s.ndim, s.dtype) for s in states]

    return forms(part.cache) == forms(live.cache)


def _has_last_rows(model: Any, tokens: Sequence[int], cache: list[Any]) -> bool:
    """Runs the last tokens again, since RoPE's scaling hardly shows at the first positions."""
    start = len(tokens) - _LAST_TOKENS
    if start < SINK_ROWS or kind_of(cache[0]) != "KVCache" or cache[0].keys is None:
        return True
    # The first layer's rows depend on no earlier row, so zeros will do for those.
    again = caches.make_prompt_cache(model)
    if any(kind_of(entry) != "KVCache" for entry in [*again, *cache]):
        return True
    for new, entry in zip(again, cache, strict=True):
        if entry.keys is not None:
            new.keys, new.values = (mx.zeros_like(r[:, :, :start]) for r in entry.state[:2])
            new.offset = start
    model(mx.array([list(tokens[start:])]), cache=again)
    ours, theirs = (c[0].keys[:, :, start : len(tokens)] for c in (cache, again))
    return _error(ours, theirs) <= _tolerance(theirs)


def is_own(
    model: Any, tokens: Sequence[int], cache: list[Any], metadata: dict[str, str], lossy: bool
) -> bool:
    """Returns whether the cache of these tokens seems to be what this model would compute."""
    if "kvtrie_logits" in metadata:
        logits = _first_run(model, tokens[:SINK_ROWS])[0]
        try:
            stored = mx.array(np.array(json.loads(metadata["kvtrie_logits"]), np.float32))
            stored = stored[: len(logits)]
        except (ValueError, TypeError, IndexError, OverflowError, RecursionError):
            return False
        if stored.shape != logits.shape or not _error(stored, logits) <= _tolerance(logits):
            return False
    live_cache = _first_run(model, tokens)[1]
    for part, live in zip(parts_of(cache), parts_of(live_cache), strict=True):
        if kind_of(part) == "ArraysCache" and not _has_states_like(part, live):
            return False
        most = SINK_ROWS if lossy else _FIRST_TOKENS
        if hasattr(part, "keys") and not _has_rows_of(part, live, most):
            return False
    return lossy or _has_last_rows(model, tokens, cache)
