"""Makes a transformers cache of a stored session, if that session is right for the model."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native, _torch_cache, _torch_check
from ._archive import Archive
from ._arrays import StoredLayer
from ._engines import keys_for_transformers
from ._errors import CorruptError, ModelMismatchError, UnsupportedError, optional
from ._reports import Prefix, Session
from ._token_check import MADE_UP_LABEL, MADE_UP_MISFIT
from ._torch_media import Prompt
from ._torch_probe import Outline, device_of, run
from ._torch_tensors import devices_of, tensor_of

_torch = optional("torch", "kvtrie.transformers")

# These are keys of a session file's metadata.
REST_KEY = "transformers.attributes"
MEDIA_KEY = "transformers.media"
# A session has this label if another engine computed some of its rows.
CROSSED_LABEL = "crossed-from"

# Beyond this many single steps, a prefill of the whole prompt is likely to be quicker.
_MOST_STEPS = 256
# The search for another identity reads the tokens of this many sessions, and wants this many equal.
_SESSIONS_COMPARED = 16
_TOKENS_COMPARED = 16
_searched: weakref.WeakKeyDictionary[Archive, set[str]] = weakref.WeakKeyDictionary()


class Misfit(Exception):
    """A session has the prompt's tokens and the model's identity, and still cannot be used."""


@dataclass(frozen=True)
class Request:
    archive: Archive
    model: Any
    outline: Outline
    tokens: list[int]  # the whole prompt, with its placeholders
    prompt: Prompt
    whole_windows: bool
    made_up_tokens: bool

    def empty_cache(self) -> Any:
        cache = self.outline.empty_cache(self.model)
        for layer in cache.layers if self.whole_windows else ():
            is_window = type(layer).__name__ == "DynamicSlidingWindowLayer"
            if is_window and hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording()
        return cache


def crossed_from(session: Session) -> str | None:
    """Returns the name of the session in which another engine computed these rows, if one did."""
    return session.name if session.format in ("ggsq", "ggsn") else session.labels.get(CROSSED_LABEL)


def _check_shapes(request: Request, rows: dict[int, StoredLayer], length: int) -> None:
    if set(rows) != set(request.outline.rows):
        raise Misfit("it has other layers than the model")
    for index, stored in rows.items():
        layer = request.outline.sample.layers[index]
        for array, tensor in zip(stored, (layer.keys, layer.values), strict=True):
            wanted = tuple(tensor.shape[1::2]) if tensor.numel() else None
            if (None if array is None else array.shape[::2]) != wanted:
                raise Misfit(f"the rows of its layer {index} have another shape than the model's")
        is_window = _torch_cache.is_sliding(layer)
        needed = min(length, layer.sliding_window - 1) if is_window else length
        count = len(stored.positions)
        # This fails, for example, if a batch was padded on the right.
        if count < max(needed, 1) or not np.array_equal(
            stored.positions, np.arange(length - count, length)
        ):
            raise Misfit(f"its layer {index} lacks some of the rows that the model needs")


def _check_states(outline: Outline, rest: _torch_cache.Rest, cache: Any) -> None:
    for number, attributes in outline.rest.attributes.items():
        if not attributes.keys() <= rest.attributes.get(number, {}).keys():
            raise Misfit(f"it lacks the state of layer {number}")

    def shapes(layer: Any, name: str) -> object:
        states: Any = getattr(layer, name, None)
        listed = states.values() if isinstance(states, dict) else [states]
        return [(state.shape, state.dtype) for state in listed if _torch.is_tensor(state)]

    for index, (ours, theirs) in enumerate(zip(cache.layers, outline.sample.layers, strict=False)):
        if any(shapes(ours, n) != shapes(theirs, n) for n in ("conv_states", "recurrent_states")):
            raise Misfit(
                f"the state of its layer {index} has another shape or type than the model's"
            )


def _reorder_llama_cpp_keys(model: Any, rows: dict[int, StoredLayer], is_lossy: bool) -> None:
    """A GGUF may pair K's channels otherwise than the model does."""
    try:
        for layer in rows.values():
            layer.keys[...] = keys_for_transformers(model, layer.keys)
    except (UnsupportedError, ModelMismatchError) as error:
        # Where the order is not known, only exact rows can show that it is the model's.
        if is_lossy:
            raise Misfit(str(error)) from error


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Misfit(f"the model fails to run the prompt's tokens ({error!r})") from error


def cache_of(request: Request, found: Prefix, identity: _native.Model) -> Any:
    """Raises Misfit unless the cache is one that the model could have computed for the prompt."""
    archive, model, outline = request.archive, request.model, request.outline
    session = archive._find(found.name)
    if MADE_UP_LABEL in session.labels and not request.made_up_tokens:
        raise Misfit(MADE_UP_MISFIT)
    if _torch_check.rope_differs(model, session.tokens or 0, len(request.tokens), found.lossy):
        raise Misfit("the model's RoPE changes with the length, and may differ for this prompt")
    most_steps = 1 if request.made_up_tokens else _MOST_STEPS  # The last step is the caller's.
    if outline.is_stepwise and len(request.tokens) - found.tokens > most_steps:
        raise Misfit("the model would have to run the rest of the prompt token by token")
    tensors, metadata = archive._states(found.name, identity)
    if found.tokens > request.prompt.text and metadata.get(MEDIA_KEY) != request.prompt.digest:
        raise Misfit("it has other media")
    cache, devices, device = request.empty_cache(), devices_of(model), device_of(model)
    rows = archive.read(found.name, tokens=range(found.tokens), model=identity).layers
    _check_shapes(request, rows, found.tokens)
    if session.format in ("ggsq", "ggsn"):
        _reorder_llama_cpp_keys(model, rows, found.lossy)
    is_coarse = crossed_from(session) is not None or any(
        layer.keys.itemsize == 1 for layer in rows.values()
    )
    text = 0 if request.made_up_tokens else min(found.tokens, request.prompt.text)
    with _running():
        difference = _torch_check.difference_from_live(
            model, outline, rows, request.tokens, text, is_lossy=found.lossy, is_coarse=is_coarse
        )
    if difference:
        raise Misfit(difference)
    for index, stored in rows.items():
        like = outline.sample.layers[index]
        keys = tensor_of(stored.keys, devices.get(index, device)).to(like.keys.dtype)
        values = keys[..., :0] if stored.values is None else tensor_of(stored.values, keys.device)
        _torch_cache.put_rows(cache, index, keys, values.to(like.values.dtype), found.tokens)
    try:
        rest = _torch_cache.rest_in(metadata.get(REST_KEY, "{}"), tensors)
        _torch_cache.check_names(rest, outline.sample, outline.rows)
        _torch_cache.put_rest(cache, rest, devices, device)
    except ValueError as error:
        raise Misfit(str(error)) from error
    if rest.attributes and found.tokens != session.tokens:
        raise Misfit("its states cannot be cut back to an earlier token")
    _check_states(outline, rest, cache)
    for token in request.tokens[found.tokens : -1] if outline.is_stepwise else ():
        with _running():
            run(model, [token], cache)
    return cache


def warn_of_other_identity(archive: Archive, identity: _native.Model, tokens: list[int]) -> None:
    """Warns if this model has no session, and another's begins like the prompt.

    That lists the archive, so it is done once for each open archive and model.
    """
    done = _searched.setdefault(archive, set())
    if identity.fingerprint in done or len(tokens) < 2:
        return
    done.add(identity.fingerprint)
    try:
        sessions = [session for session in archive.list() if session.tokens]
    except CorruptError:
        return
    if any(session.model_fingerprint == identity.fingerprint for session in sessions):
        return
    sessions.sort(key=lambda session: session.model_name != identity.name)
    for session in sessions[:_SESSIONS_COMPARED]:
        count = min(len(tokens) - 1, session.tokens or 0, _TOKENS_COMPARED)
        try:
            stored = archive.tokens(session.name)
        except CorruptError:
            continue
        if stored[:count].tolist() == tokens[:count]:
            owner = f"{session.model_name!r} ({session.model_fingerprint[:16]})"
            warnings.warn(
                f"{session.name!r} begins like this prompt, but was saved by"
                f" {owner if session.model_fingerprint else 'an unrecorded model'}, and this model"
                f" is {identity.name!r} ({identity.fingerprint[:16]}); its weights, settings,"
                " adapters or `identity` differ, so nothing is restored",
                stacklevel=3,
            )
            return
