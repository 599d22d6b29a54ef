"""The K and V that other tokens would have had at each position, for the paper's predictor."""

import torch
from gguf import GGUFReader
from lossy_rivals.base import turned
from torch import Tensor
from workloads import Model

EPSILON_KEY = "llama.attention.layer_norm_rms_epsilon"


class Llama:
    """A model with f16 weights and a tied output, as SmolLM2 has."""

    def __init__(self, model: Model) -> None:
        reader = GGUFReader(model.path)
        self.model = model
        self.epsilon = float(reader.fields[EPSILON_KEY].contents())
        self.weights = {t.name: torch.from_numpy(t.data.astype("f4")) for t in reader.tensors}

    def normed(self, rows: Tensor, name: str) -> Tensor:
        return torch.rms_norm(rows, rows.shape[-1:], self.weights[f"{name}.weight"], self.epsilon)

    def times(self, rows: Tensor, name: str) -> Tensor:
        return rows @ self.weights[f"{name}.weight"].T

    def attend(self, queries: Tensor, own: list[Tensor], cached: list[Tensor]) -> Tensor:
        """Each token attends to itself, and to the cache before its position."""
        count, head = len(queries), self.model.head
        keys, values = (rows.view(count, -1, head).transpose(0, 1)[:, None] for rows in cached)
        key, value = (rows.view(count, -1, head).transpose(0, 1)[:, None] for rows in own)
        asked = queries.view(count, len(keys), -1, head).permute(1, 2, 0, 3) / head**0.5
        scores = asked @ keys.mT + torch.full((count, count), -torch.inf).triu()
        scores.diagonal(dim1=2, dim2=3).copy_((asked * key).sum(3))
        weights = scores.softmax(3)
        found = weights @ values + weights.diagonal(dim1=2, dim2=3)[..., None] * (value - values)
        return found.permute(2, 0, 1, 3).reshape(count, -1)

    def run(self, tokens: Tensor, planes: Tensor) -> tuple[Tensor, Tensor]:
        """The planes and the last state that each token gives, after the rows of `planes`."""
        state, layers = self.weights["token_embd.weight"][tokens], len(planes) // 2
        made = torch.empty_like(planes)
        for layer in range(layers):
            block = f"blk.{layer}."
            rows = self.normed(state, block + "attn_norm")
            queries, keys, values = (self.times(rows, f"{block}attn_{x}") for x in "qkv")
            queries, keys = (turned(x[None], self.model, 1)[0] for x in (queries, keys))
            made[layer], made[layers + layer] = keys, values
            found = self.attend(queries, [keys, values], [planes[layer], planes[layers + layer]])
            state = state + self.times(found, block + "attn_output")
            rows = self.normed(state, block + "ffn_norm")
            gates = torch.nn.functional.silu(self.times(rows, block + "ffn_gate"))
            state = state + self.times(
                gates * self.times(rows, block + "ffn_up"), block + "ffn_down"
            )
        return made, state

    def log_probabilities(self, state: Tensor) -> Tensor:
        """Of the token at each position. The first, which has none, is given the second's."""
        after = self.times(self.normed(state, "output_norm"), "token_embd").log_softmax(1)
        return torch.cat([after[:1], after[:-1]])
