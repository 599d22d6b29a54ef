"""Write a Llama or GPT-2 checkpoint of Hugging Face as an f16 GGUF."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

Config = dict[str, Any]
Tensors = Iterator[tuple[str, torch.Tensor]]


def neighbour_pairs(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Transformers rotates channel i with i + d/2; llama.cpp's Llama rotates neighbours."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def describe_llama(out: gguf.GGUFWriter, config: Config, state: dict[str, Any]) -> Tensors:
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_tokenizer_pre("smollm")
    for name, weight in state.items():
        if name.endswith("q_proj.weight"):
            yield name, neighbour_pairs(weight, heads)
        elif name.endswith("k_proj.weight"):
            yield name, neighbour_pairs(weight, kv_heads)
        else:
            yield name, weight


def describe_gpt2(out: gguf.GGUFWriter, config: Config, state: dict[str, Any]) -> Tensors:
    out.add_block_count(config["n_layer"])
    out.add_context_length(config["n_ctx"])
    out.add_embedding_length(config["n_embd"])
    out.add_feed_forward_length(4 * config["n_embd"])
    out.add_head_count(config["n_head"])
    out.add_layer_norm_eps(config["layer_norm_epsilon"])
    out.add_tokenizer_pre("gpt-2")
    for name, weight in state.items():
        if name.endswith((".attn.bias", ".attn.masked_bias")):  # causal masks, not weights
            continue
        is_conv1d = name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))
        yield name, weight.T if is_conv1d else weight


def add_tokenizer(out: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    special = {entry["content"]: entry["id"] for entry in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.__getitem__)
    out.add_tokenizer_model("gpt2")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    out.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out, quiet=True)


def convert(folder: Path, name: str, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    architecture, describe, layers = {
        "llama": (gguf.MODEL_ARCH.LLAMA, describe_llama, "num_hidden_layers"),
        "gpt2": (gguf.MODEL_ARCH.GPT2, describe_gpt2, "n_layer"),
    }[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config[layers])
    out = gguf.GGUFWriter(target, config["model_type"])
    out.add_name(name)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for source, weight in describe(out, config, load_file(folder / "model.safetensors")):
        tensor = names.get_name(source, try_suffixes=(".weight", ".bias"))
        if tensor is None:
            raise ValueError(f"{name}: no GGUF name for the tensor {source}")
        wide = weight.ndim == 1 or tensor.startswith("position_embd")
        values = weight.float().contiguous().numpy()
        out.add_tensor(tensor, values.astype(np.float32 if wide else np.float16))
    add_tokenizer(out, folder)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
