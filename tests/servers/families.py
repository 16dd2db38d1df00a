"""A GGUF model of each type that the engines serve, made by llama.cpp's converter."""

import transformers

from qx import QxConfig
from tests.corpus import expected
from tests.families.cases import CASES as CONVERTED
from tests.families.cases import family_of
from tests.families.converting import dense_config, randomize, sample_folder
from tests.transformers.helpers import ROUND, load

# The engines take latent attention only at published ranks, and use the config's epsilon where transformers has 1e-6.
LATENT = {"kv_lora_rank": 256, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-6}
# Both engines give Cohere's windows one token more than transformers, on purpose.
NO_WINDOW = {"sliding_window": 64}
CHANGED = {
    "cohere2": NO_WINDOW,
    "cohere2moe": NO_WINDOW,
    "deepseek2-v2": LATENT,
    "deepseek2-v3": LATENT,
    "deepseek2-glm-flash": LATENT,
    "granite": {"attention_bias": False, "mlp_bias": False},  # which SGLang refuses
    "llama": {"mlp_bias": False},
    "minicpm3": {"rms_norm_eps": 1e-6},
}
AS_THEY_ARE = (
    *("afmoe", "arcee", "bloom", "chatglm", "command-r", "dots1", "ernie4_5", "ernie4_5-moe", "exaone", "exaone-moe"),
    *("exaone4", "falcon", "falcon-h1", "gemma", "gemma2", "gemma3", "gemma4-experts", "gemma4-per-layer", "glm4"),
    *("glm4moe", "gpt-oss", "gpt2", "gptneox", "granite-4", "granitehybrid", "granitemoe"),
    *("granitemoe-shared", "hunyuan-dense", "hunyuan-moe", "hy_v3", "jais2", "laguna", "lfm2", "lfm2moe"),
    *(
        "llama-mixtral",
        "mistral3-small",
        "llama4",
        "mamba2",
        "mellum",
        "minimax-m2",
        "mistral3",
        "mistral4",
        "nemotron",
        "nemotron_h",
    ),
    *("nemotron_h_moe-latent", "olmo", "olmo2", "olmo2-olmo3", "olmoe", "phi2", "phi3", "qwen2", "qwen2moe"),
    *("qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vl", "seed_oss", "smollm3", "stablelm"),
    *("starcoder", "starcoder2"),
)
NAMES = sorted([*CHANGED, *AS_THEY_ARE])
# Those whose tensors transformers saves in another form than it holds them, or which have state.
AS_GPTQ = (
    *("deepseek2-v3", "gemma4-experts", "granitehybrid", "lfm2moe", "llama4", "minimax-m2", "nemotron_h_moe-latent"),
    *("qwen35moe", "qwen3next"),
)


def model_type(name):
    return family_of(name).model_type


def converted(name):
    """In Q8_0, which needs no build of llama.cpp."""
    case = CONVERTED[name].but(CHANGED.get(name))
    return sample_folder(name, case.but(type="q8_0") if case.type.isupper() else case)


def as_gptq(name, folder):
    """The same kind of model, rounded and saved by transformers with qx."""
    recipe = CONVERTED[name].but(CHANGED.get(name))
    randomize(getattr(transformers, recipe.model_class)._from_config(dense_config(recipe))).save_pretrained(
        folder / "dense"
    )
    load(folder / "dense", settings=QxConfig(**ROUND)).save_pretrained(folder / "gptq")
    return folder / "gptq"


def case(name):
    folder = converted(name)
    return {"model": folder / "tiny.gguf", "ids": expected(folder)["input_ids"][0].tolist()}


def dense_logprobs(name):
    """Of the dense model that the file was made from."""
    values = expected(converted(name))
    return values["logits"][0, :-1].log_softmax(-1).gather(1, values["input_ids"][0, 1:, None])[:, 0].tolist()
