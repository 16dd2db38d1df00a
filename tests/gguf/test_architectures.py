"""Files from llama.cpp's converter, run packed, against the dense models that they were made from."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.llama_cpp import smollm2_gguf
from qx import QxConfig, load_tokenizer
from tests.corpus import relative_error
from tests.gguf.files import FOLDER, MODELS, edited, expected

QUESTIONS = {"What is the capital of France?": "Paris", "What is the capital of Japan?": "Tokyo"}
PASSAGE = (
    "A lighthouse is a tower that sends out light to guide ships at sea. The earliest were open fires on hilltops; "
    "later builders raised the fire on a platform so that it could be seen from farther away. In the nineteenth "
    "century, lenses made of many rings of glass gathered the light of a single lamp into a narrow beam. Most "
    "lighthouses now run without a keeper, and satellite navigation has made many of them unnecessary."
)


def load(path, dtype, **options):
    return AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, quantization_config=QxConfig(), dtype=dtype, **options
    )


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_match_the_dense_model(name):
    # Only eager attention applies Gemma 2's soft cap.
    model, values = load(FOLDER / f"{name}.gguf", torch.float32, attn_implementation="eager"), expected(name)
    ids, half = values["input_ids"], values["logits"].shape[1]
    assert relative_error(model(ids).logits[:, half:], values["logits"]) < 1e-4
    assert relative_error(model(ids[:, :half]).logits[:, -1], values["short_logits"]) < 1e-4


@torch.no_grad()
def test_a_stated_window_makes_a_mistral_that_forgets_beyond_it(tmp_path):
    values = expected("mistral")
    ids, half = values["input_ids"], values["logits"].shape[1]
    model = load(edited(tmp_path, "mistral", {"llama.attention.sliding_window": half}), torch.float32)
    logits = model(ids).logits
    assert type(model).__name__ == "MistralForCausalLM"
    assert relative_error(logits[:, half - 1], values["short_logits"]) < 1e-4
    assert relative_error(logits[:, half:], values["logits"]) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("type", ["Q4_0", "Q4_K_M", "Q8_0"])
@torch.no_grad()
def test_smollm2_answers_within_the_kl_budget(type, record_property):
    path = smollm2_gguf(type)
    tokenizer, model = load_tokenizer(path), load(path, "auto")
    assert model.dtype == torch.bfloat16
    for question, word in QUESTIONS.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        answer = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert word in tokenizer.decode(answer)

    ids = tokenizer(PASSAGE, return_tensors="pt")["input_ids"]
    exact = load(path, torch.float32)(ids).logits.log_softmax(-1)
    cache, steps = None, []
    for token in ids.split(1, dim=1):
        output = model(token, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        steps.append(output.logits)
    for phase, logits in (("prefill", model(ids).logits), ("decode", torch.cat(steps, dim=1))):
        divergence = (exact.exp() * (exact - logits.float().log_softmax(-1))).sum(-1).mean().item()
        record_property(f"{phase} KL", divergence)
        assert divergence <= 0.005
