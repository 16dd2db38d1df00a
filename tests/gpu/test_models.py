"""Whole models on a GPU."""

import pytest
import torch

from tests.corpus import about, corpus_folder, corpus_folders, expected, relative_error, tolerance
from tests.gpu.checks import HAS_GGUF

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("triton_backend"),
]
FOLDERS = [folder for folder in corpus_folders() if not folder.match("dense*")]


def load(folder, **options):
    from tests.transformers import helpers

    return helpers.load(folder, **options)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_logits_are_the_writers(device, folder):
    if about(folder).get("gguf_file") and not HAS_GGUF:
        pytest.skip("needs the gguf library, which GPU hosts may lack")
    model, values = load(folder, device_map=str(device)), expected(folder)
    with torch.no_grad():
        logits = model(values["input_ids"].to(device)).logits
    assert relative_error(logits.cpu(), values["logits"]) < tolerance(folder)


def test_lora_gradients_are_the_cpus_and_a_move_only_copies_bytes(device):
    from peft import LoraConfig, get_peft_model

    folder = corpus_folder("gptq-4bit-g32-asym-descact")
    model = get_peft_model(load(folder), LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    ids, before = expected(folder)["input_ids"], {name: value.clone() for name, value in model.state_dict().items()}

    def gradients(device):
        model.to(device).zero_grad()
        model(ids.to(device), labels=ids.to(device)).loss.backward()
        return torch.cat(
            [parameter.grad.flatten().cpu() for parameter in model.parameters() if parameter.requires_grad]
        )

    assert relative_error(gradients(device), gradients("cpu")) < 1e-3
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
