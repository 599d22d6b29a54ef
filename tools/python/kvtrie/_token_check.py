"""Finds out whether a cache was computed from the tokens with which it is being saved.

In most models the first layer's V depends only on the token. So a run of the distinct tokens, which
ends at that layer, gives the row that each position must have.
"""

from collections.abc import Callable

import numpy as np

from ._arrays import Array
from ._errors import InvalidArgumentError
from ._row_agreement import row_errors

# This returns the first layer's V for some tokens, as f32 heads x tokens x channels.
ValuesOf = Callable[[list[int]], Array]

# A session has this label if its tokens only name its rows, which came from embeddings.
MADE_UP_LABEL = "made-up-tokens"
MADE_UP_MISFIT = "its tokens are made up, so it is restored only with made_up_tokens=True"

_TOKENS_PER_RUN = 256
# Rounding moves a row by about 0.01 of its size, and another token's row is about 1 away.
_TOLERANCE = 0.3
# Runs of one length round alike, so even a faint trace of the position or the context shows.
_SELF_TEST_TOLERANCE = 1e-4


def depends_only_on_token(values_of: ValuesOf, tokens: list[int]) -> bool:
    moved = np.roll(values_of(tokens[3:] + tokens[:3]), 3, axis=1)
    return moved.size > 0 and row_errors(moved, values_of(tokens)).max() <= _SELF_TEST_TOLERANCE


def wrong_cells(values_of: ValuesOf, tokens: Array, values: Array) -> Array:
    """Returns the indices of the tokens whose rows in `values` are not theirs."""
    distinct, which = np.unique(tokens, return_inverse=True)
    runs = np.array_split(distinct, -(-len(distinct) // _TOKENS_PER_RUN))
    truth = np.concatenate([values_of(run.tolist()) for run in runs], axis=1)
    if truth.shape[::2] != values.shape[::2]:
        return np.empty(0, int)
    return np.flatnonzero(row_errors(values, truth[:, which]) > _TOLERANCE)


def refusal(position: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"this model did not compute the cache from these tokens: they differ at {position}. Give"
        " the very tokens that it ran, or made_up_tokens=True if it ran on embeddings; the cache of"
        " a beam search cannot be saved"
    )
