"""What some model types need beyond the shrinking of model_types.py. A dot leads into a nested setting."""

_TWO_KINDS = ["sliding_attention", "full_attention"]
_SECTIONS = {"rope_parameters.mrope_section": [4, 6, 6]}
_IMAGE_TOKENS = {"<image>": 255, "<|extra_200|>": 254, "IMGIMGAZ": 253, "<|visual token 000000|>": 252}
_GEMMA4 = {"global_head_dim": 64}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
_TINY_AUDIO = {"num_filters": 2, "depths": [1] * 7}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}

CHANGES = {
    "apertus1p5": {"image_token_offset": 0, "audio_token_offset": 256, "audio_config.codebook_size": 0},
    "blip-2": {"image_token_index": 255},
    "chameleon": {"vocabulary_map": _IMAGE_TOKENS},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [6, 6, 4]}}},
    "dbrx": {"attn_config.rope_theta": 10000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": _GEMMA4 | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 3, "n_recurrent_layers": 2},
    "emu3": {"vocabulary_map": _IMAGE_TOKENS},
    "ernie4_5_vl_moe_text": {"rope_parameters.mrope_section": [6, 6, 4], "moe_intermediate_size": [64, 32]},
    "esm": {"pad_token_id": 1, "mask_token_id": 4},
    "florence_vision": {"embed_dim": [32] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4, "depths": [1] * 4},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4v_moe_text": {"rope_parameters.mrope_section": [2, 3, 3]},
    "glm4v_text": _SECTIONS,
    "glm_ocr_text": _SECTIONS,
    "granite4_vision": {"downsample_rate": "1/1", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]},
    "hunyuan_vl_text": {"rope_parameters.mrope_section": [4, 4, 4, 4]},
    "instructblip": {"image_token_index": 255},
    "instructblipvideo": {"video_token_index": 255},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mistral4": {"head_dim": 64},
    "molmo2": {"adapter_config.vision_feature_layer": [1, 0]},
    "molmo3": {"adapter_config.vision_feature_layer": [1, 0]},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "paddleocr_vl_text": _SECTIONS,
    "pix2struct_vision_model": {"patch_embed_hidden_size": 768},
    "qwen2_5_omni_text": _SECTIONS,
    "qwen2_5_vl_text": _SECTIONS,
    "qwen2_vl_text": _SECTIONS,
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [8, 8], "max_position_embeddings": 64},
    "step3p5": {"sliding_window": 8},
    "vibevoice_acoustic_tokenizer_encoder": _TINY_AUDIO,
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 2], "kv_channels": 32},
}
