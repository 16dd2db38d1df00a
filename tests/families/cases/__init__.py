"""The dense models that the families are proved on. A name starts with the file's architecture."""

from quant_methods.families.table import families
from tests.families.cases import decoders, encoders, hybrids, mixtures

CASES = decoders.CASES | mixtures.CASES | hybrids.CASES | encoders.CASES
# transformers has no class for these architectures, so the dense model is of another that should compute the same.
STAND_INS = ["deci", "internlm2", "minicpm", "exaone"]
NOT_IN_LLAMA_CPP = {
    "deepseek2-v2-lite": "it needs q_lora_rank unless there are 26 or 27 layers",
    "deepseek2-glm-flash": "it takes the router for a sigmoid only at the published model's sizes",
    "qwen35-unequal-sizes": "it needs linear keys and values of one size",
    "qwen3next": "it needs linear keys and values of one size",
    "command-r-plus": "it reads the heads' norms only if there are 64 layers",
    "modern-bert-reranker": "the tests read no scores from it",
    "gemma3n": "it assumes the published sizes, as gemma3n-e2b has them",
    "bert-reranker": "the tests read no scores from it",
}
RERANKERS = {
    "bert-reranker": "BertForSequenceClassification",
    "modern-bert-reranker": "ModernBertForSequenceClassification",
}
# Their files hold an equivalent model. tests/quantize/test_gguf_families.py writes them from the dense one.
NOT_WRITTEN_FROM_DENSE = {
    **dict.fromkeys(("bert-roberta", "bert-xlm-roberta", "bert-reranker"), "the file's positions are shifted"),
    "falcon-h1": "the file's weights hold the multipliers",
}
# Where qx's class is another than the dense model's.
LOADED_AS = {
    **dict.fromkeys(("bert-roberta", "bert-xlm-roberta", "bert-reranker"), "BertModel"),
    "modern-bert-reranker": "ModernBertModel",
    "deepseek2-glm-flash": "DeepseekV3ForCausalLM",
}


def architecture_of(case_name):
    return max((family.gguf for family in families() if f"{case_name}-".startswith(f"{family.gguf}-")), key=len)


def family_of(name):
    architecture, model_class = architecture_of(name), LOADED_AS.get(name, CASES[name].model_class)
    return next(family for family in families() if (family.gguf, family.model_class) == (architecture, model_class))
