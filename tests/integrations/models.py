"""Tiny models of transformers and mlx-lm, with random weights."""

# torch comes first, as mlx would load the system's older libstdc++.
import torch  # isort: skip
import importlib

import mlx.core as mx
import transformers

SHAPE = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
WINDOW = 48

# The threads of torch wait for one another after each tiny operation. On a busy machine, that makes
# training several times slower than with one.
torch.set_num_threads(1)


class Tokenizer:
    def decode(self, tokens):
        return "".join(map(chr, tokens))


def text(seed, count):
    return torch.randint(3, 200, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def torch_model(kind="llama", dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    settings = SHAPE | {"initializer_range": 0.08, "eos_token_id": None, "pad_token_id": 0}
    if kind == "gemma3_text":
        settings |= {
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        }
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def mlx_model(kind="llama", seed=0):
    mx.random.seed(seed)
    settings = SHAPE | {"model_type": kind, "rms_norm_eps": 1e-5, "sliding_window_pattern": 2}
    settings |= {"sliding_window": WINDOW} if kind == "gemma3_text" else {}
    settings |= {
        "state_size": 8,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 8,
    }
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    return module.Model(module.ModelArgs.from_dict(settings))
