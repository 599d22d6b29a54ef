"""The sessions that a restore tries, as the best one by the index may not fit the live model."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._archive import Archive
from ._errors import InvalidArgumentError
from ._reports import Prefix, Session

# A search decodes at most this many sessions, since one that does not fit costs as much as a hit.
_MOST_TRIES = 8


def check_archive(archive: object) -> None:
    if not isinstance(archive, Archive):
        raise InvalidArgumentError(
            f"a {type(archive).__name__} is no archive; give what kvtrie.open returns"
        )


def common_length(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    count = min(len(a), len(b))
    return int(np.argmax(np.append(a[:count] != b[:count], True)))


def runners_up(
    archive: Archive,
    known: _native.Model,
    ids: NDArray[np.int32],
    best: Prefix,
    exact: bool,
    may_fit: Callable[[Session], bool],
    can_cut: bool = True,
) -> Iterator[Prefix]:
    """Yields the model's sessions other than the best one, the longest prefix first."""
    others = []
    for session in archive.inspect().sessions:
        lossy = session.codec == "lossy" or session.origin == "continued"
        if (
            session.name != best.name
            and session.model_fingerprint == known.fingerprint
            and session.format == "safetensors"
            and session.codec != "tokens"
            and session.origin != "shifted"
            and may_fit(session)
            and not (exact and lossy)
        ):
            count = common_length(archive.tokens(session.name), ids)
            # The index has found that no session can be cut to more tokens than the best one.
            # A lossy session is not cut, since only its last rows are fine enough to be the last.
            is_whole = count == session.tokens
            if 0 < count <= best.tokens and (is_whole or (can_cut and not lossy)):
                others.append((count, is_whole, Prefix(session.name, count, lossy)))
    # Not every cache can be cut, so the last try goes to the longest that needs no cutting.
    others.sort(key=lambda other: other[:2], reverse=True)
    uncut = [other for other in others[_MOST_TRIES - 2 :] if other[1]]
    yield from (found for _, _, found in others[: _MOST_TRIES - 2] + uncut[:1])
