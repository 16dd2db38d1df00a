"""What a tiny model of any type must go through. The reference is always stock transformers."""

import re
from types import SimpleNamespace

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from quant_methods.families.names import is_multimodal, is_router
from qx import QxConfig
from tests.corpus import relative_error
from tests.transformers.helpers import ROUND, assert_same_bits, edited, packed_names, saved_tensors

BLOCK = 32


def packed(tiny, folder, dtype=torch.float32, **settings):
    return tiny.auto_class.from_pretrained(folder, quantization_config=QxConfig(**settings), dtype=dtype)


def stock(tiny, folder, dtype=torch.float32):
    model, report = tiny.auto_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_close(found, wanted, limit=1e-4):
    assert found.shape == wanted.shape
    assert relative_error(found, wanted) < limit


def assert_saves_as(tiny, model, source, target):
    model.save_pretrained(target)
    assert_same_bits(saved_tensors(target), saved_tensors(source))
    assert_close(tiny.run(packed(tiny, target)), tiny.run(model), 1e-6)


def check_rounding(tiny, folder):
    """Takes `folder / "dense"`, and leaves "gptq" and its dense equal "plain" beside it."""
    model = packed(tiny, folder / "dense", **ROUND)
    names, found = packed_names(model), tiny.run(model)
    assert names
    model.save_pretrained(folder / "gptq")
    again = packed(tiny, folder / "gptq")
    assert packed_names(again) == names
    assert_close(tiny.run(again), found, 1e-6)
    assert_saves_as(tiny, again, folder / "gptq", folder / "again")

    again.dequantize().save_pretrained(folder / "plain")
    plain = stock(tiny, folder / "plain")
    assert_close(found, tiny.run(plain))
    original = stock(tiny, folder / "dense").state_dict()
    for name, values in plain.state_dict().items():
        assert values.equal(original[name]) or relative_error(values, original[name]) < 0.01, name
    return model


def _is_quantized_by_vendors(key, tensor):
    in_layer = re.search(r"\.\d+\.", key) and not re.search(r"(norm|embed|emb\.|conv1d|bias)\w*\.?\w*$", key)
    is_matrix = tensor.ndim == 2 and key.endswith(".weight") and not is_router(key)
    is_stack = tensor.ndim == 3 and re.search(r"experts\.\w+_proj$|_moe\.(in|out)put_linear\.weight$", key)
    fits = all(size % BLOCK == 0 for size in tensor.shape[-2:])
    return in_layer and (is_matrix or is_stack) and fits and not is_multimodal(key)


def check_fp8(tiny, folder):
    """transformers' own quantizer writes the blocks, under the names that the model is saved with."""
    config = FineGrainedFP8Config(weight_block_size=(BLOCK, BLOCK))
    quantizer, values = Fp8Quantize(SimpleNamespace(quantization_config=config)), {}

    def quantize(tensors):
        for key in [key for key, tensor in tensors.items() if _is_quantized_by_vendors(key, tensor)]:
            written = quantizer.convert({key: [tensors[key]]})
            (scales,) = (tensor for name, tensor in written.items() if name != key)
            values[key] = written[key].float() * scales.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)
            tensors |= written

    described = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    source = edited(folder / "dense", folder / "fp8", quantize, quantization_config=described)
    reference = stock(tiny, edited(folder / "dense", folder / "fp8-values", lambda tensors: tensors.update(values)))
    model = packed(tiny, source)
    assert packed_names(model)
    assert_close(tiny.run(model), tiny.run(reference))
    assert_saves_as(tiny, model, source, folder / "fp8-again")
    return model


def _typical_error(found, wanted):
    """Of a token. A router that rounding tips over changes a few tokens entirely."""
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


def check_16_bits(tiny, folder, dtype):
    """Rounding activations to int8 adds up to 1% a layer to what the dtype itself costs the dense model."""
    wanted = tiny.run(stock(tiny, folder / "plain"))
    dense = stock(tiny, folder / "plain", dtype)
    if tiny.model_type == "deepseek_v4":  # in float16, stock transformers fails on the layers that it keeps in float32
        for layer in dense.modules():
            layer.to(dtype if type(layer) is nn.Linear else None)
    own_error = _typical_error(tiny.run(dense), wanted)
    exact, model = packed(tiny, folder / "gptq", dtype, exact=True), packed(tiny, folder / "gptq", dtype)
    assert model.dtype == next(model.parameters()).dtype == dtype
    assert _typical_error(tiny.run(exact), wanted) < 3 * own_error
    assert _typical_error(tiny.run(model), wanted) < 3 * own_error + 0.1
    return model


def check_generating(tiny, model):
    """The first step's scores are those of a plain call, and the steps on the cache are finite."""
    inputs = tiny.inputs(model)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}
    output = model.generate(**inputs, **options, return_dict_in_generate=True)
    steps = torch.stack(output.logits, 1)
    assert steps.shape[1] == 3
    assert steps.isfinite().all()
    if not model.config.is_encoder_decoder:  # whose prompt gains a start token
        assert_close(steps[:, 0].float(), tiny.run(model)[:, -1], 0.1)


def check_lora(tiny, folder):
    """One step on every packed linear layer lowers the loss, and survives saving, reloading and merging."""
    base = packed(tiny, folder / "gptq")
    layers = {name: base.get_submodule(name) for name in packed_names(base)}
    plain = [name for name, layer in layers.items() if layer.dense_class is nn.Linear]
    leaves = {name.rpartition(".")[2] for name in plain} - {"out_proj"}  # PEFT refuses Mamba's
    targets = rf"(?!.*(vision|visual|audio)).*\.({'|'.join(sorted(leaves))})"
    model = get_peft_model(base, LoraConfig(r=4, target_modules=targets))
    inputs = tiny.inputs(base)

    def loss():
        logits = model(**inputs).logits[0]
        return nn.functional.cross_entropy(logits, torch.arange(len(logits)))

    before = loss()
    before.backward()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    has_experts = any(".experts.0." in name for name in layers)
    assert has_experts == any(
        ".experts." in name and p.grad is not None and p.grad.any() for name, p in trained.items()
    )
    torch.optim.Adam(trained.values(), lr=1e-3).step()
    assert loss() < before

    wanted = tiny.run(model)
    model.save_pretrained(folder / "adapter")
    assert_close(tiny.run(PeftModel.from_pretrained(packed(tiny, folder / "gptq"), folder / "adapter")), wanted)
    model.merge_and_unload().save_pretrained(folder / "merged")
    assert_close(tiny.run(packed(tiny, folder / "merged")), wanted)
