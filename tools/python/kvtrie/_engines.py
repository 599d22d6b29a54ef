"""How the rows that llama.cpp keeps for a model differ from those that transformers keeps.

V is the same in both. RoPE turns pairs of K's channels, and transformers pairs channel i with
i + half. For some architectures llama.cpp's converter reorders the weights so that neighbours are
paired instead. llama.cpp also saves the layers that see every token before the sliding windows.
"""

from typing import Any

import numpy as np

from ._arrays import Array
from ._errors import ModelMismatchError, UnsupportedError

# Both sets hold the `model_type` of transformers. They follow llama.cpp's converter, which calls
# `LlamaModel.permute` on the weights of K for the first set only.
REORDERED = {"llama", "mistral", "mixtral", "granite", "granitemoe", "smollm3", "arcee", "olmo"}
KEPT_IN_ORDER = {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"}
KEPT_IN_ORDER |= {"phi", "phi3", "olmo2", "olmo3", "olmoe", "seed_oss", "apertus", "stablelm"}
KEPT_IN_ORDER |= {"gpt2", "gpt_neox", "starcoder2", "cohere", "cohere2"}


def with_halves_paired(keys: Array) -> Array:
    """Moves each head's even channels to its first half, and the odd ones to its second."""
    return np.concatenate([keys[..., 0::2], keys[..., 1::2]], axis=-1)


def keys_for_transformers(model: Any, keys: Array) -> Array:
    """Returns one layer's K from a llama.cpp session in the channel order of the loaded model.

    `keys` are heads x tokens x channels. A model that mixes kinds of layers is refused, since the
    session's layers are then not in the model's order.
    """
    config = model.config
    kind = config.model_type
    if kind not in REORDERED | KEPT_IN_ORDER:
        raise UnsupportedError(
            f"how llama.cpp orders the channels of K is not known for a {kind} model;"
            " kvtrie.engines.to_transformers finds that out by running it"
        )
    if len(set(getattr(config, "layer_types", None) or ())) > 1:
        raise UnsupportedError(
            f"llama.cpp saves the layers of this {kind} model in another order;"
            " kvtrie.engines.to_transformers converts such a session"
        )
    channels = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if keys.shape[-1] != channels:
        raise ModelMismatchError(
            f"the session's heads have {keys.shape[-1]} channels, and the model's {channels}"
        )
    return with_halves_paired(keys) if kind in REORDERED else keys
