"""Saves and restores a transformers `DynamicCache`.

cache = kvtrie.transformers.restore(archive, model, input_ids)
output = model.generate(input_ids, cache=cache)
kvtrie.transformers.save(archive, "chat", model, output, cache)
"""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from . import _native, _torch_cache
from ._archive import Archive, Coding, NewSession
from ._arrays import Array, Layer, TensorFile, as_numpy, as_tokens
from ._errors import InvalidArgumentError, UnsupportedError, optional
from ._model import native_of
from ._reports import Added, Prefix
from ._torch_identity import of_release_1_0
from ._torch_media import is_media, position_offset, position_owner, prompt_of
from ._torch_probe import outline_of
from ._torch_restore import MEDIA_KEY, REST_KEY, Misfit, Request, cache_of, warn_of_other_identity
from ._transformers_training import train
from ._upkeep import whole

_torch = optional("torch", "kvtrie.transformers")
_transformers = optional("transformers", "kvtrie.transformers")

__all__ = ["inputs_for", "restore", "save", "save_batch", "train"]


@dataclass(frozen=True)
class _Origin:
    """`restore` leaves this on a cache, as its attribute `_kvtrie`."""

    is_lossy: bool = False
    has_media: bool = False
    rope_deltas: Any = None


def _origin_of(cache: Any) -> _Origin:
    return getattr(cache, "_kvtrie", _Origin())


class _RestoredCache(_transformers.DynamicCache):  # type: ignore[name-defined,misc]
    """`generate` repeats a prompt for each beam, but not its cache. So this repeats itself."""

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *more: Any, **named: Any
    ) -> Any:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if _torch_cache.has_rows(layer) and len(self.layers[layer_idx].keys) == 1 < len(key_states):
            self.layers[layer_idx].batch_repeat_interleave(len(key_states))
        return super().update(key_states, value_states, layer_idx, *more, **named)


def _parts_of(model: Any, cache: Any) -> tuple[dict[int, Layer], _torch_cache.Rest, int]:
    """Returns a cache's rows, the rest of it, and the number of tokens that it has seen."""
    # A decoder that could attend to an encoder makes such a pair, even if there is none.
    if hasattr(cache, "self_attention_cache") and not cache.cross_attention_cache.get_seq_length():
        cache = cache.self_attention_cache
    _torch_cache.check_kind(cache)
    if (length := int(cache.get_seq_length())) == 0:
        raise InvalidArgumentError("the cache is empty; pass it to the model as its cache first")
    if not isinstance(model, _torch.nn.Module):
        # Only an identity was given, so the cache has to speak for itself.
        rows = _torch_cache.rows_of(cache, range(len(cache.layers)), length)
        kinds = {type(layer).__name__ for layer in cache.layers}
        if others := sorted(kinds - {"DynamicLayer", "DynamicSlidingWindowLayer"}):
            raise InvalidArgumentError(f"a cache with a {others[0]} needs the loaded model")
        return rows, _torch_cache.Rest(), length
    outline = outline_of(model)
    rows = _torch_cache.rows_of(cache, outline.rows, length)
    pairs = list(zip(cache.layers, outline.sample.layers, strict=False))
    if (
        len(rows) != len(outline.rows)
        or any(hasattr(a, "conv_states") != hasattr(b, "conv_states") for a, b in pairs)
        or any(map(_torch_cache.has_rows, cache.layers[len(pairs) :]))
    ):
        raise InvalidArgumentError(
            f"the cache has other layers than a {type(model).__name__} fills"
        )
    return rows, _torch_cache.rest_of(cache, outline.empty_cache(model), rows), length


def _seen(tokens: Any, length: int) -> Array:
    """`generate` gives one token more than the model has run."""
    ids = as_numpy(getattr(tokens, "sequences", tokens))
    return ids[..., :length] if ids.ndim and ids.shape[-1] == length + 1 else ids


def _identity_for_media(identity: _native.Model, given: Any) -> _native.Model:
    """An identity that is read from files takes no token outside its vocabulary, as keys are."""
    if not isinstance(given, str | os.PathLike) and not getattr(given, "_is_path", False):
        return identity
    return _native.Model.with_id(f"{identity.fingerprint} with media", identity.name)


def save(
    archive: Archive,
    name: str,
    model: Any,
    tokens: Any,
    cache: Any,
    *,
    labels: Mapping[str, str] | None = None,
    identity: Any = None,
    media: Mapping[str, Any] | None = None,
    **coding: Unpack[Coding],
) -> Added:
    """Stores the cache of one sequence. `tokens` may be what `generate` returned.

    Here and below, `identity` stands for the model's own, such as its folder or a `Model.named`.
    `media` is what the processor returned for a prompt that has pictures, videos or sounds.
    """
    rows, rest, length = _parts_of(model, cache)
    ids, owner = as_tokens(_seen(tokens, length)), native_of(identity or model)
    if len(ids) != length:
        raise InvalidArgumentError(f"the cache holds {length} tokens, and {len(ids)} are given")
    sequences = {len(layer.keys) for layer in rows.values()} or {
        len(state) for state in rest.states if state.ndim > 2
    }
    if sequences - {1}:
        raise InvalidArgumentError(
            f"the cache holds {max(sequences)} sequences; save_batch takes a batch, and the cache"
            " of a beam search cannot be saved"
        )
    metadata = {REST_KEY: json.dumps(rest.attributes)} if rest.attributes else {}
    if media is not None and (prompt := prompt_of(model, ids, media)).digest:
        ids, owner = prompt.keyed, _identity_for_media(owner, identity)
        metadata[MEDIA_KEY] = prompt.digest
    source = TensorFile(rows, rest.states, metadata)
    new = NewSession(name, source, ids, labels or {}, _origin_of(cache).is_lossy)
    return archive.add_many([new], model=owner, **coding)[0]


def save_batch(
    archive: Archive,
    names: Sequence[str],
    model: Any,
    tokens: Any,
    cache: Any,
    attention_mask: Any,
    *,
    labels: Sequence[Mapping[str, str]] | None = None,
    identity: Any = None,
    **coding: Unpack[Coding],
) -> list[Added]:
    """Stores each sequence of a padded batch, in one commit. The mask may be the prompt's alone.

    Padding on the left must have taken no positions: `generate` sees to that, and a plain call of
    the model needs `position_ids`.
    """
    layers, rest, length = _parts_of(model, cache)
    if rest.attributes:
        raise UnsupportedError(
            f"the cache of a {type(model).__name__} has states, which may have seen the padding;"
            " run and save each sequence alone"
        )
    ids, mask = _seen(tokens, length), as_numpy(attention_mask)
    if ids.ndim != 2 or ids.shape[1] != length:
        raise InvalidArgumentError(
            f"the cache holds {length} tokens, and the tokens have the shape {ids.shape}"
        )
    if mask.ndim != 2:
        raise InvalidArgumentError(f"the mask has the shape {mask.shape}, not batch x tokens")
    mask = np.pad(
        mask[:, :length], [(0, 0), (0, max(length - mask.shape[1], 0))], constant_values=1
    )
    return archive.add_batch(
        names,
        layers,
        tokens=ids,
        mask=mask,
        labels=labels,
        continues_lossy=_origin_of(cache).is_lossy,
        model=identity or model,
        **coding,
    )


def _candidates(
    request: Request, owner: _native.Model, identity: Any, exact: bool
) -> Iterator[tuple[Prefix, _native.Model]]:
    """Yields the stored prefixes that are worth a try, the longest first."""
    archive, prompt = request.archive, request.prompt
    if prompt.digest:
        keyed_owner = _identity_for_media(owner, identity)
        found = archive.longest_prefix(prompt.keyed[:-1], model=keyed_owner, exact=exact)
        # A model takes all of a prompt's media or none, so a prefix must not end among them.
        if found and found.tokens >= prompt.media_end:
            yield found, keyed_owner
    text = prompt.keyed[:-1][: prompt.text]
    former = None if identity else of_release_1_0(request.model)
    owners = [owner] if former is None else [owner, former]
    prefixes = [(archive.longest_prefix(text, model=one, exact=exact), one) for one in owners]
    yield from sorted(((p, one) for p, one in prefixes if p), key=lambda pair: -pair[0].tokens)


def restore(
    archive: Archive,
    model: Any,
    tokens: Any,
    *,
    exact: bool = False,
    identity: Any = None,
    media: Mapping[str, Any] | None = None,
    whole_windows: bool = False,
    beams: int = 1,
) -> Any:
    """A DynamicCache with the longest stored prefix of the tokens but the last. It may be empty.

    Only this model's sessions are searched. `exact` passes over lossy ones. With `whole_windows`,
    the cache keeps the rows that leave a sliding window, so that any prefix of it can be restored
    later. `beams` is the number of sequences that `generate` will run, which is needed only for a
    model with states.
    """
    outline, ids = outline_of(model), as_tokens(tokens)
    if not whole(beams, "beams"):
        raise InvalidArgumentError("beams is 1 or more")
    prompt, owner = prompt_of(model, ids, media), native_of(identity or model)
    request = Request(archive, model, outline, ids.tolist(), prompt, whole_windows)
    for found, its_owner in _candidates(request, owner, identity, exact):
        try:
            cache = cache_of(request, found, its_owner)
        except Misfit as why:
            warnings.warn(f"{found.name!r} is not restored: {why}", stacklevel=2)
            continue
        has_media, offset = found.tokens > prompt.text, None
        if (module := position_owner(model)) is not None:
            if media is not None and has_media:
                offset = position_offset(module, _torch.from_numpy(ids).long()[None], media)
            module.rope_deltas = offset
        cache._kvtrie = _Origin(found.lossy, has_media, offset)
        if type(cache) is _transformers.DynamicCache:
            cache.__class__ = _RestoredCache
        if beams > 1:
            cache.reorder_cache(_torch.zeros(int(beams), dtype=_torch.long))
        return cache
    warn_of_other_identity(archive, owner, request.tokens[: prompt.text])
    return request.empty_cache()


def inputs_for(model: Any, cache: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments for `generate`: a processor's outputs, less the media that are cached.

    It also sets the offset of positions that models such as Qwen2-VL keep outside the cache. So
    call it right before `generate`, with the cache as `restore` returned it.
    """
    origin = _origin_of(cache)
    if (module := position_owner(model)) is not None:
        module.rope_deltas = origin.rope_deltas
    return {k: v for k, v in inputs.items() if not (origin.has_media and is_media(k))}
