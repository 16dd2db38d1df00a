"""What `qx quantize` and `qx dequantize` must do for a tiny model of any type. Stock transformers is the judge."""

import argparse
import re
from functools import cached_property
from unittest.mock import patch

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from qx.cli import dequantize as command
from qx.quantizing import Recipe, calibration, folders, quantize
from qx.transformers.experts import is_stacked, stacked_names
from qx.transformers.modules import PackedModule
from tests.corpus import relative_error
from tests.models import checks

ROWS = torch.randint(3, 190, (6, 48), generator=torch.Generator().manual_seed(2))


def usual_error(found, wanted):
    """Of the median token, since a router may choose other experts for a few."""
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


class Conversions:
    def __init__(self, tiny, folder):
        self.tiny, self.folder = tiny, folder
        self.dense = folder / "dense"
        tiny.build(self.dense)
        self.wanted = tiny.run(self.stock(self.dense))

    def stock(self, folder):
        return checks.stock(self.tiny, folder)

    def packed(self, folder):
        return checks.packed(self.tiny, folder)

    def dequantized(self, source, name, *options):
        """Stock transformers' output on the result. A refusal is raised."""
        dequantize(source, self.folder / name, "--dtype", "float32", *options)
        return self.tiny.run(self.stock(self.folder / name))

    def copy(self):
        """Weights are compared, not outputs: a product's last bit depends on where in its file a matrix lies."""
        assert relative_error(self.dequantized(self.dense, "copy"), self.wanted) < 1e-5
        found, wanted = (self.stock(folder).state_dict() for folder in (self.folder / "copy", self.dense))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)

    @cached_property
    def rounded(self):
        quantize(self.dense, self.folder / "rounded", Recipe("gptq", 8, "rtn"))
        return self.folder / "rounded"

    def round_trip(self):
        found = self.dequantized(self.rounded, "plain")
        assert 0 < usual_error(found, self.wanted) < 0.06
        assert relative_error(self.tiny.run(self.packed(self.rounded)), found) < 1e-4

    def fp8(self):
        wanted = self.tiny.run(checks.check_fp8(self.tiny, self.folder))
        assert relative_error(self.dequantized(self.folder / "fp8", "from-fp8"), wanted) < 1e-4

    def adapter_on_packed(self):
        model = self.packed(self.rounded)
        names = [name for name, m in model.named_modules() if isinstance(m, PackedModule) and _takes_lora(name, m)]
        self._merge(model, self.rounded, "on-packed", target_modules=_exactly(names))

    def adapter_on_dense(self):
        """On every linear layer and stack, and with a trained copy of a norm. It is merged into both checkpoints."""
        model = self.stock(self.dense)
        modules = dict(model.named_modules())
        mixtures = {name: stacked_names(module) for name, module in modules.items() if is_stacked(module)}
        stacks = [f"{name}.{stack}" for name, names in mixtures.items() for stack in names if "." not in stack]
        called = self._called_modules(model)
        names = [name for name, module in modules.items() if _takes_lora(name, module) and module in called]
        norms = [name for name, m in modules.items() if "Norm" in type(m).__name__ and list(m.parameters(False))]
        options = {"target_modules": _exactly(names), "target_parameters": stacks, "modules_to_save": norms[:1]}
        wanted = self._merge(model, self.dense, "on-dense", **options)
        assert usual_error(self.dequantized(self.rounded, "both", "--adapter", self.folder / "on-dense"), wanted) < 0.06

    def _called_modules(self, model):
        """A model that multiplies by a layer's weight itself passes its adapter by, until that is merged."""
        called = set()
        with nn.modules.module.register_module_forward_pre_hook(lambda module, inputs: called.add(module)):
            self.tiny.run(model)
        return called

    def _merge(self, model, source, name, **options):
        before = self.tiny.run(model)
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
        for key, parameter in adapted.named_parameters():
            if parameter.requires_grad and "lora_A" not in key:
                parameter.data += 0.05 * torch.randn_like(parameter)
        adapted.save_pretrained(self.folder / name)
        wanted = self.tiny.run(model)
        assert relative_error(before, wanted) > 1e-3
        assert (
            relative_error(self.dequantized(source, f"{name}-merged", "--adapter", self.folder / name), wanted) < 1e-4
        )
        return wanted

    def gptq(self):
        """In several batches. The last block is calibrated on what the written model gives it."""
        calls, gather = [], folders.gather_hessians

        def spy(layers, call):
            calls.append(call)
            return gather(layers, call)

        with patch.object(calibration, "BATCH_TOKENS", 150), patch.object(folders, "gather_hessians", spy):
            quantize(self.dense, self.folder / "gptq", Recipe("gptq", 8), calibration=ROWS)
        self.rounded = self.folder / "gptq"  # for the other checks
        model = self.packed(self.rounded)
        assert usual_error(self.tiny.run(model), self.wanted) < 0.06
        assert bool(calls) == (model.main_input_name == "input_ids")
        if calls:
            wanted = calibration._floats(calls[-1].batches[-1])
            visits = _visits(model, type(calls[-1].forward.__self__), ROWS[4:])
            if all(len(arguments) == 1 for arguments in visits):  # a block that runs again runs dense in calibration
                torch.testing.assert_close(visits[-1][0], wanted, rtol=1e-3, atol=1e-3)

    def awq(self):
        """With its scales folded in and nothing rounded, the model is the same."""
        rounding = folders.quantize_layer

        def finely(name, weight, hessian, scheme, recipe):
            return rounding(name, weight, None, scheme._replace(bits=8), Recipe("gptq", 8, "rtn"))

        def config(format, schemes, dense):
            return settings("gptq", {name: scheme._replace(bits=8) for name, scheme in schemes.items()}, dense)

        settings = folders.quantization_config
        with patch.object(folders, "quantize_layer", finely), patch.object(folders, "quantization_config", config):
            quantize(self.dense, self.folder / "folded", Recipe("awq"), calibration=ROWS[:2])
        assert usual_error(self.tiny.run(self.packed(self.folder / "folded")), self.wanted) < 0.06

    def exl3(self):
        quantize(self.dense, self.folder / "exl3", Recipe("exl3", 8), calibration=ROWS)
        found = self.tiny.run(self.packed(self.folder / "exl3"))
        assert usual_error(found, self.wanted) < 0.15
        assert relative_error(self.dequantized(self.folder / "exl3", "unpadded"), found) < 2e-3


def dequantize(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args(list(map(str, arguments))))


def _takes_lora(name, module):
    """PEFT adds its product to the output, which a layer's own forward may not allow, nor Mamba's."""
    kind = getattr(module, "dense_class", type(module))
    is_plain = kind in (nn.Linear, Conv1D) or kind.__name__ == "FalconLinear"
    return is_plain and not name.endswith(("mixer.out_proj", "mamba.out_proj", "dt_proj"))


def _exactly(names):
    """PEFT takes a list for endings, and GIT's head `output` is also the ending of its blocks' parts."""
    return "|".join(map(re.escape, names)) if "output" in names else names


@torch.no_grad()
def _visits(model, block_class, ids):
    """For each block, its arguments on each call."""
    seen = {}

    def note(module, args, kwargs):
        seen.setdefault(module, []).append([tensor.clone() for tensor in calibration._floats([args, kwargs])])

    for module in model.modules():
        if type(module) is block_class:
            module.register_forward_pre_hook(note, with_kwargs=True)
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    shifted = {"decoder_input_ids": nn.functional.pad(ids[:, :-1], (1, 0), value=start)}
    model(input_ids=ids, use_cache=False, **(shifted if model.config.is_encoder_decoder else {}))
    return list(seen.values())
