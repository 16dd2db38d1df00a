"""The dense models that the families are proved on. A name starts with the file's architecture."""

from tests.families.cases import decoders, encoders, hybrids, mixtures

CASES = decoders.CASES | mixtures.CASES | hybrids.CASES | encoders.CASES
# transformers has no class for these architectures, so the dense model is of another that should compute the same.
STAND_INS = []
NOT_IN_LLAMA_CPP = {
    "deepseek2-v2-lite": "it needs q_lora_rank unless there are 26 or 27 layers",
    "deepseek2-glm-flash": "it takes the router for a sigmoid only at the published model's sizes",
    "qwen35-unequal-sizes": "it needs linear keys and values of one size",
    "qwen3next": "it needs linear keys and values of one size",
    "bert-reranker": "the tests read no scores from it",
}
