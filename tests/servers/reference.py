"""What the servers must agree with: transformers with qx, and PEFT for adapters, in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.engines import ENGINES
from qx import QxConfig

TOLERANCE = 1e-3  # of a log-probability
IDS = [1, 17, 45, 9, 33, 60, 21, 5, 50, 12, 40, 28]  # within the smallest vocabulary
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]

# Two workers then drive one engine each.
EACH_ENGINE = [pytest.param(engine, marks=pytest.mark.xdist_group(engine)) for engine in ENGINES]


def load(path):
    folder, options = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=QxConfig(), dtype=torch.float32, attn_implementation="eager", **options
    )


@torch.no_grad()
def logprobs(path, ids=IDS, adapter=None):
    """Of each token after the first, given those before it."""
    model = load(path)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()


def write_adapter(path, folder, targets, **options):
    """An adapter with random weights, large enough to move log-probabilities far beyond the tolerance."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, lora_alpha=4, target_modules=targets, **{"init_lora_weights": False} | options)
    get_peft_model(load(path), config).save_pretrained(folder, save_embedding_layers=False)
    return folder


def distance(actual, wanted):
    assert not isinstance(actual, str), actual
    return (torch.tensor(actual) - torch.tensor(wanted)).abs().max().item()
