"""A packed model under accelerate, torch.compile and the trainers."""

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model
from transformers import StaticCache, Trainer, TrainingArguments

from qx import load_tokenizer
from tests.corpus import corpus_folder, relative_error
from tests.transformers.helpers import (
    ARCHITECTURES,
    GGUF,
    GPTQ,
    IDS,
    MOE,
    assert_same_bits,
    dense_twin,
    load,
    logits,
    packed_names,
    saved_tensors,
)
from tests.transformers.test_lora import EXPERTS, TIED_GGUF, gradients, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("source", [GPTQ, MOE, TIED_GGUF], ids=["gptq", "experts", "tied"])
def test_disk_offload_runs_and_saves(source, tmp_path):
    resident = load(source)
    budget = {"cpu": int(0.8 * resident.get_memory_footprint())}
    model = load(source, device_map="auto", max_memory=budget, offload_folder=tmp_path / "offload")
    assert "disk" in model.hf_device_map.values()
    assert sum(p.nbytes for p in model.parameters() if not p.is_meta) <= budget["cpu"]
    assert relative_error(logits(model), logits(resident)) < 1e-6
    model.save_pretrained(tmp_path / "offloaded"), resident.save_pretrained(tmp_path / "resident")
    assert_same_bits(saved_tensors(tmp_path / "offloaded"), saved_tensors(tmp_path / "resident"))


def test_cpu_offload_runs_and_refuses_to_become_dense():
    model = cpu_offload(load(MOE), "cpu")
    assert relative_error(logits(model), logits(load(MOE))) < 1e-6
    with pytest.raises(NotImplementedError, match="offloading"):
        model.dequantize()


def test_an_automatic_device_map_counts_packed_bytes():
    resident = load(GGUF)
    budget = 2 * resident.get_memory_footprint()
    assert budget < dense_twin(resident).get_memory_footprint()
    model = load(GGUF, device_map="auto", max_memory={"cpu": budget})
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_a_hook_on_an_expert_is_called():
    model, calls = load(MOE), []
    for name in packed_names(model):
        if ".experts." in name:
            model.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    assert relative_error(logits(model), logits(load(MOE))) < 1e-5
    assert calls


COMPILED = {
    "gptq": (GPTQ, None, {}),
    "scaled and tied embedding": (TIED_GGUF, None, {}),
    "experts": (MOE, None, {}),
    "lora": (GPTQ, "all-linear", {}),
    "dora": (GPTQ, ["q_proj"], {"use_dora": True}),
    "lora on experts": (MOE, EXPERTS, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("case", "backend"), [*((case, "aot_eager") for case in COMPILED), ("experts", "inductor")])
def test_decoding_compiles_whole_with_a_static_cache(case, backend):
    source, targets, options = COMPILED[case]
    model = load(source)
    model = with_lora(model, targets, **options) if targets else model
    torch.compiler.reset()
    step, cache = torch.compile(model, fullgraph=True, backend=backend), StaticCache(model.config, max_cache_len=16)
    with torch.no_grad():
        model(IDS[:, :5], past_key_values=cache)
        steps = [step(IDS[:, at : at + 1].clone(), past_key_values=cache).logits for at in range(5, 8)]
    assert relative_error(torch.cat(steps, 1), logits(model)[:, 5:]) < 1e-4


@pytest.mark.slow
def test_training_compiles_whole():
    eager, model = (with_lora(load(GPTQ), ["q_proj"]) for _ in range(2))
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert relative_error(gradients(model, IDS), gradients(eager, IDS)) < 1e-4


def arguments(folder, cls=TrainingArguments, **options):
    defaults = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    defaults |= {"learning_rate": 3e-3, "gradient_checkpointing": True, "use_cpu": True, "disable_tqdm": True}
    return cls(str(folder), report_to=[], **defaults | options)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train(base, folder, resume=None, **options):
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM"))
    trainer = Trainer(model, arguments(folder, **options), train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}] * 8)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize(("source", "reentrant"), [(GGUF, False), (MOE, True)])
def test_trainer_follows_the_dense_model_and_resumes(source, reentrant, tmp_path):
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    packed = train(load(source), tmp_path / "packed", **options)
    dense = train(dense_twin(load(source)), tmp_path / "dense", **options)
    assert losses(packed) == pytest.approx(losses(dense), rel=1e-3) and losses(packed)[-1] < losses(packed)[0]
    resumed = train(load(source), tmp_path / "resumed", tmp_path / "packed" / "checkpoint-2", **options)
    assert relative_error(logits(resumed.model.eval()), logits(packed.model.eval())) < 1e-5


@pytest.mark.parametrize("source", [GPTQ, MOE, ARCHITECTURES / "gpt2.gguf"], ids=["gptq", "experts", "conv1d"])
def test_autocast(source):
    model, computed = load(source), []
    first = next(model.get_submodule(name) for name in sorted(packed_names(model)) if "attn" in name)
    first.register_forward_hook(lambda module, inputs, output: computed.append(output.dtype))
    model = with_lora(model, ["o_proj", "c_fc"])
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(IDS, labels=IDS).loss
    loss.backward()
    assert computed == [torch.bfloat16]
    assert loss.item() == pytest.approx(model(IDS, labels=IDS).loss.item(), rel=0.02)
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters() if p.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize("source", [GPTQ, GGUF, MOE])
def test_sft_trainer(source, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    def run(base, resume=None):
        trainer = SFTTrainer(
            base,
            arguments(tmp_path, SFTConfig, bf16=True),
            train_dataset=Dataset.from_dict({"input_ids": IDS.tolist() * 8}),
            processing_class=load_tokenizer(corpus_folder("dense-llama")),
            peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train(resume_from_checkpoint=resume)
        return losses(trainer)

    base = load(source, torch.bfloat16)
    start, count = base(IDS, labels=IDS).loss.item(), len(packed_names(base))
    history = run(base)
    assert history[0] == pytest.approx(start, rel=0.02) and history[-1] < history[0]
    assert len(packed_names(base)) == count
    assert run(load(source, torch.bfloat16), tmp_path / "checkpoint-2") == pytest.approx(history, rel=1e-3)
