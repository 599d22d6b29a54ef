"""Saves and restores a transformers `DynamicCache`.

cache = kvtrie.transformers.restore(archive, model, input_ids)
output = model.generate(input_ids, cache=cache)
kvtrie.transformers.save(archive, "chat", model, output, cache)
"""

import dataclasses
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from . import _native, _torch_cache, _torch_check
from ._archive import Archive, Coding, NewSession, layers_of, row_of
from ._arrays import Array, Layer, TensorFile, as_numpy, as_tokens
from ._candidates import check_archive, runners_up
from ._errors import InvalidArgumentError, ModelMismatchError, UnsupportedError, optional
from ._model import native_of
from ._reports import Added, Prefix, Session
from ._row_agreement import SINK_ROWS
from ._token_check import MADE_UP_LABEL
from ._torch_identity import adapters_of, of_release_1_0
from ._torch_media import is_media, media_token_ids, position_offset, position_owner, prompt_of
from ._torch_probe import outline_of
from ._torch_restore import (
    CROSSED_LABEL,
    MEDIA_KEY,
    REST_KEY,
    Misfit,
    Request,
    cache_of,
    crossed_from,
    warn_of_other_identity,
)
from ._torch_restored import Origin, RestoredCache, origin_of
from ._transformers_training import train
from ._upkeep import whole

_torch = optional("torch", "kvtrie.transformers")
_transformers = optional("transformers", "kvtrie.transformers")

__all__ = ["inputs_for", "restore", "save", "save_batch", "train"]


def _parts_of(
    model: Any, cache: Any, is_lossy: bool = False
) -> tuple[dict[int, Layer], _torch_cache.Rest, int]:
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
    return rows, _torch_cache.rest_of(cache, outline.empty_cache(model), rows, is_lossy), length


def _seen(tokens: Any, length: int) -> Array:
    """`generate` gives one token more than the model has run."""
    if isinstance(tokens, Mapping) and "sequences" not in tokens:
        as_tokens(tokens)  # This says what to give instead.
    ids = as_numpy(getattr(tokens, "sequences", tokens))
    return ids[..., :length] if ids.ndim and ids.shape[-1] == length + 1 else ids


def _has_changed(model: Any, origin: Origin) -> bool:
    """Returns whether the model is no longer as it was when the cache was restored."""
    return origin.adapters not in (None, adapters_of(model)) or (
        origin.fingerprint not in (None, native_of(model).fingerprint)
    )


def _check_changed_model(
    model: Any, origin: Origin, layers: dict[int, Layer], ids: Array, mask: Array, wanted: Array
) -> None:
    """The change may have come before the run, or leave the rows as they are. A prefill tells."""
    outline, batch = outline_of(model), layers_of(layers)
    for row, kept in enumerate(mask):
        tokens = ids[row][kept].tolist()[: SINK_ROWS if origin.is_lossy else None]
        rows = {index: row_of(layer, row, kept) for index, layer in batch.items()}
        # States and the rows of media are not compared.
        can_tell = not outline.rest.attributes and wanted[row][kept].all()
        if not can_tell or not _torch_check.matches_prefill(model, outline, rows, tokens):
            raise ModelMismatchError(
                "the model's adapters, weights or settings are not those for which the cache was"
                " restored; restore, run and save under the same ones"
            )


def _check_source(
    model: Any,
    identity: Any,
    cache: Any,
    layers: dict[int, Layer],
    ids: Array,
    mask: Array,
    is_text: Array,
) -> None:
    """Refuses a cache that this model did not compute from the batch `ids`.

    `mask` is false at padding, and `is_text` from the first picture on.
    """
    origin, is_checked, wanted = origin_of(cache), False, mask & is_text
    is_loaded = isinstance(model, _torch.nn.Module)
    # With an identity, the caller has said whose rows they are.
    if is_loaded and not identity and _has_changed(model, origin):
        _check_changed_model(model, origin, layers, ids, mask, wanted)
    if is_loaded:
        # Restored rows may be lossy, and are known to be those of the restored tokens.
        restored = origin.tokens[: ids.shape[1]]
        wanted[:, : len(restored)] &= ids[:, : len(restored)] != restored
        is_checked = _torch_check.check_tokens(model, outline_of(model), layers.get(0), ids, wanted)
    if origin.is_reordered and len(ids) > 1 and not is_checked:
        raise InvalidArgumentError("the cache of a beam search cannot be saved")


def _labels_for(cache: Any, labels: Mapping[str, str] | None, is_made_up: bool) -> dict[str, str]:
    source = origin_of(cache).crossed_from
    ours = {} if source is None else {CROSSED_LABEL: source}
    return ours | dict(labels or {}) | ({MADE_UP_LABEL: "yes"} if is_made_up else {})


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
    made_up_tokens: bool = False,
    **coding: Unpack[Coding],
) -> Added:
    """Stores the cache of one sequence. `tokens` may be what `generate` returned.

    Here and below, `identity` stands for the model's own, such as its folder or a `Model.named`.
    `media` is what the processor returned for a prompt that has pictures, videos or sounds.
    `made_up_tokens` says that the model ran on embeddings, for which the tokens are only names.
    """
    check_archive(archive)
    rows, rest, length = _parts_of(model, cache, coding.get("codec") == "lossy")
    sequences = {len(layer.keys) for layer in rows.values()} or {
        len(state) for state in rest.states if state.ndim > 2
    }
    if sequences - {1}:
        raise InvalidArgumentError(
            f"the cache holds {max(sequences)} sequences; save_batch takes a batch, and the cache"
            " of a beam search cannot be saved"
        )
    ids, owner = as_tokens(_seen(tokens, length)), native_of(identity or model)
    if len(ids) != length:
        raise InvalidArgumentError(f"the cache holds {length} tokens, and {len(ids)} are given")
    is_loaded = isinstance(model, _torch.nn.Module)
    if media is not None and not is_loaded:
        raise InvalidArgumentError("media needs the loaded model; give its name as `identity`")
    prompt = prompt_of(model, ids, media) if is_loaded else None
    made_up_tokens = made_up_tokens or origin_of(cache).made_up_tokens
    is_text = np.arange(length) < (prompt.text if prompt and not made_up_tokens else 0)
    mask = np.ones((1, length), bool)
    _check_source(model, identity, cache, rows, ids[None], mask, is_text[None])
    metadata = {REST_KEY: json.dumps(rest.attributes)} if rest.attributes else {}
    if prompt and prompt.digest:
        ids, owner = prompt.keyed, _identity_for_media(owner, identity)
        metadata[MEDIA_KEY] = prompt.digest
    source = TensorFile(rows, rest.states, metadata)
    labels = _labels_for(cache, labels, made_up_tokens)
    new = NewSession(name, source, ids, labels, origin_of(cache).is_lossy)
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
    made_up_tokens: bool = False,
    **coding: Unpack[Coding],
) -> list[Added]:
    """Stores each sequence of a padded batch, in one commit. The mask may be the prompt's alone.

    Padding on the left must have taken no positions: `generate` sees to that, and a plain call of
    the model needs `position_ids`.
    """
    check_archive(archive)
    if hasattr(tokens, "beam_indices"):
        raise InvalidArgumentError("the cache of a beam search cannot be saved")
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
    made_up_tokens = made_up_tokens or origin_of(cache).made_up_tokens
    if mask.shape == ids.shape:  # add_batch refuses any other.
        media = media_token_ids(model.config) if isinstance(model, _torch.nn.Module) else ()
        is_text = (np.isin(ids, list(media)).cumsum(axis=1) == 0) & (not made_up_tokens)
        _check_source(model, identity, cache, layers, ids, mask != 0, is_text)
    return archive.add_batch(
        names,
        layers,
        tokens=ids,
        mask=mask,
        labels=[_labels_for(cache, one, made_up_tokens) for one in labels or [{}] * len(names)],
        continues_lossy=origin_of(cache).is_lossy,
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
    best = sorted(((p, one) for p, one in prefixes if p), key=lambda pair: -pair[0].tokens)
    yield from best
    outline = request.outline
    can_cut = not outline.rest.attributes and not any(
        map(_torch_cache.is_sliding, outline.sample.layers)
    )

    def may_fit(session: Session) -> bool:
        if MADE_UP_LABEL in session.labels and not request.made_up_tokens:
            return False
        return not (exact and CROSSED_LABEL in session.labels) and not _torch_check.rope_differs(
            request.model, session.tokens or 0, len(request.tokens), False
        )

    for prefix, one in best:
        for other in runners_up(archive, one, text, prefix, exact, may_fit, can_cut):
            archive.note_use(other.name)  # The archive counts only what it found itself.
            yield other, one


def _marked(cache: Any, origin: Origin) -> Any:
    cache._kvtrie = origin
    if type(cache) is _transformers.DynamicCache:
        cache.__class__ = RestoredCache
    return cache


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
    made_up_tokens: bool = False,
) -> Any:
    """A DynamicCache with the longest stored prefix of the tokens but the last. It may be empty.

    Only this model's sessions are searched. `exact` passes over lossy and crossed ones.
    With `whole_windows`, the cache keeps the rows that leave a sliding window, so that any prefix
    of it can be restored later. `beams` repeats the cache for that many sequences, as it does by
    itself for the beams or samples of one prompt in `generate`. With `made_up_tokens`, the tokens
    only name embeddings, so the rows are not compared with the model's, here or in `save`.
    """
    check_archive(archive)
    outline, ids = outline_of(model, may_be_shallow=True), as_tokens(tokens)
    if not whole(beams, "beams"):
        raise InvalidArgumentError("beams is 1 or more")
    prompt, owner = prompt_of(model, ids, media), native_of(identity or model)
    request = Request(archive, model, outline, ids.tolist(), prompt, whole_windows, made_up_tokens)
    origin = Origin(
        prompt_length=len(ids),
        adapters=adapters_of(model),
        fingerprint=None if identity else owner.fingerprint,
        made_up_tokens=made_up_tokens,
    )
    for found, its_owner in _candidates(request, owner, identity, exact):
        session = archive._find(found.name)
        if exact and CROSSED_LABEL in session.labels:
            continue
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
        if beams > 1:
            cache.reorder_cache(_torch.zeros(int(beams), dtype=_torch.long))
        origin = dataclasses.replace(
            origin,
            is_lossy=found.lossy,
            has_media=has_media,
            rope_deltas=offset,
            tokens=tuple(request.tokens[: found.tokens]),
            crossed_from=crossed_from(session),
        )
        return _marked(cache, origin)
    warn_of_other_identity(archive, owner, request.tokens[: prompt.text])
    return _marked(request.empty_cache(), origin)


def inputs_for(model: Any, cache: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments for `generate`: a processor's outputs, less the media that are cached.

    It also sets the offset of positions that models such as Qwen2-VL keep outside the cache. So
    call it right before `generate`, with the cache as `restore` returned it.
    """
    origin = origin_of(cache)
    if (module := position_owner(model)) is not None:
        module.rope_deltas = origin.rope_deltas
    return {k: v for k, v in inputs.items() if not (origin.has_media and is_media(k))}
