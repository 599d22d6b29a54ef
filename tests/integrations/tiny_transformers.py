"""Builds any language model of transformers as a tiny random one, and prompts for it."""

import copy
import re
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 300
WINDOW = 12
LAYERS = 4
# Text is made of the ids below 200, and special tokens are numbered from here.
FIRST_SPECIAL = 250
VISION = ("llava", "qwen2_vl", "qwen2_5_vl", "mllama", "gemma3", "qwen3_5")

# The first pattern that matches a setting's name gives its largest value.
LIMITS = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 500,
    r"(num_hidden|n|num|decoder|encoder|num_decoder|num_encoder)_layers?": LAYERS,
    r"depth|num_blocks|n_(input|output|recurrent)_layers|(conf_num_hidden|num_global)_layers": 2,
    r"num_kv_shared_layers": 2,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group|n_groups": 1,
    r"(swa_)?num_(key_value|kv)_heads|num_query_groups|linear_num_key_heads": 4,
    r"mamba_(n|num)_heads": 8,
    # With fewer, an indexer's scores are often all 0, and the choice among those is arbitrary.
    r"index(er)?_(n|num)_heads": 32,
    r"\w*(n_head|heads)": 4,
    r"hidden_size_per_layer_input|\w+_rank|hc_lowrank|router_hidden_size": 16,
    r"qk_head_dim": 32,
    r"rotary_dim": 8,
    r"index(er)?_head_dim": 32,
    r"\w*(head_?dim|d_head|dim_head|head_size|d_kv|kv_channels|d_state|state_size)": 16,
    r"mamba_d_ssm": 128,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|d_ff|dff|dim_ff|d_inner|mlp_dim)": 64,
    r"\w*(hidden_size\w*|embed(ding)?_(dim|size))": 64,
    r"d_model|n_embd|emb_dim|lru_width|word_embed_proj_dim": 64,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts|num_experts_per_token": 2,
    r"\w*experts|zero_expert_num": 4,
    r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention": WINDOW,
    r"(mamba_)?chunk_size": 16,
    r"index_topk|indexer_budget": 16,
    r"adapter_(in_dim|out_dim|input_size)": 64,
}
HYBRID = ["linear_attention", "full_attention"] * 2
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
PIXELS = {"image_size": 16, "patch_size": 4}
# These are settings that depend on others, and those without which a model lacks its usual layers.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "bailing_hybrid": {"num_expert_group": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": MROPE | {"mrope_section": [3, 3, 2]}}
    },
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "kolibri1_1": {
        "index_layers": [1, 3],
        "index_compression": 4,
        "index_num_heads": 1,
        "index_num_local_tokens": 4,
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "blenderbot": {"encoder_layers": LAYERS},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "dory": {
        "n_input_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 4,
        "n_recurrent_layers": 2,
        "layer_types": None,
    },
    "falcon_h1": {"mamba_d_head": 16},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "ministral": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
    },
    "zamba2": {
        "mamba_headdim": 32,
        "hybrid_layer_ids": [1, 3],
        "kv_channels": 32,
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "gemma3n_text": WINDOWS,
    "gemma4_text": WINDOWS | {"num_kv_shared_layers": 2},
    "llava": {"vision_config": PIXELS, "image_seq_length": 16},
    "gemma3": {"vision_config": PIXELS, "mm_tokens_per_image": 4},
    "qwen2_vl": {"text_config": {"rope_parameters": MROPE}},
    "qwen2_5_vl": {"text_config": {"rope_parameters": MROPE}},
    "mllama": {
        "text_config": {"cross_attention_layers": [1, 3]},
        "vision_config": PIXELS | {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    },
}


def kinds() -> list[str]:
    """A kind that ends in "+picture" is the vision-language model, with a picture in its prompt."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return [*causal, *(f"{kind}+picture" for kind in VISION)]


def shortened(items: list[Any], count: int) -> list[Any]:
    """Returns `count` entries of a list with one for each layer, and keeps all its kinds."""
    distinct = [item for at, item in enumerate(items) if item not in items[:at]]
    if len(distinct) > count or all(item in items[:count] for item in distinct):
        return items[:count]
    return (distinct * count)[:count]


def shrunk(settings: dict[str, Any], specials: dict[int, int]) -> dict[str, Any]:
    layers = next((settings[k] for k in ("num_hidden_layers", "num_layers") if settings.get(k)), 0)
    small: dict[str, Any] = {}
    for name, value in settings.items():
        limit = next((v for k, v in LIMITS.items() if re.fullmatch(k, str(name))), None)
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and name != "id2label":
            value = shrunk(value, specials)
        elif type(value) is int and re.search(r"token_(id|index)$", str(name)) and value > 2:
            value = specials.setdefault(value, FIRST_SPECIAL + len(specials))
        elif name == "eos_token_id" and isinstance(value, list):
            value = 2
        elif type(value) is int and limit is not None:
            value = min(value, limit)
        elif isinstance(value, list) and len(value) == layers > LAYERS:
            value = shortened(value, LAYERS)
        small[name] = value
    if "is_decoder" in small:
        small["is_decoder"] = True
    return small


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(settings)
    for name, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(settings.get(name), dict)
        result[name] = merged(settings[name], value) if is_nested else copy.deepcopy(value)
    return result


def build(kind: str, **changes: Any) -> Any:
    name, _, picture = kind.partition("+")
    settings = shrunk(transformers.AutoConfig.for_model(name).to_dict(), {})
    if isinstance(text := settings.get("text_config"), dict):
        settings["text_config"] = merged(text, SPECIAL.get(text.get("model_type", ""), {}))
    settings = merged(merged(settings, SPECIAL.get(name, {})), changes)
    config = transformers.CONFIG_MAPPING[name].from_dict(settings)
    torch.manual_seed(0)
    auto = (
        transformers.AutoModelForImageTextToText if picture else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config, dtype=torch.float32).eval()
    # With the usual small weights and closed gates, the past would hardly reach the logits.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                weight += 0.08 * torch.randn_like(weight)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, bos_token_id=1)
    return model


def text(seed: int, count: int) -> list[int]:
    return torch.randint(3, 200, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def picture_tokens(model: Any) -> list[int]:
    config = model.config
    if hasattr(config, "vision_start_token_id"):
        return [config.vision_start_token_id, *[config.image_token_id] * 6]
    return [config.image_token_id] * {"llava": 16, "gemma3": 4, "mllama": 1}[config.model_type]


def inputs_of(model: Any, tokens: list[int], picture: int | None = None) -> dict[str, Any]:
    """Returns what a processor would, for a prompt with the random picture of that seed."""
    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if picture is None:
        return inputs
    config, random = model.config, torch.Generator().manual_seed(picture)
    is_picture = (ids == config.image_token_id).long()
    if hasattr(config, "vision_start_token_id"):
        width = 3 * config.vision_config.temporal_patch_size * config.vision_config.patch_size**2
        inputs["pixel_values"] = torch.randn(24, width, generator=random)
        return inputs | {
            "image_grid_thw": torch.tensor([[1, 4, 6]]),
            "mm_token_type_ids": is_picture,
        }
    if config.model_type == "mllama":
        return inputs | {
            "pixel_values": torch.randn(1, 1, 4, 3, 16, 16, generator=random),
            "aspect_ratio_ids": torch.tensor([[6]]),
            "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
            "cross_attention_mask": is_picture.cumsum(1)[..., None, None].repeat(1, 1, 1, 4),
        }
    inputs["pixel_values"] = torch.randn(1, 3, 16, 16, generator=random)
    return inputs | ({"token_type_ids": is_picture} if config.model_type == "gemma3" else {})
