"""Tiny random models of any type that transformers has, with inputs. Every weight affects the output.

model = FAMILIES["gpt_oss"].build()
wanted = FAMILIES["gpt_oss"].run(model)
"""

import dataclasses
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

CAUSAL, SEQ2SEQ, MASKED = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM"
IMAGE_TEXT, SPEECH = "AutoModelForImageTextToText", "AutoModelForSpeechSeq2Seq"
VOCABULARY, HIDDEN, HEAD = 256, 128, 32
IMAGE, VISION_START, VISION_END = 200, 201, 202
IDS = torch.tensor([[3, 17, 42, 5, 29, 8, 61, 11, 90, 23, 74, 36]])
MOST_PARAMETERS = 30_000_000

# The value for each field of a config whose name matches. The first match counts.
SIZES = {
    r"\w*vocab_size(_per_layer_input|_base)?|encoder_hash_byte_group_vocab": VOCABULARY,
    r"moe_intermediate_size|expert_ffn_hidden_size|\w*share\w*_(intermediate_size|dim)": 96,
    r"\w*intermediate_size(_mlp)?|\w*ffn_dim|d_ff|dff|dim_ff|d_inner|ffn_hidden_size|mlp_dim|feed_forward_size": 192,
    r"hidden_size_per_layer_input|\w*_rank|rotary_dim|qk_rope_head_dim|qk_nope_head_dim": HEAD,
    r"(mamba|ssm)_(d_state|state_size)|state_size|(mamba_)?chunk_size": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"qk_head_dim": 2 * HEAD,
    r"\w*head_dim|d_kv|d_head|dim_head|mamba_d_head|attention_head_size|kv_channels|query_pre_attn_scalar": HEAD,
    r"\w*hidden_size|d_model|n_embd|dim|\w*(embed|emb|embedding|hidden)_dim|embedding_size|word_embed_proj_dim": HIDDEN,
    r"lru_width|hidden_size_global|\w*output_dim|projection_dim|d_latents|pooler_output_size|input_size": HIDDEN,
    r"\w*num_key_value_heads|num_kv_heads|linear_num_key_heads|o_groups": 2,
    r"\w*heads|n_head": 4,
    r"\w*(n_routed|num|num_local)_experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"\w*num_hidden_layers|(num_|n_)?(encoder_|decoder_)?layers?|depth|num_blocks|\w+coder_layers": 2,
    r"sliding_window|local_attention": 8,
    r"max_position_embeddings|n_positions|max_seq_len|base_channels|codebook_size|entity_vocab_size": 256,
}
_UNSET = {"head_dim": HEAD, "num_key_value_heads": 2, "vocab_size": VOCABULARY}


def shrunk(model_type, **overrides):
    """The type's default config with small sizes, and one layer of each kind. `overrides` nest as configs do."""
    return CONFIG_MAPPING[model_type](**_small_values(CONFIG_MAPPING[model_type], overrides))


def _small_values(config_class, overrides, default=None):
    default = config_class() if default is None else default
    fields = [field.name for field in dataclasses.fields(config_class)]
    current = {name: vars(default).get(config_class.attribute_map.get(name, name)) for name in fields}
    values = {}
    for name, value in current.items():
        if name in config_class.sub_configs and (isinstance(value, PreTrainedConfig) or name in overrides):
            values[name] = _small_part(value, config_class.sub_configs[name], overrides.get(name, {}))
        elif type(value) is int and re.search(r"(token_id|token_index|_token|_idx?)$", name):
            if value >= VOCABULARY:  # special tokens keep apart from each other, and from the inputs
                values[name] = 210 + value % 40
        elif type(value) is int:
            size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
            values[name] = min(size, value) if size < HEAD else size
        elif isinstance(value, list) and name.endswith("token_id"):
            values[name] = 2
    values |= {name: size for name, size in _UNSET.items() if current.get(name, 0) is None}
    if "num_key_value_heads" in values and current.get("kv_lora_rank"):  # latent attention has no groups
        values["num_key_value_heads"] = 4
    if current.get("attention_multiplier") == 1:  # at Granite's default, attention is so sharp that it amplifies noise
        values["attention_multiplier"] = 0.2
    values |= _one_layer_of_each_kind(default, current)
    return values | {name: value for name, value in overrides.items() if not isinstance(values.get(name), dict)}


def _small_part(default, declared_class, overrides):
    if overrides is None:
        return None
    config_class = declared_class if default is None else type(default)
    if "model_type" in overrides:
        config_class, default = CONFIG_MAPPING[overrides["model_type"]], None
    return {"model_type": config_class.model_type} | _small_values(config_class, overrides, default)


def _one_layer_of_each_kind(default, current):
    depth = current.get("num_hidden_layers") or 0
    lists = {name: value for name, value in current.items() if isinstance(value, list) and len(value) == depth > 4}
    lists = {name: value for name, value in lists.items() if value != list(range(depth))}
    if not lists:
        return {}
    kinds = [repr([value[index] for value in lists.values()]) for index in range(depth)]
    layers = [kinds.index(kind) for kind in dict.fromkeys(kinds)][:5]
    layers = layers if len(layers) > 1 else [0, 1]
    return {"num_hidden_layers": len(layers)} | {name: [value[i] for i in layers] for name, value in lists.items()}


@torch.no_grad()
def randomize(model):
    """Matrices keep the size of their inputs. Norms, biases and the routers' buffers move off their defaults."""
    state = model.state_dict(keep_vars=True)
    for name, tensor in {id(tensor): (name, tensor) for name, tensor in state.items()}.values():
        if name.endswith("tid2eid"):  # DeepSeek-V4's experts for each token
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif not tensor.is_floating_point() or not tensor.isfinite().all() or name.endswith(("_var", "inv_freq")):
            continue
        elif tensor.ndim < 2 or "norm" in name.lower():
            tensor.add_(0.1 * torch.randn_like(tensor))
        else:
            is_convolution = tensor.ndim > 2 and name.endswith(".weight")
            tensor.normal_(std=(tensor[0].numel() if is_convolution else max(tensor.shape[-1], 64)) ** -0.5)
        if name.endswith("balancing_biases"):  # ZAYA sets the last one on every load
            tensor[-1] = -1
        if name.endswith(".q.weight"):  # T5 does not scale its attention scores
            tensor.mul_(HEAD**-0.5)
        if name.endswith("x_proj_weight"):  # Zamba's scan is cubic in its input, and would amplify rounding tenfold
            tensor.mul_(0.25)
    return model


def text_inputs(config):
    inputs = {"input_ids": IDS}
    return inputs | {"decoder_input_ids": IDS[:, :7]} if config.is_encoder_decoder else inputs


@dataclasses.dataclass(frozen=True)
class Tiny:
    model_type: str
    auto_name: str = CAUSAL
    overrides: dict = dataclasses.field(default_factory=dict)
    make_inputs: object = text_inputs

    @property
    def auto_class(self):
        return getattr(transformers, self.auto_name)

    def config(self):
        return shrunk(self.model_type, **self.overrides)

    def build(self, folder=None):
        """The float32 model, the same each time. It is saved in `folder`, if one is given."""
        with torch.device("meta"):
            count = self.auto_class.from_config(self.config()).num_parameters()
        assert count < MOST_PARAMETERS, f"{self.model_type} still has {count:,} parameters"
        torch.manual_seed(0)
        model = randomize(self.auto_class.from_config(self.config(), dtype=torch.float32).eval())
        if folder is not None:
            model.save_pretrained(folder)
        return model

    def inputs(self, model):
        """Keyword arguments for a call of the model, with an image or a sound if the family takes one."""
        inputs = self.make_inputs(model.config)
        return {name: value.to(model.dtype) if value.is_floating_point() else value for name, value in inputs.items()}

    @torch.no_grad()
    def run(self, model):
        with torch.random.fork_rng():  # a diffusion model starts from noise
            torch.manual_seed(0)
            return model(**self.inputs(model)).logits.float()


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _with_image(count, **tensors):
    """A prompt with `count` tokens for an image."""
    ids = torch.tensor([[3, 17, VISION_START, *[IMAGE] * count, VISION_END, 42, 5, 29, 8]])
    return {"input_ids": ids, **tensors}


def _qwen_image(config):
    inputs = _with_image(4, pixel_values=_noise(16, 3 * 2 * 4 * 4), image_grid_thw=torch.tensor([[1, 4, 4]]))
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == IMAGE).int()}


def _gemma3_image(config):
    inputs = _with_image(4, pixel_values=_noise(1, 3, 16, 16))
    return inputs | {"token_type_ids": (inputs["input_ids"] == IMAGE).int()}


def _gemma4_image(config):
    positions = torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1)[None]
    inputs = _with_image(4, pixel_values=_noise(1, 16, 3 * 4 * 4).sigmoid(), image_position_ids=positions)
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == IMAGE).int()}


def _llama4_image(config):
    return _with_image(4, pixel_values=_noise(1, 3, 16, 16))


def _mistral3_image(config):
    return _with_image(4, pixel_values=_noise(1, 3, 16, 16), image_sizes=torch.tensor([[16, 16]]))


def _pixels(config):
    return text_inputs(config) | {"pixel_values": _noise(1, 3, 16, 16)}


def _blip2_image(config):
    return _with_image(config.num_query_tokens, pixel_values=_noise(1, 3, 16, 16))


def _instructblip_image(config):
    return _blip2_image(config) | {"qformer_input_ids": IDS}


def _kosmos_image(config):
    slots = (torch.arange(IDS.shape[1]) < config.latent_query_num)[None]
    return _pixels(config) | {"image_embeds_position_mask": slots}


def _with_boxes(config):
    corners = _noise(1, IDS.shape[1], 2, 2).sigmoid().sort(dim=2).values
    return text_inputs(config) | {"bbox": corners.flatten(2)}


def _streamed_sound(config):
    frames = IDS.shape[1] * config.audio_length_per_tok
    return {"input_ids": IDS, "input_features": _noise(1, config.audio_config.num_mel_bins, frames)}


def _sound(config):
    return {"input_features": _noise(1, config.num_mel_bins, 32), "decoder_input_ids": IDS}


def _qwen_vision(model_type, text):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True} | text
    vision = {"patch_size": 4, "num_position_embeddings": 16}
    if "_vl" in model_type:
        vision["deepstack_visual_indexes"] = [0]
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
    parts = {"text_config": {"rope_parameters": rope}, "vision_config": vision}
    return Tiny(model_type, IMAGE_TEXT, parts | tokens, _qwen_image)


_QWEN3_5_ROPE = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
_QWEN3_VL_ROPE = {"mrope_section": [6, 5, 5]}
_SMALL_IMAGE = {"image_size": 16, "patch_size": 4}
_GEMMA4 = {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
_GEMMA4_SHARING = {
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"global_head_dim": 64, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
_GEMMA4_VISION = {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 8}
_LLAMA4_VISION = {"intermediate_size": 4 * HIDDEN, "projector_input_dim": HIDDEN, **_SMALL_IMAGE}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}

FAMILIES = {
    "qwen3_5_text": Tiny("qwen3_5_text"),
    "qwen3_5": _qwen_vision("qwen3_5", _QWEN3_5_ROPE),
    "qwen3_5_moe": _qwen_vision("qwen3_5_moe", _QWEN3_5_ROPE),
    "qwen3_next": Tiny("qwen3_next"),
    "qwen3_vl": _qwen_vision("qwen3_vl", _QWEN3_VL_ROPE),
    "qwen3_vl_moe": _qwen_vision("qwen3_vl_moe", _QWEN3_VL_ROPE),
    "gemma3": Tiny(
        "gemma3",
        IMAGE_TEXT,
        {"vision_config": _SMALL_IMAGE, "mm_tokens_per_image": 4, "image_token_index": IMAGE},
        _gemma3_image,
    ),
    "gemma4": Tiny("gemma4_text", CAUSAL, _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4_shared_kv": Tiny("gemma4_text", CAUSAL, _GEMMA4_SHARING),
    "gemma4_moe": Tiny(
        "gemma4",
        IMAGE_TEXT,
        {"text_config": _GEMMA4 | _GEMMA4_EXPERTS, "vision_config": _GEMMA4_VISION, "image_token_id": IMAGE},
        _gemma4_image,
    ),
    "gpt_oss": Tiny("gpt_oss"),
    "deepseek_v3": Tiny("deepseek_v3", CAUSAL, {"num_key_value_heads": 4}),
    "deepseek_v4": Tiny(
        "deepseek_v4",
        CAUSAL,
        {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    ),
    "glm4_moe": Tiny("glm4_moe", CAUSAL, {"head_dim": HEAD, "attention_bias": True, "use_qk_norm": True}),
    "llama4": Tiny(
        "llama4",
        IMAGE_TEXT,
        {"text_config": {"num_experts_per_tok": 2}, "vision_config": _LLAMA4_VISION, "image_token_index": IMAGE},
        _llama4_image,
    ),
    "mistral3": Tiny(
        "mistral3", IMAGE_TEXT, {"vision_config": _SMALL_IMAGE, "image_token_index": IMAGE}, _mistral3_image
    ),
    "granitemoehybrid": Tiny("granitemoehybrid", CAUSAL, {"layer_types": ["linear_attention", "full_attention"]}),
    "lfm2": Tiny("lfm2", CAUSAL, _CONVOLUTION | {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe": Tiny("lfm2_moe", CAUSAL, _CONVOLUTION),
    "nemotron_h": Tiny("nemotron_h"),
    "minimax_m2": Tiny("minimax_m2"),
    "olmo3": Tiny("olmo3"),
    "whisper": Tiny(
        "whisper",
        SPEECH,
        {"max_source_positions": 16, "max_target_positions": 64, "begin_suppress_tokens": None},
        _sound,
    ),
    "t5": Tiny("t5", SEQ2SEQ, {"decoder_start_token_id": 0}),
    "bert": Tiny("bert", MASKED),
    "modernbert": Tiny("modernbert", MASKED),
}


def _sections(*sizes, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes)}
    return {"text_config": {"rope_parameters": rope | more}}


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
_IMAGE_MAP = {"vocabulary_map": {"<image>": IMAGE, "<|extra_200|>": 201}}
_VQ = {"vq_config": {"base_channels": 32, "channel_multiplier": [1, 1], "latent_channels": 32}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
_COMPASS = {"rope_parameters": {"full_attention": _sections(6, 6, 4)["text_config"]["rope_parameters"]}}
_BLIP2 = {"vision_config": _SMALL_IMAGE, "image_token_index": IMAGE, "num_query_tokens": 4}
_DOTS3 = {"head_dim": 2 * HEAD, "per_layer_config": {}}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_SHARED_BLOCKS = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}

# What these types need besides `SIZES`.
OVERRIDES = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "paddleocr_vl"], _sections(4, 6, 6)),
    **dict.fromkeys(["glm4v", "glm46v", "glmga", "glm_ocr", "cosmos3_edge", "hy_v4_vl"], _sections(4, 6, 6)),
    "apertus1p5": {
        **{
            "image_token_offset": 192,
            "audio_token_offset": 224,
            "audio_config": {"codebook_size": 32, "codebook_dim": 128},
        },
        "vision_config": _VQ["vq_config"] | {"codebook_size": 32, "num_res_blocks": 1},
    },
    "bamba": {"attn_layer_indices": [1]},
    "blip": {"vision_config": _SMALL_IMAGE},
    "blip-2": _BLIP2,
    "chameleon": _IMAGE_MAP | _VQ,
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"ffn_config": {"ffn_hidden_size": 96}, "attn_config": {"clip_qkv": 8.0, "rope_theta": 1e4}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"], **_EXPERTS}},
    "diffusion_gemma": {"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, **_EXPERTS},
    "deepseek_v2": _EXPERTS,
    "dots3_note": {
        "text_config": _DOTS3,
        "vision_config": {"adapter_in_dim": HIDDEN, "adapter_out_dim": HIDDEN, "per_layer_config": {}},
        "audio_config": {"adapter_input_size": HIDDEN, "adapter_out_dim": HIDDEN},
    },
    "dots3_note_text": _DOTS3,
    "florence2": {
        "vision_config": {
            "depths": [1] * 4,
            **{key: [4] * 4 for key in ("num_heads", "num_groups")},
            "embed_dim": [32] * 4,
        }
    },
    "granite4_vision": {"vision_config": _SMALL_IMAGE, "downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "idefics": {"vision_config": _SMALL_IMAGE},
    "kosmos-2": {"vision_config": _SMALL_IMAGE, "latent_query_num": 4},
    "vibevoice_asr": {f"{kind}_tokenizer_encoder_config": {"num_filters": 2} for kind in ("acoustic", "semantic")},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit", **_SMALL_IMAGE},
        "decoder": {"model_type": "trocr", "is_decoder": True, "add_cross_attention": True},
    },
    "glm5_next": {"text_config": {"qk_rope_head_dim": 0}},
    "hunyuan_vl": _sections(4, 4, 4, 4),
    "emu3": _IMAGE_MAP | _VQ,
    "ernie4_5_vl_moe": {"text_config": _sections(6, 6, 4)["text_config"] | {"moe_intermediate_size": [96, 32]}},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"num_key_value_heads": 4},
    "glm4v_moe": _sections(2, 3, 3, partial_rotary_factor=0.5),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hrm_text": {"num_layers_per_stack": None},
    "instructblip": _BLIP2,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus": _VQ,
    "kolibri1_1": {"index_num_heads": 2},
    "mamba2": {"num_heads": 8},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_spark": {"audio_config": {"num_hidden_layers": 4, "hidden_sizes": [32] * 4}},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [64, 64], "axial_pos_shape": [16, 16]},
    "rwkv": {"rescale_every": 0},  # or else inference writes to its weights, which makes them dense
    "step3p7": {"text_config": {"sliding_window": 8}},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCKS | {"n_mamba_heads": 2, "attention_hidden_size": 2 * HIDDEN, "attention_head_dim": 64},
}
INPUTS = {
    **{"blip": _pixels, "blip-2": _blip2_image, "instructblip": _instructblip_image, "kosmos-2": _kosmos_image},
    **{"udop": _with_boxes, "voxtral_realtime": _streamed_sound},
    "idefics": lambda config: {
        "input_ids": IDS,
        "pixel_values": _noise(1, 1, 3, 16, 16),
        "image_attention_mask": torch.ones(*IDS.shape, 1),
    },
    "pix2struct": lambda config: {"flattened_patches": _noise(1, 6, 2 + HIDDEN).abs(), "decoder_input_ids": IDS},
    "vision-encoder-decoder": lambda config: {"pixel_values": _noise(1, 3, 16, 16), "decoder_input_ids": IDS},
}

# Stock transformers cannot build or run these from a config and plain inputs.
LEFT_OUT = {
    *("fast_vlm", "gemma3n", "perception_lm"),  # need timm. Gemma 3n's language model is `gemma3n_text`
    *("gemma4_assistant", "gemma4_unified_assistant", "pi0", "pi05"),  # need another model's state, or a robot's
    *("instructblipvideo", "pp_formulanet"),  # need inputs of their own
    *("blt", "evolla", "musicgen", "musicgen_melody"),  # their auto class fails on their own config
    *("shieldgemma2", "nemo_speechlm"),  # do not load what they save
}

_MAPPINGS = {
    CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    SEQ2SEQ: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    MASKED: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    IMAGE_TEXT: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


def every_type():
    """One model of each type, as the fullest class that it has. Most are given only text."""
    found = {}
    for auto_name in IMAGE_TEXT, SEQ2SEQ, MASKED, CAUSAL:
        for model_type in _MAPPINGS[auto_name]:
            tiny = Tiny(model_type, auto_name, OVERRIDES.get(model_type, {}), INPUTS.get(model_type, text_inputs))
            if model_type not in LEFT_OUT:
                found.setdefault(model_type, tiny)
    known = {tiny.model_type: tiny for tiny in FAMILIES.values()}
    return dict(sorted((found | known).items()))
