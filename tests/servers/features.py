"""Images, vectors, drafts and new weights. Each function gives a case, and the answer of transformers with qx."""

import json
from dataclasses import replace

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForSequenceClassification

from qx import QxConfig, load_processor
from tests.corpus import expected
from tests.families.cases import CASES as CONVERTED
from tests.families.converting import sample_folder
from tests.images import cases as pairs
from tests.images.checks import picture
from tests.images.converting import pair_folder
from tests.servers.checkpoints import GPTQ, rounded
from tests.servers.reference import IDS, load, logprobs
from tests.transformers.helpers import edited, saved_tensors

PICTURED_TOKENS = 5  # that follow the picture, and are scored
LINE_BREAKS = dict.fromkeys("\n" * count for count in range(1, 5))  # vLLM looks these tokens up
# vLLM attends causally within a picture that is longer than Gemma 3's window, which no real one is.
GEMMA3 = pairs.changed(pairs.GEMMA3, {"sliding_window": 12}, tokens=pairs.GEMMA3.tokens | LINE_BREAKS)
QWEN3_VL_MOE = pairs.changed(pairs.QWEN3_VL_MOE, vision={"deepstack_visual_indexes": [0, 1, 2]})  # SGLang takes three
QWEN3_VL = replace(
    QWEN3_VL_MOE,
    model_class="Qwen3VLForConditionalGeneration",
    settings=QWEN3_VL_MOE.settings
    | {"text_config": pairs.QWEN25_VL.settings["text_config"] | {"num_hidden_layers": 3}},
)
MINISTRAL = pairs.changed(pairs.MINISTRAL, vision={"hidden_act": "silu"}, settings={"multimodal_projector_bias": False})
QWEN35 = replace(
    pairs.QWEN35_MOE,
    model_class="Qwen3_5ForConditionalGeneration",
    settings=pairs.QWEN35_MOE.settings | {"text_config": pairs.TEXT | pairs.QWEN35_TEXT},
)
PAIRS = pairs.CASES | {
    "gemma3": GEMMA3,
    "ministral-silu": MINISTRAL,
    "qwen3vl": QWEN3_VL,
    "qwen3vl-moe": QWEN3_VL_MOE,
    "qwen35": QWEN35,
}
DRAFTED_TOKENS = 12
POOLINGS = {1: lambda states: states.mean(0), 2: lambda states: states[0], 3: lambda states: states[-1]}
MODULE = "sentence_transformers.models"


def model_type(pair):
    return getattr(transformers, pair.model_class).config_class.model_type


def packed(auto_class, path):
    return auto_class.from_pretrained(path, quantization_config=QxConfig(), dtype=torch.float32)


@torch.no_grad()
def pictured(name, folder, as_safetensors=False):
    """A GGUF file with its mmproj, or the same model after transformers has saved it."""
    model = pair_folder(name, PAIRS[name]) / "tiny.gguf"
    processor, reference = load_processor(model), packed(AutoModelForImageTextToText, model)
    picture().save(folder / "picture.png")
    start, end = (getattr(processor, f"vision_{side}_token", "") for side in ("start", "end"))
    text = f"x{start}{processor.image_token}{end}z.qrst"
    inputs = processor(text=[text], images=[[picture()]], return_tensors="pt")
    scores = reference(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])
    if as_safetensors:
        model = folder / "saved"
        reference.save_pretrained(model)
        processor.save_pretrained(model)
    case = {"model": model, "text": text, "picture": folder / "picture.png", "count": PICTURED_TOKENS}
    return {"task": "score_picture", **case}, scores[-PICTURED_TOKENS:, 0].tolist()


@torch.no_grad()
def embedded(name, pooling_type, **settings):
    """A GGUF file that says how it pools."""
    recipe = CONVERTED[name].but(settings)
    model = (
        sample_folder(name, recipe.but(type="q8_0", keys=recipe.keys | {"pooling_type": pooling_type})) / "tiny.gguf"
    )
    states = packed(AutoModel, model)(torch.tensor([IDS])).last_hidden_state[0]
    vector = POOLINGS[pooling_type](states)
    return {"task": "embed", "model": model, "ids": IDS}, (vector / vector.norm()).tolist()


@torch.no_grad()
def sentence_transformer(folder, projects=False, mode="mean_tokens"):
    """A GPTQ decoder with sentence-transformers' files, whose vectors keep their length."""
    model = edited(GPTQ, folder)
    vector = packed(AutoModel, model)(torch.tensor([IDS])).last_hidden_state[0].mean(0)
    modules = {"Transformer": None, "Pooling": {f"pooling_mode_{mode}": True}}
    if projects:
        sizes = {"in_features": len(vector), "out_features": 8}
        modules["Dense"] = sizes | {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    for kind, settings in modules.items():
        if settings:
            (model / kind).mkdir()
            (model / kind / "config.json").write_text(json.dumps(settings))
    if projects:
        weight = torch.randn(8, len(vector)) / 16
        save_file({"linear.weight": weight}, model / "Dense" / "model.safetensors")
        vector = weight @ vector
    listing = [{"path": kind if settings else "", "type": f"{MODULE}.{kind}"} for kind, settings in modules.items()]
    (model / "modules.json").write_text(json.dumps(listing))
    return {"task": "embed", "model": model, "ids": IDS}, vector.tolist()


def reranker(name):
    folder = sample_folder(name, CONVERTED[name].but(type="q8_0"))
    values = expected(folder)
    case = {"task": "classify", "model": folder / "tiny.gguf", "ids": values["input_ids"][0].tolist()}
    return case, values["logits"][0].tolist()


@torch.no_grad()
def classifier(folder):
    def with_scores(tensors):
        tensors["score.weight"] = tensors.pop("lm_head.weight")[:3]

    labels = {"id2label": dict(enumerate("abc")), "pad_token_id": 0}
    model = edited(GPTQ, folder, with_scores, architectures=["LlamaForSequenceClassification"], **labels)
    logits = packed(AutoModelForSequenceClassification, model)(torch.tensor([IDS])).logits[0]
    return {"task": "classify", "model": model, "ids": IDS}, logits.tolist()


def with_draft_block(folder):
    """A GLM whose third layer predicts a further token. Also gives the model that has it as an ordinary layer."""
    whole = rounded(folder, "glm4_moe", num_hidden_layers=3)
    width = saved_tensors(whole)["model.norm.weight"].shape[0]

    def add_block(tensors):
        block = {f"{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm", "shared_head.norm")}
        block["eh_proj.weight"] = torch.randn(width, 2 * width) / 8
        block["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        block["shared_head.head.weight"] = tensors["lm_head.weight"]
        tensors.update({f"model.layers.2.{name}": tensor for name, tensor in block.items()})

    return edited(whole, folder / "drafting", add_block, num_hidden_layers=2, num_nextn_predict_layers=1), whole


@torch.no_grad()
def speculated(model, options, reference=None):
    """SGLang's tokens must be those of plain greedy decoding."""
    reference, answers = reference or load(model), []
    for prompt in IDS, IDS[:5]:
        ids = torch.tensor([prompt])
        for _ in range(DRAFTED_TOKENS):
            ids = torch.cat([ids, reference(ids).logits[:, -1:].argmax(-1)], 1)
        answers.append(ids[0, len(prompt) :].tolist())
    options = {f"speculative_{key}": value for key, value in options.items()}
    return {"task": "speculate", "model": model, "ids": IDS, "count": DRAFTED_TOKENS, "options": options}, answers


@torch.no_grad()
def draft_loaded(model, settings, reference=None, layer=0):
    """The attention of vLLM's draft must hold the weights of this layer of `reference`."""
    settings = {"speculative_config": {"num_speculative_tokens": 1, **settings}}
    case = {"task": "load_draft", "model": model, "ids": IDS, "options": settings, "modules": ["qkv_proj", "o_proj"]}
    if reference is None:
        return case, [1]
    attention = load(reference).model.layers[layer].self_attn
    sums = [getattr(attention, f"{each}_proj") for each in "qkvo"]
    sums = [linear(torch.ones(linear.in_features)).tolist() for linear in sums]
    return case, [sums[0] + sums[1] + sums[2], sums[3]]


def reloaded(model, folder, adapter=None):
    """Scores with the first weights, which outlast a checkpoint that does not fit, and then with the second."""

    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith((".scales", "norm.weight", "lm_head.weight")):
                tensors[name] = tensor * 1.25

    other, unfit = edited(model, folder / "other", change), edited(model, folder / "unfit", change, rms_norm_eps=0.5)
    case = {"task": "reload", "model": model, "ids": IDS, "other": other, "unfit": unfit}
    return case | ({"adapter": adapter} if adapter else {}), [
        logprobs(path, adapter=adapter) for path in (model, other)
    ]
