"""What shrinking by the names of keys gets wrong, by model type. `...` leaves a key to its default."""

_HEAD = {"head_dim": 8}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_expand": 2}
_SHARED_KEYS = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_GEMMA3N = _SHARED_KEYS | {"activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]}
_DOTS3 = {"per_layer_config": {2: {"q_lora_rank": 8}}}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 64,
    "indexer_compress_ratio": 2,
}
_CODEC = {"num_filters": 2, "downsampling_ratios": [2], "depths": [1, 1]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}

SETTINGS = {
    "bailing_hybrid": {"expert_swiglu_limit_list": ..., "share_expert_swiglu_limit_list": ...},
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "logit_scale": 0.7,
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 1, 1]}},
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": _DOTS3,
    "dots3_note": {
        "text_config": _DOTS3,
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_out_dim": 32, "adapter_input_size": 32},
    },
    "emu3": {
        "vocabulary_map": {"<image>": 319},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1, 1], "latent_channels": 4},
    },
    "encoder-decoder": {"decoder": {"is_decoder": True, "add_cross_attention": True}},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4": {"text_config": _SHARED_KEYS | {"final_logit_softcapping": 3.0}},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "gemma4_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "helium": _HEAD,
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"layer_types": ..., "index_layers": ..., "kv_source_layers": ...},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {
        "vision_config": {
            "image_size": 28,
            "projector_input_dim": 32,
            "projector_output_dim": 32,
            "vision_output_dim": 32,
        }
    },
    "longcat_flash": _HEAD,
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 4},
    "rwkv": {"rescale_every": 2},
    "vibevoice_asr": {
        "acoustic_tokenizer_chunk_size": ...,
        "acoustic_tokenizer_encoder_config": _CODEC,
        "semantic_tokenizer_encoder_config": _CODEC,
    },
    "xlm": {"causal": True},
    "xlnet": {"d_head": 8, "attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "n_mamba_heads": 2,
        "attention_hidden_size": 64,
    },
}
