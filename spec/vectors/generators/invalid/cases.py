"""What the lists of invalid vectors share."""

from collections.abc import Callable

from reference.sessions import Codec

from ..dice import MILD, Recipe
from ..draft import Draft, Stored, shape, track
from ..profiles import basis
from ..wire import Fields

Case = Callable[[Draft], object]
Cases = dict[str, Case]
ZEROS = dict.fromkeys(range(14), (0, 0))
LOSSY = MILD | {0: (1, 1), 11: (-20, -20), 12: (0, 8)}


def bare(d: Draft, name: bytes = b"a", **edits: bytes) -> int:
    """The smallest session, which is all skeleton."""
    return d.session(name=name, more_bytes=4, edits=edits)


def hold(d: Draft, stored: Stored) -> int:
    """A session of that segment."""
    return d.session(track(stored), codec=Codec.LOSSY if stored.segment.lossy else Codec.EXACT)


def lossy(
    d: Draft, recipe: Recipe | None = None, base: Stored | None = None, edits: Fields | None = None
) -> Stored:
    profile = d.profile(basis([16]))
    recipe = recipe or Recipe(1, ranges=LOSSY)
    return d.segment([shape()], 2, recipe, profile=profile, lossy=True, base=base, edits=edits)
