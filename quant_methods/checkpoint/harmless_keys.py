"""The keys of quantization configs that a reader of weights can do without, from each writer's source.

They record how the weights were found, repeat what the tensors tell, list the modules left dense, choose a kernel, or
concern activations. Whatever lies inside one is harmless too. Spellings are the canonical ones of `Settings`.
"""

_BY_WRITER = {
    "several": """
        bits group_size sym zero_point desc_act format version backend provider ignore ignored_layers
        modules_to_not_convert kv_cache_scheme dequantize
    """,
    # `meta` is free for any tool's notes. The last line is what only the entries of `dynamic` hold.
    "GPTQModel": """
        meta lm_head pack_dtype activation block_size compress_statistics head_bits out_scales codebook tensor_storage
        calibration krot
        mse gptaq foem hessian fallback smooth smoother damp_auto_increment qlinear_kernel
    """,
    "AutoGPTQ": """
        damp_percent static_groups true_sequential model_name_or_path model_file_base_name is_marlin_format
        awq_gemm_checkpoint
    """,
    "transformers' GPTQ and AWQ": """
        tokenizer dataset act_group_aware model_seqlen block_name_to_quantize module_name_preceding_first_block
        batch_size pad_token_id max_input_length cache_block_outputs modules_in_block_to_quantize use_cuda_fp16
        use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse
    """,
    "transformers' FP8, and vendors'": """
        activation_scheme activation_scale_ub modules_to_convert scale_fmt fmt weight_per_tensor act_per_tensor
    """,
    "bitsandbytes": """
        load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
        bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
        llm_int8_skip_modules llm_int8_threshold
    """,
    "AutoRound": """
        autoround_version data_type packing_format act_bits act_data_type act_group_size act_sym act_dynamic amp
        enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters lr minmax_lr
        low_gpu_mem_usage nsamples seqlen scale_dtype super_bits super_group_size quant_block_list regex_config
        to_quant_block_names supported_types static_attention_dtype static_attention_granularity static_kv_dtype
        static_kv_granularity attention_input_activations model_free train_bs use_quant_input
    """,
    "compressed-tensors": """
        quantization_status global_compression_ratio run_compressed use_optimized_inference
    """,
    # What `quantization` holds is read as a config of its own.
    "ModelOpt": """
        producer exclude_modules pre_quant_scale kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version
        kv_cache_deployment_supported quantization
    """,
    "exllamav3": "vision_bits mtp_bits original_quantization_config",
}
HARMLESS_KEYS = frozenset(key for keys in _BY_WRITER.values() for key in keys.split())
