"""A tiny configuration for any model type, by the names that transformers' configurations commonly use."""

import dataclasses

SIZES = {
    ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"): 320,
    ("hidden_size", "n_embd", "n_embed", "d_model", "word_embed_proj_dim", "embedding_size"): 128,
    ("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "intermediate_size_mlp"): 128,
    ("dense_intermediate_size", "prefix_dense_intermediate_size"): 128,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"): 64,
    ("expert_ffn_hidden_size", "moe_shared_expert_intermediate_size", "share_expert_dim"): 64,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers"): 2,
    ("num_attention_heads", "n_head", "n_heads", "swa_num_attention_heads"): 4,
    ("num_key_value_heads", "num_kv_heads", "swa_num_key_value_heads"): 2,
    ("head_dim", "global_head_dim", "v_head_dim", "swa_head_dim", "hidden_size_per_layer_input"): 32,
    ("max_position_embeddings", "n_positions", "max_seq_len"): 256,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 4,
    ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"): 2,
    ("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"): 1,
    ("num_nextn_predict_layers", "num_kv_shared_layers", "num_mtp_layers"): 0,
    ("rotary_dim",): 16,
    ("mamba_n_heads", "mamba_num_heads", "num_heads"): 8,
    ("mamba_d_head", "mamba_head_dim"): 32,
    ("mamba_d_state", "ssm_state_size", "state_size", "mamba_chunk_size", "chunk_size"): 16,
    ("mamba_n_groups", "n_groups"): 1,
    ("linear_num_key_heads", "linear_num_value_heads"): 4,
    ("pad_token_id",): 0,
    ("bos_token_id",): 1,
    ("eos_token_id",): 2,
}
# The CPU's kernel for latent attention knows only DeepSeek's sizes.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"q_lora_rank": 64, "num_key_value_heads": 16, "num_attention_heads": 16}
HYBRID = ["linear_attention", "full_attention"]
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
# Sizes that depend on each other, and keys that published checkpoints have and only vLLM reads.
SPECIAL = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "axk1": {**ROUTING, "first_k_dense_replace": 0},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v3": ROUTING,
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": {"mamba_d_ssm": 256},
    "gemma4_text": {"enable_moe_block": True},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": {**ROUTING, "first_k_dense_replace": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True, "qk_norm": True},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "laguna": {"num_attention_heads_per_layer": [4, 4]},
    "lfm2": {"block_dim": 128, "conv_dim": 128, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"}
    | {"zero_expert_num": 2, "num_layers": 1},
    "mimo_v2_flash": {
        **ROUTING,
        **{"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "layernorm_epsilon": 1e-5},
        **{"swa_head_dim": 32, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4},
        **{"sliding_window_size": 128, "swa_v_head_dim": 32, "add_swa_attention_sink_bias": True},
    },
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"]},
    "olmo_hybrid": {"layer_types": HYBRID},
    "qwen3_next": {"layer_types": HYBRID},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "num_key_value_heads": 4},
}


def tiny_config(kind):
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[kind]
    if "text_config" in config_class.sub_configs:
        return tiny_config(config_class().text_config.model_type)
    fields = {field.name for field in dataclasses.fields(config_class)}
    values = {name: size for names, size in SIZES.items() for name in names if name in fields}
    if "kv_lora_rank" in fields:
        values.pop("head_dim", None)
        values |= {name: size for name, size in LATENT.items() if name in fields}
    return config_class(**values | SPECIAL.get(kind, {}))
