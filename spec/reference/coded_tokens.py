"""model.md, "Coded tokens"."""

from bisect import bisect_right
from itertools import accumulate

import numpy as np

from .arrays import integers
from .conventions import Cursor
from .forward import Network
from .operations import weights_of
from .rules import Rule, require


class TokenModel:
    """Gives the frequencies of the next token."""

    def __init__(self, network: Network) -> None:
        self.network = network
        empty = np.zeros((0, network.kv_heads * network.head), np.float32)
        self.keys, self.values = [empty] * network.layers, [empty] * network.layers

    def after(self, token: int) -> list[int]:
        x = self.network.embeddings[[token]]
        for layer in range(self.network.layers):
            q, k, v = self.network.begin_layer(layer, x, len(self.keys[layer]))
            self.keys[layer] = np.concatenate([self.keys[layer], k])
            self.values[layer] = np.concatenate([self.values[layer], v])
            x = self.network.end_layer(layer, x, q, self.keys[layer], self.values[layer])
        weights = weights_of(self.network.logits(x)[0])
        wholes: list[int] = integers(np.floor(weights * np.float32(2**30))).tolist()
        factor = (2**31 - len(wholes)) * 2**30 // (1 + sum(wholes))
        return [1 + whole * factor // 2**30 for whole in wholes]


def decode_tokens(network: Network, code: bytes, count: int) -> list[int]:
    cursor = Cursor(code)
    tokens = [cursor.at_most(network.vocabulary - 1, Rule.FIRST_TOKEN)]
    s = cursor.u(64)
    require(2**55 <= s < 2**63, Rule.TOKEN_STATE)
    model = TokenModel(network)
    while len(tokens) < count:
        frequencies = model.after(tokens[-1])
        starts = [0, *accumulate(frequencies)]
        slot = s % 2**31
        require(slot < starts[-1], Rule.TOKEN_SLOT)
        tokens.append(bisect_right(starts, slot) - 1)
        s = (s >> 31) * frequencies[tokens[-1]] + slot - starts[tokens[-1]]
        while s < 2**55:
            s = s << 8 | cursor.u(8)
    require(s == 2**55, Rule.TOKEN_STATE_FINAL)
    cursor.end()
    return tokens
