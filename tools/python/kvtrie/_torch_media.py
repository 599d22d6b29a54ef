"""Pictures, videos and sounds in a transformers prompt.

Each is a run of one placeholder token, whatever it shows. So a session is stored with other ids in
those places, which come from a digest of the media, and lie above every vocabulary.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import as_numpy, bytes_of
from ._errors import InvalidArgumentError, UnsupportedError

_PLACEHOLDER = re.compile(r"(image|img|video|audio|speech|media)_(\w+_)?token_(id|index)")
# These inputs have an entry for each token, and grow with the conversation.
_OF_TOKENS = re.compile(r"input_ids|labels|(cross_)?attention_mask|position_ids|\w*token_type_ids")
_FIRST_KEY = 2**30


@dataclass(frozen=True)
class Prompt:
    keyed: NDArray[np.int32]  # the tokens under which it is stored
    text: int  # The rows of this many tokens at its start depend on no media.
    media_end: int  # Its media are all before this position.
    digest: str  # of the media, or empty if none were given


def media_token_ids(config: Any) -> set[int]:
    found = set()
    for name, value in vars(config).items():
        if isinstance(value, int) and _PLACEHOLDER.fullmatch(name):
            found.add(value)
        elif hasattr(value, "sub_configs"):
            found |= media_token_ids(value)
    return found


def is_media(name: str) -> bool:
    return not _OF_TOKENS.fullmatch(name)


def _described(value: Any, name: str) -> object:
    if isinstance(value, list | tuple):
        return [_described(item, name) for item in value]
    array = as_numpy(value)
    if array.dtype.hasobject:
        raise InvalidArgumentError(f"media[{name!r}] is a {type(value).__name__}, and no tensor")
    return str(array.dtype), array.shape, _native.digest(bytes_of(array))


def _digest_of(media: Any) -> str:
    if media is None:
        return ""
    if not isinstance(media, Mapping):
        raise InvalidArgumentError(
            f"media is the mapping that the processor returned, not a {type(media).__name__}"
        )
    if media.get("inputs_embeds") is not None:
        raise UnsupportedError("a prompt that is given as inputs_embeds cannot be found by tokens")
    names = sorted(name for name in media if is_media(name) and media[name] is not None)
    parts = [(name, _described(media[name], name)) for name in names]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else ""


def prompt_of(model: Any, tokens: NDArray[np.int32], media: Any) -> Prompt:
    places = np.flatnonzero(np.isin(tokens, list(media_token_ids(model.config))))
    digest = _digest_of(media)
    end = int(places[-1]) + 1 if places.size else 1
    # With cross-attention, or with no placeholder to go by, every row may depend on the media.
    crosses = getattr(model.config.get_text_config(decoder=True), "cross_attention_layers", None)
    if tokens.size and ((crosses and places.size) or (digest and not places.size)):
        places = np.union1d(places, [0])
    if not places.size:
        return Prompt(tokens, len(tokens), 0, "")
    keyed = tokens.copy()
    if digest:
        # The token that a key replaces is part of the key.
        for token in np.unique(tokens[places]):
            key = hashlib.sha256(f"{digest} {token}".encode()).digest()
            keyed[places[tokens[places] == token]] = _FIRST_KEY + int.from_bytes(key) % _FIRST_KEY
    return Prompt(keyed, int(places[0]), end, digest)


def position_owner(model: Any) -> Any:
    """Returns the module that remembers how far pictures have moved the positions, or None.

    Models such as Qwen2-VL keep that outside the cache, as `rope_deltas`.
    """
    return next((module for module in model.modules() if "rope_deltas" in vars(module)), None)


def position_offset(owner: Any, tokens: Any, media: Mapping[str, Any]) -> Any:
    """Returns the `rope_deltas` that a prefill of this prompt would have left."""
    inputs = {name: value for name, value in media.items() if name != "input_ids"}
    try:
        return owner.get_rope_index(media.get("input_ids", tokens), **inputs)[1]
    except Exception as error:
        raise InvalidArgumentError(
            f"the media do not give the prompt's positions ({error!r}); pass all of the"
            " processor's outputs"
        ) from error
