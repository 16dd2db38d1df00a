"""What every image model must do beyond its language model's checks, on a folder with a GGUF file and its mmproj."""

import pickle

import numpy as np
import torch
import transformers
from PIL import Image

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.gguf import read_header
from quant_methods.checkpoint.gguf.writing.model import write_plan
from quant_methods.checkpoint.location import Location
from quant_methods.formats import find_weights
from qx import load_processor, load_tokenizer
from qx.quantizing.gguf_source import plan_mmproj, plan_model
from qx.quantizing.skeleton import Skeleton
from tests.corpus import expected
from tests.families import checks
from tests.families.checks import qx


class Pair(checks.Sample):
    flags = ()

    def __init__(self, folder):
        super().__init__(folder)
        values = expected(folder)
        self.mmproj = folder / self.facts["mmproj_file"]
        self.auto_class = transformers.AutoModelForImageTextToText
        self.inputs, self.wanted = {name: values[name] for name in self.facts["inputs"]}, values["logits"]


def picture(width=40, height=28, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def encode(processor):
    framed = getattr(processor, "vision_start_token", "") + processor.image_token
    return processor(text=[f"{framed}ab"], images=[[picture()]], return_tensors="pt")


def assert_equal(inputs, wanted):
    assert inputs.keys() == wanted.keys()
    for name, values in wanted.items():
        assert torch.equal(inputs[name], values), name


def check_stays_packed(pair):
    weights = find_weights(open_checkpoint(pair.file, mmproj_file=pair.mmproj.name))
    assert len(weights) > len(find_weights(open_checkpoint(pair.file)))
    stored = sum(tensor.nbytes for weight in weights.values() for tensor in weight.tensors.values())
    held = sum(tensor.nbytes for tensor in pair.load().parameters() if tensor.dtype == torch.uint8)
    assert 0.98 * stored < held < 1.25 * stored


def check_saving(pair, folder):
    processor = load_processor(pair.file)
    processor.save_pretrained(folder)
    checks.check_saving(pair, folder)
    assert_equal(encode(load_processor(folder)), encode(processor))
    assert_equal(encode(pickle.loads(pickle.dumps(processor))), encode(processor))


def check_dequantizing(pair, folder):
    checks.check_dequantizing(pair, folder)
    wanted = encode(load_processor(pair.file))
    assert_equal(encode(load_processor(folder)), wanted)
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    pixels = AutoImageProcessor.from_pretrained(folder)([picture()], return_tensors="pt")["pixel_values"]
    assert torch.equal(pixels, wanted["pixel_values"])


def write_back(pair, folder):
    pair.load(dtype=torch.bfloat16).save_pretrained(folder / "saved")
    load_processor(pair.file).save_pretrained(folder / "saved")
    qx("convert", folder / "saved", folder / "again.gguf", "--format", "gguf")
    return folder / "again.gguf", folder / "mmproj-again.gguf"


def check_writing(pair, folder):
    """The written mmproj has the keys and tensors of the source, which llama.cpp's converter wrote."""
    write_back(pair, folder)
    assert pair.error(pair.load(folder / "again.gguf")) < 1e-4
    written, source = read_header(folder / "mmproj-again.gguf"), read_header(pair.mmproj)
    if "mm.patch_merger.weight" in written.tensors:  # llama.cpp needs this row, which its converter may leave out
        model = pair.load()
        row = model.get_input_embeddings()(torch.tensor([model.config.image_break_token_id]))[0]
        assert torch.equal(written.tensors.pop("v.token_embd.img_break").stored().read(), row)
        source.tensors.pop("v.token_embd.img_break", None)
    assert written.tensors.keys() == {name for name in source.tensors if not name.startswith(("a.", "mm.a."))}
    for name, info in written.tensors.items():
        ours, theirs = info.stored().read(), source.tensors[name].stored().read()
        assert ours.shape == theirs.shape and torch.equal(ours.float(), theirs.float()), name
    # For Qwen, the converter fills these two with other numbers of the config, which no reader needs.
    miscopied = ("epsilon", "feed_forward_length") if "qwen" in source.metadata.get("clip.projector_type", "") else ()
    for key, value in source.metadata.items():
        if key.startswith("clip.") and "audio" not in key:
            assert written.metadata[key] == value or key.endswith(miscopied), key


def check_writing_dense(pair, dense, folder):
    """`dense` is the folder that the converter read."""
    skeleton = Skeleton(open_checkpoint(dense), "cpu")
    text = plan_model(skeleton, load_tokenizer(pair.file), None)
    write_plan(text, folder / "dense.gguf")
    write_plan(plan_mmproj(skeleton, text, Location(str(dense))), folder / "mmproj.gguf")
    assert pair.error(pair.load(folder / "dense.gguf")) < 1e-4


def check_generating(pair, folder, capsys):
    picture().save(folder / "one.png")
    picture(28, 52, seed=1).save(folder / "two.jpg")
    qx(
        "generate",
        pair.file,
        "--prompt",
        "ab",
        "--max-new-tokens",
        2,
        *(f"--image={path}" for path in folder.iterdir()),
    )
    assert "tokens in" in capsys.readouterr().err
