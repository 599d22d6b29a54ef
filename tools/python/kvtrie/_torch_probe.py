"""Runs a transformers model on a few tokens, to learn what its cache is like.

That is done once for each loaded model. It also proves that the model goes on from a cache that was
taken apart and put together as it does with none. Any other model is refused.

Where the later layers only repeat the first ones, a restore makes do with a run of those. That may
accept a model and never refuses one, and `save` always runs all layers.
"""

import contextlib
import dataclasses
import inspect
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import _torch_cache
from ._errors import Error, InvalidArgumentError, UnsupportedError, optional
from ._torch_identity import unwrapped
from ._torch_layers import first_twins
from ._torch_media import media_token_ids, position_owner
from ._torch_tensors import devices_of

_torch = optional("torch", "kvtrie.transformers")
_transformers = optional("transformers", "kvtrie.transformers")

_PROBE_TOKENS = 8
_CACHED_TOKENS = 5
# How far the logits may move, as a share of their size. In 32 bits they move by about 1e-6. In 16
# bits it is about 0.01, and more where rounding chooses another expert.
_TOLERANCE_32_BITS = 0.005
_TOLERANCE_FEWER_BITS = 0.3
# A shallow probe runs at least this many layers whole, and compares the rows of the next. Its
# limits can be tight, as the whole probe follows if it fails.
_LEAST_DEPTH = 2
_SHALLOW_TOLERANCE_32_BITS = 1e-4
_SHALLOW_TOLERANCE_FEWER_BITS = 0.03
# A few tokens of text do not show these.
_KNOWN_FAULTS = {
    "moshi": "its cache has a sliding window, and its prefill has none",
    "paligemma": "the tokens of its prompt see those after them",
}
# These are stepwise (see Outline), which the wide tolerance of fewer bits might hide.
_KNOWN_STEPWISE = {"mamba", "falcon_mamba", "jamba", "zamba"}


@dataclass(frozen=True)
class Outline:
    """What a model's cache is like after some text."""

    kind: type | None  # the model's own class of cache, if it has one
    sample: Any  # such a cache
    rows: tuple[int, ...]  # the layers that have a row for each token
    rest: _torch_cache.Rest
    # The model goes on from a cache rightly only if it is given one token at a time. That is so for
    # Mamba, whose scan of several tokens begins with an empty state.
    is_stepwise: bool = False
    is_shallow: bool = False  # Only the first layers were run, and the sample repeats their rows.

    def empty_cache(self, model: Any) -> Any:
        return self.kind() if self.kind else _transformers.DynamicCache(config=model.config)


_outlines: weakref.WeakKeyDictionary[Any, tuple[object, Outline]] = weakref.WeakKeyDictionary()


class _Enough(Exception):
    """This ends a run once the layers that are wanted have their rows."""


def device_of(model: Any) -> Any:
    return _torch.device("cpu") if model.device.type == "meta" else model.device


def _innermost(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@contextlib.contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """A run inside this has no dropout, compiles nothing, and leaves the model as it was."""
    training = [module for module in model.modules() if module.training]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_torch.no_grad())
        if "torch._dynamo" in sys.modules and hasattr(_torch.compiler, "set_stance"):
            stack.enter_context(_torch.compiler.set_stance("force_eager"))
        for module in training:
            stack.callback(setattr, module, "training", True)
            module.training = False
        if (owner := position_owner(model)) is not None:
            stack.callback(setattr, owner, "rope_deltas", owner.rope_deltas)
            owner.rope_deltas = None
        yield


def run(model: Any, tokens: Sequence[int], cache: Any, positions: Sequence[int] = ()) -> Any:
    """Runs the tokens at those positions, or else at the next ones, as `generate` would."""
    model = unwrapped(model)
    known = inspect.signature(_innermost(model).forward).parameters
    keyword = next((k for k in ("cache", "cache_params") if k in known), "past_key_values")
    if not positions and "position_ids" in known:
        first = 0 if cache is None else int(cache.get_seq_length())
        positions = range(first, first + len(tokens))
    inputs = {"input_ids": tokens} | ({"position_ids": positions} if positions else {})
    tensors = {k: _torch.tensor([list(v)], device=device_of(model)) for k, v in inputs.items()}
    with _undisturbed(model):
        return model(**tensors, **{keyword: cache}, use_cache=True, return_dict=True)


def run_until(
    model: Any, tokens: Sequence[int], cache: Any, last_layer: int, positions: Sequence[int] = ()
) -> dict[int, tuple[Any, Any]]:
    """Returns the new K and V of each layer, from a run that ends when `last_layer` has them."""
    rows, update = {}, cache.update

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


def _takes_usual_cache(model: Any) -> bool:
    return bool(getattr(model, "_supports_default_dynamic_cache", lambda: True)())


def _own_kind(model: Any, tokens: Sequence[int]) -> type | None:
    if _takes_usual_cache(model):
        return None
    output = run(model, tokens, None)
    cache = next((output[k] for k in ("cache", "past_key_values") if k in output), None)
    if not isinstance(cache, _transformers.DynamicCache):
        raise UnsupportedError("it keeps its past in something other than a DynamicCache")
    return type(cache)


def _result_of(output: Any) -> Any:
    """A model without its head gives no logits."""
    return (output["logits"] if "logits" in output else output[0])[0].float()


def _check_settings(model: Any) -> None:
    if getattr(model.config, "is_encoder_decoder", False):
        raise UnsupportedError("its cache depends on an encoder's input")
    for adapter in getattr(model, "peft_config", {}).values():
        if getattr(adapter, "is_prompt_learning", False):
            raise UnsupportedError("its adapter puts virtual tokens before the prompt")
        if getattr(adapter, "alora_invocation_tokens", None):
            raise UnsupportedError("its adapter changes earlier rows when it is invoked")
    if why := _KNOWN_FAULTS.get(model.config.model_type):
        raise UnsupportedError(why)


def _rebuilt(model: Any, outline: Outline) -> Any:
    """Returns a copy of the sample, made as a restored cache is."""
    cache = outline.empty_cache(model)
    for index in outline.rows:
        layer = outline.sample.layers[index]
        _torch_cache.put_rows(cache, index, layer.keys, layer.values, _CACHED_TOKENS)
    rest = _torch_cache.Rest(outline.rest.attributes, [s.copy() for s in outline.rest.states])
    _torch_cache.put_rest(cache, rest, devices_of(model), device_of(model))
    return cache


def is_precise(model: Any) -> bool:
    """Returns whether the model computes in 32 bits or more."""
    return bool(
        model.dtype.itemsize >= 4
        and not _torch.is_autocast_enabled(device_of(model).type)
        and not getattr(model.config, "quantization_config", None)
    )


def _moved(found: Any, expected: Any) -> Any:
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def _agree(model: Any, found: Any, expected: Any) -> bool:
    moved = _moved(found, expected)
    if is_precise(model):
        return bool(moved.max() <= _TOLERANCE_32_BITS)
    return bool(moved.median() <= _TOLERANCE_FEWER_BITS)


def probe_tokens(model: Any) -> list[int]:
    taken = media_token_ids(model.config)
    vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None) or 256
    usable = [
        token for token in range(min(vocabulary, 1000) // 2, vocabulary)[:64] if token not in taken
    ]
    return [usable[i * 7 % len(usable)] for i in range(_PROBE_TOKENS)]


def _probe(model: Any) -> Outline:
    _check_settings(model)
    tokens = probe_tokens(model)
    blank = Outline(_own_kind(model, tokens), None, (), _torch_cache.Rest())
    sample, whole = blank.empty_cache(model), blank.empty_cache(model)
    _torch_cache.check_kind(sample)
    run(model, tokens[:_CACHED_TOKENS], sample)
    # This run comes in between, so that a state which is kept in the model itself shows.
    expected = _result_of(run(model, tokens, whole))[_CACHED_TOKENS:]
    if (seen := int(sample.get_seq_length())) != _CACHED_TOKENS:
        raise UnsupportedError(f"its cache counts {seen} tokens after {_CACHED_TOKENS}")
    indices = tuple(
        index
        for index, layer in enumerate(sample.layers)
        if _torch_cache.has_rows(layer)
        and layer.values.shape[:3] == layer.keys.shape[:3]
        and (_torch_cache.is_sliding(layer) or layer.keys.shape[2] == _CACHED_TOKENS)
    )
    rest = _torch_cache.rest_of(sample, blank.empty_cache(model), indices)
    outline = Outline(blank.kind, sample, indices, rest)
    later = tokens[_CACHED_TOKENS:]
    # Some models assert that they get one token at a time.
    with contextlib.suppress(AssertionError):
        if model.config.model_type not in _KNOWN_STEPWISE and _agree(
            model, _result_of(run(model, later, _rebuilt(model, outline))), expected
        ):
            return outline
    cache = _rebuilt(model, outline)
    if _agree(model, _torch.cat([_result_of(run(model, [t], cache)) for t in later]), expected):
        return dataclasses.replace(outline, is_stepwise=True)
    raise UnsupportedError("it goes on from a cache otherwise than it does with none")


def _shallow_probe(model: Any) -> Outline | None:
    """Returns what `_probe` would, if a run of the first layers shows that."""
    _check_settings(model)
    blank = Outline(None, None, (), _torch_cache.Rest())
    sample, tokens = blank.empty_cache(model), probe_tokens(model)
    twins = first_twins(_innermost(unwrapped(model)), sample) if _takes_usual_cache(model) else None
    if not twins or (depth := max(max(twins) + 1, _LEAST_DEPTH)) >= len(twins):
        return None
    first = run_until(model, tokens[:_CACHED_TOKENS], sample, depth)
    expected = run_until(model, tokens, blank.empty_cache(model), depth)
    indices = tuple(range(len(twins)))
    if (
        list(first) != list(range(depth + 1))
        or sample.get_seq_length() != _CACHED_TOKENS
        or any(
            rows.ndim != 4 or rows.shape[2] != _CACHED_TOKENS for p in first.values() for rows in p
        )
        or any(keys.shape[:3] != values.shape[:3] for keys, values in first.values())
        or _torch_cache.rest_of(sample, blank.empty_cache(model), indices).attributes
    ):
        return None
    for index in indices[depth:]:
        _torch_cache.put_rows(sample, index, *first[twins[index]], _CACHED_TOKENS)
    outline = dataclasses.replace(blank, sample=sample, rows=indices, is_shallow=True)
    found = run_until(model, tokens[_CACHED_TOKENS:], _rebuilt(model, outline), depth)
    limit = _SHALLOW_TOLERANCE_32_BITS if is_precise(model) else _SHALLOW_TOLERANCE_FEWER_BITS
    for before, after, whole in zip(first[depth], found[depth], expected[depth], strict=True):
        by_token = (
            r.transpose(1, 2).flatten(2).float() for r in (_torch.cat([before, after], 2), whole)
        )
        if not _moved(*by_token).max() <= limit:
            return None
    return outline


def _first_outline(model: Any, may_be_shallow: bool) -> Outline:
    # The whole probe says why a model fails.
    with contextlib.suppress(Exception):
        if may_be_shallow and (outline := _shallow_probe(model)):
            return outline
    return _probe(model)


def outline_of(model: Any, may_be_shallow: bool = False) -> Outline:
    """Raises UnsupportedError, with the model's class, if its caches cannot be restored."""
    if not isinstance(model, _torch.nn.Module) or not hasattr(model, "config"):
        raise InvalidArgumentError(f"a {type(model).__name__} is no transformers model")
    stamp = (model.dtype, _torch.is_autocast_enabled(device_of(model).type))
    known = _outlines.get(model)
    if known is None or known[0] != stamp or (known[1].is_shallow and not may_be_shallow):
        try:
            _outlines[model] = (stamp, _first_outline(model, may_be_shallow))
        except Exception as error:
            _outlines.pop(model, None)
            why = error if isinstance(error, Error) else f"it fails to run with a cache ({error!r})"
            name = type(_innermost(unwrapped(model))).__name__
            raise UnsupportedError(f"{name} is not supported: {why}") from error
    return _outlines[model][1]
