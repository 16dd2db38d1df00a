"""The real SmolVLM-256M-Instruct, as llama.cpp converts it to Q8_0."""

import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import llama_cpp
from qx import load_processor
from tests.families.checks import qx
from tests.images.checks import assert_equal

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "chat_template.json"),
)
PROMPT = "Describe this picture."
TOKENS = 8


def download(folder):
    folder.mkdir()
    for name in FILES:
        shutil.copy(hf_hub_download(NAME, name), folder / name)


def original():
    return llama_cpp.cached("smolvlm/SmolVLM-256M-Instruct", download)


def converted():
    def convert(folder):
        folder.mkdir()
        llama_cpp.convert(original(), folder / "SmolVLM-Q8_0.gguf", "q8_0")
        llama_cpp.convert(original(), folder / "mmproj-SmolVLM-Q8_0.gguf", "q8_0", "--mmproj")

    return llama_cpp.cached("smolvlm/Q8_0", convert)


def red_circle():
    """The processor enlarges any picture to 2,048 pixels. A flat one is cut into 4 tiles, and a square one into 16."""
    image = Image.new("RGB", (400, 100), "white")
    ImageDraw.Draw(image).ellipse((160, 10, 240, 90), fill="red")
    return image


def encode(processor):
    chat = [{"role": "user", "content": [{"type": "image", "image": red_circle()}, {"type": "text", "text": PROMPT}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(chat, **options)


def test_the_processor_is_the_originals():
    wanted = encode(AutoProcessor.from_pretrained(original()))
    assert_equal(encode(load_processor(converted())), wanted)
    assert_equal(encode(load_processor(original())), wanted)


def test_it_describes_a_picture_as_the_dense_model_does(tmp_path, capsys):
    """In float32. The seventh token wins by only 0.15 in the dense model, and bfloat16 may take the other."""
    red_circle().save(tmp_path / "circle.png")
    options = ("--prompt", PROMPT, "--max-new-tokens", TOKENS, "--dtype", "float32")
    qx("generate", converted(), "--image", tmp_path / "circle.png", *options)
    answer = capsys.readouterr().out.strip()

    processor = AutoProcessor.from_pretrained(original())
    inputs, dense = encode(processor), AutoModelForImageTextToText.from_pretrained(original(), dtype=torch.float32)
    output = dense.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert answer == processor.decode(output, skip_special_tokens=True).strip()
    assert "red" in answer
