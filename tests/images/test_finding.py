"""Which mmproj file a model gets, which it refuses, and each way to load the pair."""

import shutil

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from quant_methods.checkpoint import find_checkpoint, open_checkpoint
from quant_methods.checkpoint.gguf.mmproj import find_mmproj
from quant_methods.errors import CheckpointError
from quant_methods.families.names import is_multimodal
from qx import QxConfig, load_processor
from tests.cli.support import error_line, qx
from tests.hub.conftest import hub  # noqa: F401
from tests.images.cases import CASES
from tests.images.checks import Pair, picture
from tests.images.converting import convert, pair_folder

pytestmark = pytest.mark.slow
TEMPLATE = (
    "{% for part in messages[-1].content %}{{ part.text if part.type == 'text' else '<start_of_image>' }}{% endfor %}"
)


def converted(name):
    return Pair(pair_folder(name, CASES[name]))


@pytest.fixture
def pair():
    return converted("gemma3")


@pytest.fixture
def alone(pair, tmp_path):
    """The language model, in a folder of its own."""
    return shutil.copyfile(pair.file, tmp_path / "model.gguf")


def edited(source, out, keys=None, tensors=lambda tensors: tensors):
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(out, values.pop("general.architecture"))
    for key, value in (values | (keys or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors({one.name: (one.data, one.tensor_type) for one in reader.tensors}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def found(path, named=None):
    return find_mmproj(*find_checkpoint(path), named)


def test_the_most_precise_file_of_one_projector_is_taken(pair, alone):
    for type in "q8_0", "bf16", "f16", "f32":
        convert(CASES["gemma3"], pair.folder / "dense", alone.with_name(f"mmproj-{type}.gguf"), type)
        assert found(alone) == f"mmproj-{type}.gguf"
    assert pair.error(pair.load(alone.parent)) < 1e-4


@pytest.mark.parametrize("name", ["v.blk.0.ln1.bias", "mm.input_projection.weight"])
def test_projectors_that_differ_are_listed_and_one_can_be_named(pair, alone, name):
    def changed(tensors):
        return tensors | {name: (tensors[name][0] * 1.1, tensors[name][1])}

    shutil.copyfile(pair.mmproj, alone.with_name("mmproj-a.gguf"))
    edited(pair.mmproj, alone.with_name("mmproj-b.gguf"), tensors=changed)
    with pytest.raises(CheckpointError, match=r"they differ.*mmproj-a\.gguf, mmproj-b\.gguf"):
        pair.load(alone)
    for named in "mmproj-a.gguf", pair.mmproj:
        model = AutoModelForImageTextToText.from_pretrained(alone, mmproj_file=named, dtype=torch.float32)
        assert pair.error(model) < 1e-4
    assert type(AutoModelForCausalLM.from_pretrained(alone)).__name__ == "Gemma3ForCausalLM"


@pytest.mark.parametrize(
    ("model", "projector", "cause"),
    [
        ("gemma3", "smolvlm", "idefics3 projector does not go with the architecture gemma3"),
        ("qwen35-moe", "qwen3vl-moe", "2 deepstack layers, and that model takes 0"),
        ("smolvlm", "ministral", r"lacks \[IMG\]"),
    ],
)
def test_another_models_projector_is_refused(model, projector, cause):
    with pytest.raises(CheckpointError, match=f"belongs to another model.*{cause}"):
        AutoModelForImageTextToText.from_pretrained(converted(model).file, mmproj_file=converted(projector).mmproj)


def test_a_projector_of_another_width_is_refused_and_passed_over(pair, alone):
    wider = {"mm.input_projection.weight": (np.zeros((32, 96), np.float32), None)}
    edited(
        pair.mmproj, alone.with_name("mmproj-large.gguf"), {"clip.vision.projection_dim": 96}, lambda old: old | wider
    )
    with pytest.raises(CheckpointError, match="gives 96 values a token, and that model takes 64"):
        found(alone)
    shutil.copyfile(pair.mmproj, alone.with_name("mmproj-small.gguf"))
    assert found(alone) == "mmproj-small.gguf"


@pytest.mark.parametrize(
    ("keys", "extra", "named"),
    [
        ({"clip.vision.swiglu_clamp": 7.0}, None, "clip.vision.swiglu_clamp"),
        ({"clip.projector_type": "resampler"}, None, "clip.projector_type"),
        ({"clip.vision.attention.head_count": 5}, None, "head_count"),
        ({"clip.vision.image_std": [1.0, 0.0, 1.0]}, None, "image_std"),
        ({}, "v.blk.0.ls1.weight", "v.blk.0.ls1.weight"),
    ],
)
def test_what_is_not_understood_is_named(pair, alone, keys, extra, named):
    added = {extra: (np.ones(32, np.float32), None)} if extra else {}
    edited(pair.mmproj, alone.with_name("mmproj.gguf"), keys, lambda tensors: tensors | added)
    with pytest.raises(CheckpointError, match=named):
        found(alone)


def test_an_old_projector_has_up_and_down_swapped(pair, alone):
    names = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}

    def swapped(tensors):
        return {".".join(names.get(part, part) for part in name.split(".")): value for name, value in tensors.items()}

    edited(pair.mmproj, alone.with_name("mmproj.gguf"), tensors=swapped)
    assert pair.error(pair.load(alone)) < 1e-4


def test_gemma3_needs_no_embedding_for_its_image_token(pair, tmp_path):
    """Published files end their vocabulary just before it."""
    tokens = gguf.GGUFReader(pair.file).fields["tokenizer.ggml.tokens"].contents()
    keys = {"tokenizer.ggml.tokens": [token.replace("<image_soft_token>", "<unused>") for token in tokens]}
    file = edited(pair.file, tmp_path / "model.gguf", keys)
    shutil.copyfile(pair.mmproj, tmp_path / "mmproj.gguf")
    ids = pair.inputs["input_ids"]
    pair.inputs["input_ids"] = ids.masked_fill(ids == tokens.index("<image_soft_token>"), len(tokens))
    model, processor = pair.load(file), load_processor(file)
    assert pair.error(model) < 1e-4
    assert processor.tokenizer.image_token_id == len(tokens)
    model.save_pretrained(tmp_path / "saved")
    processor.save_pretrained(tmp_path / "saved")
    assert qx("convert", tmp_path / "saved", tmp_path / "again" / "model.gguf", "--format", "gguf") == 0
    assert pair.error(pair.load(tmp_path / "again")) < 1e-4


def test_the_models_own_class_and_the_pipeline_load_the_pair(pair, tmp_path):
    model = transformers.Gemma3ForConditionalGeneration.from_pretrained(pair.file, dtype=torch.float32)
    assert pair.error(model) < 1e-4
    file = edited(pair.file, tmp_path / "model.gguf", {"tokenizer.chat_template": TEMPLATE})
    shutil.copyfile(pair.mmproj, tmp_path / "mmproj.gguf")
    pipeline = transformers.pipeline("image-text-to-text", model=str(file), dtype=torch.float32)
    assert pair.error(pipeline.model) < 1e-4
    chat = [{"role": "user", "content": [{"type": "image", "image": picture()}, {"type": "text", "text": "ab"}]}]
    assert pipeline(text=chat, max_new_tokens=2)[0]["generated_text"][-1]["role"] == "assistant"


def test_only_the_chosen_projector_is_downloaded_and_only_for_images(pair, hub, tmp_path):  # noqa: F811
    convert(CASES["gemma3"], pair.folder / "dense", tmp_path / "mmproj.gguf", "f32")
    files = {"Q8_0/model.gguf": pair.file, "mmproj-q8.gguf": pair.mmproj, "mmproj-f32.gguf": tmp_path / "mmproj.gguf"}
    name = hub.push({name: path.read_bytes() for name, path in files.items()})
    AutoModelForCausalLM.from_pretrained(name, quantization_config=QxConfig())
    assert not [name for name in hub.sent() if "mmproj" in name]
    assert pair.error(pair.load(name)) < 1e-4
    assert [path.name for path in (tmp_path / "cache").rglob("mmproj*")] == ["mmproj-f32.gguf"]


@pytest.mark.parametrize("name", ["gemma3", "smolvlm"])
def test_an_adapter_of_the_language_model_merges_into_the_pair(name, tmp_path):
    pair, ids = converted(name), torch.arange(3, 20)[None]
    model = AutoModelForCausalLM.from_pretrained(pair.file, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert qx("dequantize", pair.file, tmp_path / "out", "--dtype", "float32", "--adapter", tmp_path / "adapter") == 0
    pair.inputs = {"input_ids": ids}
    assert pair.error(pair.load_stock(tmp_path / "out"), model(ids).logits.detach()) < 1e-4


LORAS = {
    "bare": {"target_modules": ["q_proj", "embed_tokens"]},
    "patterns": {
        "target_modules": r"model\.layers\.\d+\.self_attn\.[qv]_proj",
        "exclude_modules": ["model.layers.1.self_attn.v_proj"],
        "rank_pattern": {"^model.layers.0.self_attn.q_proj": 4},
        "alpha_pattern": {"model.layers.1.self_attn.q_proj": 3},
    },
    "layers": {"target_modules": ["q_proj"], "layers_to_transform": [1], "modules_to_save": ["model.norm"]},
    "experts": {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]},
}


@pytest.mark.parametrize(
    ("name", "kind", "as_gguf"),
    [
        ("gemma3", "bare", False),
        ("gemma3", "patterns", True),
        ("smolvlm", "patterns", True),
        ("smolvlm", "layers", False),
        ("qwen3vl-moe", "experts", True),
    ],
)
def test_an_adapter_of_the_language_model_takes_effect_in_the_pair(name, kind, as_gguf, tmp_path):
    pair, ids = converted(name), torch.arange(3, 20)[None]
    model = AutoModelForCausalLM.from_pretrained(pair.file, dtype=torch.float32)
    plain = model(ids).logits.detach()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **LORAS[kind]))
    model.save_pretrained(tmp_path / "adapter")
    pair.inputs, wanted = {"input_ids": ids}, model(ids).logits.detach()
    assert not torch.allclose(plain, wanted, atol=1e-2)
    if as_gguf:
        assert qx("convert", tmp_path / "adapter", tmp_path / "lora.gguf", "--format", "gguf", "--base", pair.file) == 0
    for adapter in tmp_path.iterdir():
        model = pair.load()
        model.load_adapter(str(adapter))
        assert pair.error(model, wanted) < 1e-4
        assert not [key for key in model.state_dict() if "lora" in key and is_multimodal(key)]
        assert pair.error(peft.PeftModel.from_pretrained(pair.load(), adapter), wanted) < 1e-4


@pytest.mark.filterwarnings("ignore:Found .*adapter keys")
def test_an_adapter_is_never_dropped_in_silence(pair, tmp_path, capsys):
    model = peft.get_peft_model(pair.load(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    text, ids = AutoModelForCausalLM.from_pretrained(pair.file, dtype=torch.float32), torch.arange(3, 20)[None]
    plain = text(ids).logits
    with pytest.raises(CheckpointError, match=r"q_proj\.lora_A.*Gemma3ForCausalLM has no place"):
        text.load_adapter(str(tmp_path))
    assert torch.equal(text(ids).logits, plain)
    with pytest.raises(CheckpointError, match="Gemma3ForCausalLM has no place"):
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(pair.file), tmp_path)
    assert qx("generate", pair.file, "--prompt", "ab", "--adapter", tmp_path) == 1
    assert "has no place" in capsys.readouterr().err


def test_generate_says_what_is_wrong(pair, alone, capsys):
    image, text = alone.with_name("a.png"), alone.with_name("a.txt")
    picture().save(image)
    text.write_text("no picture")
    blind = edited(pair.file, alone.with_name("blind.gguf"), {"tokenizer.chat_template": "a"})
    for arguments, cause in [
        ((alone, "--image", image), "has no mmproj file beside it"),
        ((alone, "--image", image, "--mmproj", "absent.gguf"), "absent.gguf is neither in"),
        ((alone, "--image", image, "--mmproj", alone), "an mmproj file has 'clip'"),
        ((pair.file, "--image", text), "a.txt is not a picture"),
        ((pair.file, "--image", alone.with_name("absent.png")), "absent.png cannot be read"),
        ((blind, "--image", image, "--mmproj", pair.mmproj), "<start_of_image>|image tokens|leaves pictures out"),
    ]:
        assert qx("generate", *arguments, "--prompt", "ab") == 1
        line = error_line(capsys)
        assert any(words in line for words in cause.split("|")), line


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl-moe"])
def test_generate_takes_a_safetensors_image_model(name, tmp_path, capsys):
    file = converted(name).file
    picture().save(tmp_path / "a.png")
    assert qx("dequantize", file, tmp_path / "dense", "--dtype", "float32") == 0
    assert "vision_config" in open_checkpoint(tmp_path / "dense").config
    for images in ("--image", tmp_path / "a.png"), ():
        answers = []
        for model in file, tmp_path / "dense":
            capsys.readouterr()
            assert qx("generate", model, *images, "--prompt", "ab", "--max-new-tokens", 4, "--dtype", "float32") == 0
            answers.append(capsys.readouterr().out)
        assert answers[0] == answers[1]
