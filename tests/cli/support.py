import json
import shutil
import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from qx.cli import main
from tests.corpus import about

QX = [sys.executable, "-m", "qx.cli"]


def qx(*arguments):
    return main([str(argument) for argument in arguments])


def model_path(folder):
    return folder / about(folder).get("gguf_file", "")


def read_tensors(folder):
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def stock_logits(folder, input_ids):
    """With plain transformers, which must find every tensor that it wants and no other."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    assert not hasattr(model.config, "quantization_config")
    with torch.no_grad():
        return model(input_ids).logits


def edited_copy(folder, target, edit_tensors=None, file="config.json", **config):
    shutil.copytree(folder, target, copy_function=shutil.copyfile)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | config))
    if edit_tensors:
        (path,) = target.glob("*.safetensors")
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        edit_tensors(tensors)
        save_file(tensors, path)
    return target


def error_line(capsys):
    """The one line that a failed command printed, apart from its progress."""
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.endswith("%")]
    assert line.startswith("qx: error: ")
    return line
