"""model.md, "Models" and "A token". Arrays are tokens x channels."""

from functools import cache

import numpy as np

from .arrays import Floats, Integers, floats, integers
from .census import meet
from .frames import cosine_and_sine
from .gguf import Gguf, Value
from .operations import exp, half, norm, rope_step, sum_of_products, total_of, weights_of
from .rules import Rejected, Rule, require

ARCHITECTURES = ("llama", "smollm3", "qwen2", "qwen3")
NORMS = ("attn_norm", "ffn_norm")
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def positive(*values: Value) -> np.float32 | None:
    """The first that is there, and above 0. A setting comes as text."""
    try:
        numbers = [np.float32(value) for value in values if value is not None]
    except ValueError as error:
        raise Rejected(Rule.MODEL_UNSUPPORTED) from error
    return next((number for number in numbers if number > 0), None)


def supported(holds: bool) -> None:
    require(holds, Rule.MODEL_UNSUPPORTED)


class Network:
    def __init__(self, model: Gguf, settings_text: bytes) -> None:
        self.model = model
        self.architecture = str(model.metadata.get("general.architecture"))
        supported(self.architecture in ARCHITECTURES)
        meet("architecture", self.architecture)
        meet("settings", settings_text != b"")
        words = settings_text.decode(errors="replace").split()
        settings = dict(word.partition("=")[::2] for word in words)
        supported("lora" not in settings and not self.whole("expert_count"))

        self.layers = self.whole("block_count")
        self.width, self.hidden = self.whole("embedding_length"), self.whole("feed_forward_length")
        self.heads = self.whole("attention.head_count")
        self.kv_heads = self.whole("attention.head_count_kv") or self.heads
        supported(0 < self.layers <= 1024 and 0 < self.heads <= 1024)
        supported(self.heads % self.kv_heads == 0)
        self.head = self.whole("attention.key_length") or self.width // self.heads
        supported(all(0 < size <= 2**20 and size % 32 == 0 for size in (self.width, self.hidden)))
        supported(0 < self.head <= 1024 and self.head % 32 == 0)
        supported(self.whole("rope.dimension_count") in (0, self.head))
        self.epsilon = positive(self.key("attention.layer_norm_rms_epsilon")) or np.float32(0)
        self.read_rope(settings)

        supported(model.tensors.keys() <= self.tensor_names())
        supported("token_embd.weight" in model.tensors)
        self.vocabulary = model.tensors["token_embd.weight"].shape[0]
        supported(self.vocabulary <= 2**20)
        self.embeddings = model.tensor("token_embd.weight", self.vocabulary, self.width)
        self.matrix = cache(self.read_matrix)

    def key(self, name: str) -> Value:
        return self.model.metadata.get(f"{self.architecture}.{name}")

    def whole(self, name: str) -> int:
        value = self.key(name)
        return max(value, 0) if isinstance(value, int) else 0

    def tensor_names(self) -> set[str]:
        """All that the model may have."""
        norms = NORMS + (("attn_q_norm", "attn_k_norm") if self.architecture == "qwen3" else ())
        blocks = [f"blk.{layer}." for layer in range(self.layers)]
        matrices = [block + name for block in blocks for name in MATRICES]
        others = ["token_embd", "output_norm", "output", "rope_freqs"]
        others += [block + name for block in blocks for name in norms]
        return {f"{name}.weight" for name in matrices + others} | {f"{n}.bias" for n in matrices}

    def read_rope(self, settings: dict[str, str]) -> None:
        base = positive(settings.get("rope-freq-base"), self.key("rope.freq_base"))
        self.step = rope_step(base or np.float32(10_000), self.head)
        scaling = settings.get("rope-scaling") or self.key("rope.scaling.type")
        supported(scaling in (None, "none", "linear"))
        one = np.float32(1)
        factor = positive(self.key("rope.scaling.factor"), self.key("rope.scale_linear")) or one
        scale = positive(settings.get("rope-freq-scale")) or one / factor
        self.scale = one if scaling == "none" else scale
        self.factors = np.ones(self.head // 2, np.float32)
        if "rope_freqs.weight" in self.model.tensors:
            self.factors = self.model.tensor("rope_freqs.weight", self.head // 2)
        supported(bool(self.scale <= 16 and self.factors.min() >= 1 / 16))

    def read_matrix(self, name: str, outputs: int, inputs: int) -> Floats:
        return np.ascontiguousarray(half(self.model.tensor(f"{name}.weight", outputs, inputs)).T)

    def product(self, name: str, x: Floats, outputs: int) -> Floats:
        sums = sum_of_products(x, self.matrix(name, outputs, x.shape[-1]))
        if f"{name}.bias" in self.model.tensors:
            sums += self.model.tensor(f"{name}.bias", outputs)
        return sums

    def norm(self, name: str, x: Floats) -> Floats:
        return norm(x, self.model.tensor(f"{name}.weight", x.shape[-1]), self.epsilon)

    def turn(self, heads: Floats, positions: Integers) -> Floats:
        """Of tokens x heads x channels."""
        r = [floats(positions)]
        while len(r) < self.head // 2:
            r.append(r[-1] * self.step)
        angles = ((np.stack(r, -1) / self.factors) * self.scale).astype(np.float64)
        phase = integers(np.floor(angles * float.fromhex("0x1.45f306dc9c883p29")) % 2**32)
        c, s = cosine_and_sine(phase[:, None])
        if self.architecture in ("qwen2", "qwen3"):
            firsts, seconds = slice(0, self.head // 2), slice(self.head // 2, None)
        else:
            firsts, seconds = slice(0, None, 2), slice(1, None, 2)
        u, v = heads[..., firsts], heads[..., seconds]
        turned = np.empty_like(heads)
        turned[..., firsts], turned[..., seconds] = u * c - v * s, v * c + u * s
        return turned

    def begin_layer(self, layer: int, x: Floats, position: int) -> tuple[Floats, Floats, Floats]:
        """Step 1: q, k and v of the tokens from that position on."""
        prefix = f"blk.{layer}.attn"
        a = self.norm(f"{prefix}_norm", x)
        turned = []
        for name, count in (("q", self.heads), ("k", self.kv_heads)):
            heads = self.product(f"{prefix}_{name}", a, count * self.head)
            heads = heads.reshape(len(x), count, self.head)
            if self.architecture == "qwen3":
                heads = self.norm(f"{prefix}_{name}_norm", heads)
            if self.architecture != "smollm3" or layer % 4 != 3:
                heads = self.turn(heads, position + np.arange(len(x)))
            turned.append(heads.reshape(len(x), -1))
        return turned[0], turned[1], self.product(f"{prefix}_v", a, self.kv_heads * self.head)

    def attend(self, q: Floats, keys: Floats, values: Floats) -> Floats:
        """Step 3, for one token. The heads that share a head of K and V go together."""
        q = q * (np.float32(1) / np.sqrt(np.float32(self.head)))
        results = []
        for g, heads in enumerate(q.reshape(self.kv_heads, -1, self.head)):
            channels = slice(g * self.head, (g + 1) * self.head)
            weights = weights_of(sum_of_products(heads, keys[:, channels].T))
            results.append(sum_of_products(weights, values[:, channels]) / total_of(weights))
        return np.concatenate(results).ravel()

    def end_layer(self, layer: int, x: Floats, q: Floats, keys: Floats, values: Floats) -> Floats:
        """Steps 2 to 5. The last of the remembered rows are those of these tokens."""
        keys, values = half(keys), half(values)
        ends = range(len(keys) - len(x) + 1, len(keys) + 1)
        results = np.stack([self.attend(q[i], keys[:n], values[:n]) for i, n in enumerate(ends)])
        x = x + self.product(f"blk.{layer}.attn_output", results, self.width)
        b = self.norm(f"blk.{layer}.ffn_norm", x)
        g = self.product(f"blk.{layer}.ffn_gate", b, self.hidden)
        u = self.product(f"blk.{layer}.ffn_up", b, self.hidden)
        gated = (g / (np.float32(1) + exp(-g))) * u
        return x + self.product(f"blk.{layer}.ffn_down", gated, self.width)

    def logits(self, x: Floats) -> Floats:
        name = "output" if "output.weight" in self.model.tensors else "token_embd"
        meet("output", name)
        return self.product(name, self.norm("output_norm", x), self.vocabulary)
