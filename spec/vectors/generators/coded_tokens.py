"""Writes sessions of coded tokens."""

from itertools import accumulate

from reference.coded_tokens import TokenModel
from reference.conventions import h128
from reference.forward import Network
from reference.sessions import Codec

from .draft import Draft
from .wire import digest, u


def token_code(network: Network, tokens: list[int], final_state: int = 2**55) -> tuple[int, bytes]:
    """The first state, and the bytes."""
    model = TokenModel(network)
    tables = [model.after(token) for token in tokens[:-1]]
    s, out = final_state, []
    for token, frequencies in reversed(list(zip(tokens[1:], tables, strict=True))):
        frequency, start = frequencies[token], [0, *accumulate(frequencies)][token]
        while s >= frequency << 32:
            out.append(s & 255)
            s >>= 8
        s = (s // frequency << 31) + s % frequency + start
    return s, bytes(reversed(out))


def coded_session(d: Draft, tokens: list[int], code: bytes) -> None:
    rows = Draft("unstored").token_list(*tokens)
    edits = {"digest": digest(h128(u(32, *tokens)))}
    d.session(rows, codec=Codec.CODED_TOKENS, listed=True, code=code, edits=edits)
