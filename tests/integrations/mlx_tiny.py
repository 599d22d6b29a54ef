"""Builds any language model of mlx-lm as a tiny one, with random weights."""

import copy
import importlib
import pkgutil
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_map

VOCABULARY = 128
WINDOW = 16
LAYERS = 4
WINDOWS = ["sliding_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": 10000.0}

# Models name the same thing in many ways, and ignore the names that they do not know.
_NAMES_BY_VALUE: list[tuple[Any, str]] = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input num_vocab embedding_size"),
    (64, "hidden_size d_model model_dim n_embd hidden_dim block_dim dim_model_base"),
    (64, "intermediate_size intermediate_size_mlp ffn_hidden_size ff_intermediate_size n_inner"),
    (64, "dense_intermediate_size mlp_hidden_size block_ff_dim mamba_d_ssm"),
    (32, "moe_intermediate_size moe_hidden_size expert_ffn_hidden_size share_expert_dim"),
    (32, "shared_expert_intermediate_size shared_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers num_transformer_layers"),
    (4, "num_attention_heads n_head n_heads num_heads swa_num_attention_heads"),
    (2, "num_key_value_heads n_kv_heads num_kv_heads num_attention_groups"),
    (2, "swa_num_key_value_heads index_n_heads o_groups linear_num_key_heads"),
    (16, "head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim kv_channels"),
    (16, "hidden_size_per_head index_head_dim query_pre_attn_scalar qk_nope_head_dim"),
    (8, "qk_rope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank time_step_rank"),
    (8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    (32, "linear_key_head_dim linear_value_head_dim state_size ssm_state_size mamba_d_state"),
    (16, "mamba_d_head mamba_head_dim block_multiple_of ffn_dim_divisor mamba_chunk_size"),
    (4, "linear_num_value_heads mamba_num_heads mamba_n_heads"),
    (4, "conv_kernel linear_conv_kernel_dim mamba_d_conv conv1d_width conv_L_cache"),
    (4, "num_experts n_routed_experts num_local_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k"),
    (1, "n_shared_experts num_shared_experts num_shared_expert n_group topk_group n_groups"),
    (1, "first_k_dense_replace num_dense_layers decoder_sparse_step moe_layer_freq"),
    (1, "interleave_moe_layer_step mamba_n_groups expert_layer_offset attn_layer_offset"),
    (2, "expert_layer_period attn_layer_period mamba_expand layer_group_size conv_window"),
    (2, "sliding_window_pattern full_attention_interval dense_attention_every_n_layers"),
    (WINDOW, "sliding_window sliding_window_size attention_window_size window_size"),
    (WINDOW, "attention_chunk_size loop_window_size index_topk"),
    (512, "max_position_embeddings n_positions n_ctx model_max_length block_size"),
    (1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps"),
    (1e-5, "post_norm_eps"),
    (10000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base"),
    (1.0, "routed_scaling_factor embedding_multiplier residual_multiplier logits_scaling"),
    (1.0, "scale_depth scale_emb output_multiplier block_ffn_dim_multiplier"),
    (0.5, "partial_rotary_factor rotary_pct attention_multiplier"),
    (30.0, "final_logit_softcapping logits_soft_cap gegelu_limit"),
    (True, "norm_topk_prob use_qk_norm qk_norm use_conv_bias use_expert_bias"),
    (False, "attention_bias mlp_bias use_bias conv_bias mamba_proj_bias mamba_conv_bias"),
    (False, "tie_word_embeddings use_qkv_bias block_auto_adjust_ff_dim"),
    (None, "rope_scaling"),
    ([], "mlp_only_layers"),
]
COMMON = {name: value for value, names in _NAMES_BY_VALUE for name in names.split()}

_SCALED = {"rope_parameters": ROPE | {"llama_4_scaling_beta": 0.1}}
_SCALED["rope_parameters"] |= {"original_max_position_embeddings": 8}
_BY_LAYER = {"layer_types": WINDOWS, "rope_parameters": dict.fromkeys(WINDOWS, ROPE)}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_DELTA = {"num_heads": 2, "head_dim": 32, "kda_layers": [1, 3], "short_conv_kernel_size": 4}
_LONGCAT = {"attention_method": "MLA", "zero_expert_type": "identity", "zero_expert_num": 1}
_LONGCAT |= {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "ngram_vocab_size_ratio": 2}
_GEMMA = {"layer_types": WINDOWS, "num_kv_shared_layers": 2, "partial_rotary_factor": 1.0}
_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
# These are the settings that only some models take.
OWN: dict[str, dict[str, Any]] = {
    "afm7": {"num_kv_reuse_layers": 1},
    "afmoe": {"layer_types": WINDOWS},
    "apertus": {"post_norm": False},
    "baichuan_m1": {"sliding_window_layers": [0, 2]},
    "bailing_hybrid": {"group_norm_size": 2},
    "bailing_moe_linear": {"group_norm_size": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": _YARN},
    "deepseek_v41": {
        "compress_ratios": (0, 2, 2, 1),
        "kv_source_layer_ids": (1, 3),
        "index_source_layer_ids": (1, 3),
        "head_dim": 32,
        "index_head_dim": 32,
    },
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"layer_types": WINDOWS, "is_moe_layer": [False, True] * 2},
    "gear": {"layer_types": ["conv_mixer", "full_attention", "sliding_attention", "conv_mixer"]},
    "gemma3n": _GEMMA
    | {"activation_sparsity_pattern": [0.0] * LAYERS, "altup_num_inputs": 2}
    | {"altup_coef_clip": 120.0, "altup_correct_scale": True, "altup_active_idx": 0},
    "gemma4": _GEMMA,
    "gemma4_text": _GEMMA,
    "glm_moe_dsa": _ROUTER | {"rope_parameters": ROPE},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan": {"use_mixed_mlp_moe": True, "use_cla": True, "cla_share_factor": 2}
    | {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
    "kimi_k3": {"linear_attn_config": _DELTA},
    "kimi_linear": {"linear_attn_config": _DELTA},
    "lfm2": _CONVOLUTIONS,
    "lfm2-vl": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0]},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT,
    "mamba2": {"time_step_limit": (0.0, 100.0)},
    "mellum": _BY_LAYER,
    "mimo_v2_flash": _ROUTER
    | {"hybrid_layer_pattern": [0, 1] * 2, "moe_layer_freq": [0, 1] * 2}
    | {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False},
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 8, "long_factor": 2.0}},
    "minimax_m3_vl": {"moe_layer_freq": [0, 1] * 2},
    "ministral3": _SCALED,
    "mistral4": _SCALED,
    "muse_spark": {"rope_parameters": ROPE, "layer_types": WINDOWS}
    | {"layer_rope_theta": [10000.0] * LAYERS, "num_shared_experts": 0},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}] * LAYERS
    },
    "nemotron_h": {"hybrid_override_pattern": list("M*-E")},
    "olmo_hybrid": {"linear_allow_neg_eigval": True},
    "openelm": {"num_query_heads": [4] * LAYERS, "num_kv_heads": [2] * LAYERS}
    | {"ffn_multipliers": [1.0] * LAYERS},
    "phi3small": {"vocab_size": 100352},  # It writes to the logits of fixed tokens.
    "plamo": {"n_shared_head": 2},
    "prism_hadamard_qwen35": {
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": [{"path": "lm_head", "block": 0, "embedding": False, "dtype": "float16"}],
        "hidden_size": 128,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "spark2_5": _BY_LAYER,
}


def model_types() -> list[str]:
    folder = Path(mlx_lm.models.__file__).parent
    names = [module.name for module in pkgutil.iter_modules([str(folder)])]
    return sorted(n for n in names if "\nclass Model(" in (folder / f"{n}.py").read_text())


def tiny_model(kind: str, seed: int = 0, **changes: Any) -> Any:
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    settings = COMMON | {"model_type": kind} | OWN.get(kind, {}) | changes
    settings["text_config"] = copy.deepcopy(settings)
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(settings)))

    # Many weights start as zeros, which would hide a wrong cache.
    def disturbed(weight: Any) -> Any:
        is_float = mx.issubdtype(weight.dtype, mx.floating)
        return weight + 0.05 * mx.random.normal(weight.shape, weight.dtype) if is_float else weight

    model.update(tree_map(disturbed, model.parameters()))
    mx.eval(model.parameters())
    model.eval()
    return model
