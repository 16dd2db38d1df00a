"""Embedding models, and models with an encoder and a decoder."""

from tests.families.cases.sizes import FULL, LLAMA, SIZES, SLIDING, TOKENS, UNROTATED, layers, rope
from tests.families.converting import Case

BERT = SIZES | {"layer_norm_eps": 1e-3}
ROBERTA = BERT | {"type_vocab_size": 1, "pad_token_id": 1}
T5 = TOKENS | {
    **{"d_model": 64, "d_ff": 96, "d_kv": 8, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 1},
    **{"relative_attention_num_buckets": 8, "layer_norm_epsilon": 1e-3, "decoder_start_token_id": 0},
}
GATED = {"feed_forward_proj": "gated-gelu"}
SEQ2SEQ = "AutoModelForSeq2SeqLM"
MODERN_BERT = Case(
    "ModernBertModel",
    SIZES
    | layers(FULL, SLIDING, FULL)
    | {"norm_eps": 1e-3, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    auto_class="AutoModel",
    published={"global_attn_every_n_layers": 2, "layer_norm_eps": 1e-3},
)
NOMIC = {
    **{"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0},
    **dict.fromkeys(
        ("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"), False
    ),
    "rotary_emb_scale_base": None,
}

CASES = {
    "bert": Case("BertModel", BERT, "Q4_0", "AutoModel", flags=("fuse_qkv",)),
    "bert-roberta": Case("RobertaModel", ROBERTA, "f16", "AutoModel"),
    "bert-xlm-roberta": Case("XLMRobertaModel", ROBERTA, "Q8_0", "AutoModel"),
    "bert-reranker": Case(
        "XLMRobertaForSequenceClassification", ROBERTA | {"num_labels": 1}, "Q8_0", "AutoModelForSequenceClassification"
    ),
    "t5-relu-tied": Case("T5ForConditionalGeneration", T5, "Q8_0", SEQ2SEQ),
    "t5-umt5": Case("UMT5ForConditionalGeneration", T5 | {"num_decoder_layers": 2}, auto_class=SEQ2SEQ),
    "t5encoder": Case("T5EncoderModel", T5 | GATED, auto_class="T5EncoderModel"),
    "t5encoder-umt5": Case(
        "UMT5EncoderModel", T5, auto_class="UMT5EncoderModel", published={"architectures": ["T5EncoderModel"]}
    ),
    "gemma-embedding": Case(
        "Gemma3TextModel",
        UNROTATED
        | {
            "num_hidden_layers": 6,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 8,
            "use_bidirectional_attention": True,
        },
        auto_class="AutoModel",
    ),
    "eurobert": Case(
        "EuroBertModel", LLAMA | {"mask_token_id": 3}, auto_class="AutoModel", published={"classifier_pooling": None}
    ),
    "nomic-bert": Case("NomicBertModel", BERT | rope(), auto_class="AutoModel", published=NOMIC),
    "modern-bert": MODERN_BERT.but({"hidden_activation": "silu"}),
    "modern-bert-reranker": MODERN_BERT.but(
        {"num_labels": 1},
        model_class="ModernBertForSequenceClassification",
        auto_class="AutoModelForSequenceClassification",
    ),
}
