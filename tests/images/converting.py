"""A tiny random image model, converted by llama.cpp, as a folder that `checks.Pair` reads."""

import copy
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks import llama_cpp
from tests.families import converting
from tests.families.converting import TOKENS
from tests.images.checks import picture

VOCABULARY = 288


@dataclass(frozen=True)
class Case:
    model_class: str  # in transformers
    settings: dict  # of its config
    tokens: dict  # the vocabulary's image tokens, each with the config's key for its id, or None
    image_processor: str  # its class
    image_settings: dict
    image_tokens: int  # of `picture()`
    type: str = "q8_0"  # of the mmproj


def image_processor(case):
    return getattr(transformers, case.image_processor)(**case.image_settings)


def pair_folder(name, case):
    sources = Path(__file__).read_text() + Path(converting.__file__).read_text()
    key = hashlib.sha256(f"{case}{transformers.__version__}{llama_cpp.VERSION}{sources}".encode()).hexdigest()[:12]
    return llama_cpp.cached(f"converted/{name}-{key}", lambda folder: _make(case, folder))


def _random_model(case):
    ids = {key: len(TOKENS) + index for index, key in enumerate(case.tokens.values()) if key}
    model_class = getattr(transformers, case.model_class)
    config = model_class.config_class(**copy.deepcopy(case.settings), **ids)
    model = converting.randomize(model_class._from_config(config, attn_implementation="eager"))
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):  # Gemma 4's limits, tight enough to be reached
            tensor.fill_((1 + torch.rand(()).item()) * (-1 if name.endswith("min") else 1))
        elif name.endswith(("std_bias", "std_scale")):
            tensor.copy_(1 + torch.randn_like(tensor) / 4)
    return model


def _inputs(case, config):
    text = torch.randint(3, len(TOKENS), (1, 10))
    image = torch.full((1, case.image_tokens), config.image_token_id)
    inputs = {"input_ids": torch.cat([text[:, :4], image, text[:, 4:]], dim=1)}
    if case.image_processor:
        inputs |= image_processor(case)([[picture()]], return_tensors="pt")
    else:  # Gemma 4's unified kind, whose image processor needs torchvision
        inputs["pixel_values"] = torch.rand(1, case.image_tokens, 3 * config.vision_config.model_patch_size**2)
        inputs["image_position_ids"] = torch.cartesian_prod(torch.arange(case.image_tokens // 2), torch.arange(2))[None]
    kinds = (inputs["input_ids"] == config.image_token_id).long()
    if "qwen" in config.model_type or "gemma" in config.model_type:
        inputs["token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"] = kinds
    return {name: values for name, values in inputs.items() if not name.startswith("num_")}


@torch.no_grad()
def _make(case, folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = _random_model(case)
        inputs = _inputs(case, model.config)
    values = {name: tensor.contiguous() for name, tensor in (inputs | {"logits": model(**inputs).logits}).items()}
    (folder / "expected").mkdir(parents=True)
    save_file(values, folder / "expected" / "values.safetensors")
    about = {"gguf_file": "tiny.gguf", "mmproj_file": "mmproj-tiny.gguf", "inputs": list(inputs)}
    (folder / "about.json").write_text(json.dumps(about))

    source = folder / "dense"
    model.save_pretrained(source)
    save_file(_as_published(model, load_file(source / "model.safetensors")), source / "model.safetensors")
    (source / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []}))
    settings = image_processor(case).to_dict() if case.image_processor else case.image_settings
    (source / "preprocessor_config.json").write_text(json.dumps(settings))
    added = {len(TOKENS) + index: {"content": token} for index, token in enumerate(case.tokens)}
    (source / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    for out, type in (about["gguf_file"], "q8_0"), (about["mmproj_file"], case.type):
        convert(case, source, folder / out, type)


def _as_published(model, tensors):
    """The converter knows the published checkpoints, from which these two depart when transformers saves them."""
    if model.config.model_type == "gemma3":
        return {name.replace("vision_tower.", "vision_tower.vision_model."): value for name, value in tensors.items()}
    if model.config.model_type == "qwen3_vl_moe":
        return tensors | {
            name: value.mT.contiguous() for name, value in model.state_dict().items() if ".experts." in name
        }
    return tensors


def convert(case, source, out, type):
    """The language model or, if `out` is named so, the projector."""
    config = transformers.AutoConfig.from_pretrained(source).to_dict()
    with (
        converting.converter() as conversion,
        mock.patch.object(conversion.ModelBase, "load_hparams", lambda *_, **__: copy.deepcopy(config)),
    ):
        import gguf

        is_projector = out.name.startswith("mmproj")
        kind = conversion.ModelType.MMPROJ if is_projector else conversion.ModelType.TEXT
        model_class = conversion.get_model_class(conversion.get_model_architecture(config, kind), mmproj=is_projector)
        model_class.no_mtp = "Qwen3_5" in case.model_class
        file_type = gguf.LlamaFileType["ALL_F32" if type == "f32" else f"MOSTLY_{type.upper()}"]
        model = model_class(source, file_type, out, eager=True)
        model = getattr(model, "impl", model)
        model.set_vocab = lambda: _add_vocabulary(model.gguf_writer, list(case.tokens), gguf.TokenType)
        model.write()


def _add_vocabulary(writer, added, kinds):
    fillers = [f"[PAD{index}]" for index in range(len(TOKENS) + len(added), VOCABULARY)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*TOKENS, *added, *fillers])
    plain = [kinds.CONTROL] * 3 + [kinds.NORMAL] * (len(TOKENS) - 3)
    writer.add_token_types(plain + [kinds.CONTROL] * len(added) + [kinds.UNUSED] * len(fillers))
    writer.add_token_merges(["a b"])
    writer.add_pad_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
