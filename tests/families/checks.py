"""What every family must do, on a folder that holds a GGUF file, about.json and the dense model's output."""

import inspect
from dataclasses import replace
from unittest import mock

import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.gguf import read_header
from quant_methods.checkpoint.gguf.writing.model import write_plan
from quant_methods.formats import find_weights
from quant_methods.kernels import ops
from qx import QxConfig, load_tokenizer
from qx.cli import main
from qx.exporting import dense_checkpoint
from qx.quantizing.gguf_source import plan_model
from qx.quantizing.skeleton import Skeleton
from tests.corpus import about, expected, relative_error
from tests.gguf import llama
from tests.replays import counting_runs, own_code

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Sample:
    """The text model of a folder. One with a projector gives its text-only inputs and output."""

    flags = ("--no-mmproj",)

    def __init__(self, folder):
        facts, values = about(folder), expected(folder)
        self.folder, self.file, self.facts = folder, folder / facts["gguf_file"], facts
        self.auto_class = getattr(transformers, facts.get("auto_class", "AutoModelForCausalLM"))
        self.output = facts.get("output", "logits")
        self.inputs = {name: values[name] for name in facts.get("inputs", ["input_ids"])}
        self.wanted = values[self.output]
        if "text_logits" in values:
            self.auto_class = transformers.AutoModelForCausalLM
            self.inputs, self.wanted = {"input_ids": values["text_input_ids"]}, values["text_logits"]

    def load(self, path=None, dtype=torch.float32):
        return self.auto_class.from_pretrained(path or self.file, quantization_config=QxConfig(), dtype=dtype)

    def load_stock(self, path):
        model, report = self.auto_class.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
        assert {key for key in report["missing_keys"] if not key.startswith("pooler.")} == set()  # GGUF has none
        assert not report["unexpected_keys"]
        return model

    def run(self, model):
        return getattr(model(**self.inputs), self.output)

    @torch.no_grad()
    def error(self, model, wanted=None):
        return relative_error(self.run(model.eval()), self.wanted if wanted is None else wanted)

    def in_llama_cpp(self, path, lora=None):
        ids = self.inputs["input_ids"][0].tolist()
        if self.output != "logits":
            return llama.hidden_states(path, ids, lora=lora)
        if "decoder_input_ids" in self.inputs:
            return llama.logits(path, self.inputs["decoder_input_ids"][0].tolist(), ids, lora=lora)
        return llama.logits(path, ids, lora=lora)


def qx(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def check_output(sample):
    assert sample.error(sample.load()) < 1e-4


def check_stays_packed(sample):
    """Every matrix that the file packs is packed in the model. Rows are padded to 16, which tiny layers feel."""
    weights = find_weights(open_checkpoint(sample.file))
    stored = sum(tensor.nbytes for weight in weights.values() for tensor in weight.tensors.values())
    may_be_dense = sum(weight.layout.nbytes for name, weight in weights.items() if name.endswith("kv_b_proj"))
    held = sum(tensor.nbytes for tensor in sample.load().parameters() if tensor.dtype == torch.uint8)
    assert 0.9 * stored < held < 1.25 * stored + may_be_dense


@torch.no_grad()
def check_default_dtype(sample):
    """These random models amplify rounding, and a router may change its choice. So the median position counts."""
    model = sample.load(dtype="auto")
    assert model.dtype == torch.bfloat16
    errors = (sample.run(model).float() - sample.wanted).norm(dim=-1) / sample.wanted.norm(dim=-1)
    assert errors.median() < 0.15
    if model.can_generate():
        prompt = sample.inputs["input_ids"][:1, :4]
        assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False).shape[1] in (4, 7)


@torch.no_grad()
def check_replay(sample):
    """Token by token, it is as near the dense model with replay as without. Returns its type if none was replayed."""
    if sample.auto_class is not transformers.AutoModelForCausalLM:
        return None
    ids = sample.inputs["input_ids"]
    pieces = [slice(0, 2), *(slice(at, at + 1) for at in range(2, ids.shape[1]))]

    def typical_error(model):
        names = inspect.signature(model.forward).parameters
        options = {next(name for name in CACHE_NAMES if name in names): transformers.DynamicCache(config=model.config)}
        found = []
        for piece in pieces:
            if "position_ids" in names:  # Bamba does not count them itself
                options["position_ids"] = torch.arange(ids.shape[1])[None, piece]
            found.append(model(ids[:, piece], use_cache=True, **options).logits.float())
        return ((torch.cat(found, 1) - sample.wanted).norm(dim=-1) / sample.wanted.norm(dim=-1))[:, 3:].median()

    model = sample.load(dtype=torch.bfloat16)
    with own_code():
        own_error = typical_error(model)
    with counting_runs() as runs:
        assert typical_error(model) < 1.25 * own_error + 0.002
    # Rounding can tip a router, and a recurrent state then carries that along. So here there is little of it.
    with mock.patch.object(ops, "ALWAYS_EXACT", True):
        assert typical_error(sample.load(dtype=torch.float16)) < 0.02
    return None if runs else model.config.model_type


def check_saving(sample, folder):
    sample.load(dtype=torch.bfloat16).save_pretrained(folder)
    assert sample.error(sample.load(folder)) < 1e-4


def check_dequantizing(sample, folder):
    qx("inspect", sample.file, *sample.flags, "--verify")
    qx("dequantize", sample.file, folder, *sample.flags, "--dtype", "float32")
    assert sample.error(sample.load_stock(folder)) < 1e-4


def check_training(sample, folder):
    """A step on all linear layers lowers the loss, and the merged export computes what the adapted model does."""
    model = sample.load()
    head = model.get_output_embeddings()
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    ]
    # PEFT refuses Mamba's `out_proj`, and some models multiply by a router's or `dt_proj`'s weight themselves.
    # Nor can it adapt DeepSeek-V4's grouped `o_a_proj`.
    left_out = ("mamba.out_proj", "mixer.out_proj", "dt_proj", "router", "o_a_proj")
    names = [name for name in names if not name.endswith(left_out)]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=names)).eval()
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-4)
    before = sample.run(model).square().mean()
    before.backward()
    optimizer.step()
    adapted = sample.run(model).detach()
    assert adapted.square().mean() < before
    model.save_pretrained(folder / "adapter")
    options = (*sample.flags, "--dtype", "float32", "--adapter", folder / "adapter")
    qx("dequantize", sample.file, folder / "merged", *options)
    assert sample.error(sample.load_stock(folder / "merged"), adapted) < min(1e-4, sample.error(model) / 4)


def written_back(sample, folder):
    sample.load(dtype=torch.bfloat16).save_pretrained(folder / "saved")
    load_tokenizer(sample.file).save_pretrained(folder / "saved")
    qx("convert", folder / "saved", folder / "again.gguf", "--format", "gguf")
    return folder / "again.gguf"


def check_writing(sample, folder):
    again = written_back(sample, folder)
    assert sample.error(sample.load(again)) < 1e-4
    written, source = read_header(again).tensors, read_header(sample.file).tensors
    for name in written.keys() & source.keys():
        is_filler = not written[name].is_packed and not written[name].stored().read().any()  # see spec.Unused
        if source[name].is_packed and not is_filler:
            assert torch.equal(written[name].stored().read().flatten(), source[name].stored().read().flatten()), name


def check_in_llama_cpp(sample, folder):
    assert relative_error(sample.in_llama_cpp(written_back(sample, folder)), sample.in_llama_cpp(sample.file)) < 1e-4


def check_writing_dense(sample, folder):
    """The dense model, with the config that transformers saved for it, becomes a file that computes the same."""
    source = open_checkpoint(sample.file)
    dense, config = dense_checkpoint(source, "float32"), sample.folder / "expected" / "config.json"
    if config.exists() and "text_config" not in read_json(config):
        dense = replace(dense, config=read_json(config))
    plan = plan_model(Skeleton(dense, "cpu"), load_tokenizer(sample.file), source.generation_config)
    write_plan(plan, folder / "dense.gguf")
    assert sample.error(sample.load(folder / "dense.gguf")) < 1e-4


def check_tokenizer(sample):
    facts = sample.facts["tokenizer"]
    assert load_tokenizer(sample.file).encode(facts["text"], add_special_tokens=False) == facts["ids"]
