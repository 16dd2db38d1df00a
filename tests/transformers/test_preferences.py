"""TRL's trainers for preferences on packed bases, each beside the same run on the dequantized model."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, set_seed
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from qx import QxConfig, load_tokenizer
from tests.corpus import about, corpus_folder, relative_error
from tests.transformers.helpers import GGUF, GPTQ, dense_twin, load, logits, packed_names

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

PAIRS = [{"prompt": f"Line {n} says", "chosen": " that it is open.", "rejected": f" no, {n}!"} for n in range(4)]
SETTINGS = {"max_steps": 6, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1}
SETTINGS |= {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
CASES = pytest.mark.parametrize(("source", "dtype"), [(GPTQ, torch.float32), (GGUF, torch.bfloat16)], ids=str)


def gguf_option(source):
    return {"gguf_file": about(corpus_folder(source)).get("gguf_file")}


def trained(trainer_class, config_class, model, source, task, folder):
    """The trainer, and the loss of each step."""
    set_seed(0)
    trainer = trainer_class(
        model=model,
        args=config_class(str(folder), bf16=model.dtype == torch.bfloat16, **SETTINGS),
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=load_tokenizer(corpus_folder(source), **gguf_option(source)),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type=task),
    )
    trainer.train()
    return trainer, torch.tensor([step["loss"] for step in trainer.state.log_history if "loss" in step])


def assert_learns_alike(losses, dense_losses, dtype):
    assert losses[-1] < 0.9 * losses[0]
    assert relative_error(losses, dense_losses) < (1e-3 if dtype == torch.float32 else 0.05)


@CASES
def test_dpo_takes_the_packed_base_as_its_reference(source, dtype, tmp_path):
    model = load(source, dtype)
    _, dense_losses = trained(DPOTrainer, DPOConfig, dense_twin(model), source, "CAUSAL_LM", tmp_path)
    trainer, losses = trained(DPOTrainer, DPOConfig, model, source, "CAUSAL_LM", tmp_path)
    assert_learns_alike(losses, dense_losses, dtype)
    assert trainer.ref_model is None and packed_names(trainer.model)


@CASES
def test_a_reward_model_trains_and_loads_again(source, dtype, tmp_path):
    def classifier():
        options = {"quantization_config": QxConfig(), "num_labels": 1, "dtype": dtype, **gguf_option(source)}
        return AutoModelForSequenceClassification.from_pretrained(corpus_folder(source), **options)

    model = classifier()
    _, dense_losses = trained(RewardTrainer, RewardConfig, dense_twin(model), source, "SEQ_CLS", tmp_path)
    trainer, losses = trained(RewardTrainer, RewardConfig, model, source, "SEQ_CLS", tmp_path)
    assert_learns_alike(losses, dense_losses, dtype)
    assert packed_names(trainer.model)

    trainer.save_model(tmp_path / "adapter")
    again = classifier()
    again.load_adapter(str(tmp_path / "adapter"))
    assert relative_error(logits(again), logits(trainer.model.eval())) < (1e-5 if dtype == torch.float32 else 0.05)
