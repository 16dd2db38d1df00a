"""A tiny random model, converted by llama.cpp, as a folder that `checks.Sample` reads.

The weights lie on the grid of the type that they are stored in, so the conversion loses nothing and the expected
output owes nothing to any GGUF reader.
"""

import copy
import hashlib
import json
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks import llama_cpp
from tests.families import published

TOKENS = ["<pad>", "<s>", "</s>", "ab", *sorted(ByteLevel.alphabet())]
VOCABULARY = 288
POSITIONS = 20
_converter_modules = {}


@dataclass(frozen=True)
class Case:
    model_class: str  # in transformers
    settings: dict  # of its config
    type: str = "q8_0"  # the converter's --outtype, or in capitals a type of llama-quantize
    auto_class: str = "AutoModelForCausalLM"
    flags: tuple = ()  # of the converter, as `fuse_qkv`
    published: dict = field(default_factory=dict)  # where published config.json files differ. `...` drops a key.
    damped: tuple = ()  # endings of the tensors that are kept small, so that a deep model does not amplify rounding
    # These make the files of older converters, and of checkpoints that transformers does not save.
    architecture: str = ""  # in place of the converter's, where another's converter gives the same tensors
    keys: dict = field(default_factory=dict)  # set in the file, without the architecture's name. None drops one.
    unchanged: dict = field(default_factory=dict)  # the file's names for tensors that it takes as they are, by ending
    extra: dict = field(default_factory=dict)  # the shapes of the checkpoint's tensors that the model does not use
    layout: str = ""  # the function of `published` that the checkpoint goes through
    mxfp4_experts: bool = False  # the converter takes them in no other form

    @property
    def is_packed(self):
        return self.type not in ("f32", "f16", "bf16")

    def but(self, settings=None, **changes):
        return replace(self, settings=self.settings | (settings or {}), **changes)


def sample_folder(name, case):
    code = Path(__file__).read_text() + (Path(published.__file__).read_text() if case.layout else "")
    recipe = f"{case}{transformers.__version__}{llama_cpp.VERSION}{code}"
    key = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    return llama_cpp.cached(f"converted/{name}-{key}", lambda folder: _make(case, folder))


def dense_config(case):
    return getattr(transformers, case.model_class).config_class(**copy.deepcopy(case.settings))


def random_matrix(shape, type="q8_0"):
    """Any 16 neighbours in a row or a column reach the extreme code, so a quantizer finds the scale used here."""
    largest, extreme, scale = (7, -8, 2**-5) if type == "Q4_0" else (127, -127, 2**-9)
    codes = torch.randint(-largest, largest + 1, shape)
    diagonals = (torch.arange(shape[-2])[:, None] + torch.arange(shape[-1])) % 16 == 0
    signs = 2 * torch.randint(2, shape) - 1
    if type == "Q4_0":  # its scale takes the sign of the extreme value
        signs = torch.ones_like(signs)
    return torch.where(diagonals, extreme * signs, codes) * scale


@torch.no_grad()
def randomize(model, type="q8_0", damped=(), mxfp4_experts=False):
    """Norms, biases and stored buffers move too, so that each affects the output."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek-V4's experts for each token
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif mxfp4_experts and ".experts." in name:
            tensor.copy_(published.MXFP4[torch.randint(len(published.MXFP4), tensor.shape)])
        elif tensor.ndim > 1:
            tensor.copy_(random_matrix(tensor.shape, type))
        elif tensor.ndim:
            tensor += torch.randn_like(tensor) / 4
        if name.endswith(damped):
            tensor /= 8
    return model.eval()


@contextmanager
def converter():
    """llama.cpp's package `conversion`. Meanwhile `gguf` is llama.cpp's own, which is newer than the installed one."""

    def take_modules():
        names = [name for name in sys.modules if name.partition(".")[0] in ("gguf", "conversion")]
        return {name: sys.modules.pop(name) for name in names}

    installed, source = take_modules(), llama_cpp.source()
    sys.modules.update(_converter_modules)
    try:
        with mock.patch.object(sys, "path", [str(source), str(source / "gguf-py"), *sys.path]):
            import conversion

            yield conversion
    finally:
        _converter_modules.update(take_modules())
        sys.modules.update(installed)


def convert(case, config, source, out):
    """Write the text model in the folder `source`, whose config is this dict, with a vocabulary of bytes."""
    config = {key: value for key, value in (config | case.published).items() if value is not ...}
    with (
        converter() as conversion,
        mock.patch.object(conversion.ModelBase, "load_hparams", lambda *_, **__: copy.deepcopy(config)),
    ):
        import gguf

        architecture = conversion.get_model_architecture(config, conversion.ModelType.TEXT)
        type = "F32" if case.type.isupper() else case.type.upper()
        file_type = gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"]
        options = {flag: True for flag in case.flags if flag != "no_mtp"} | {"hparams": copy.deepcopy(config)}
        converted = source / "converted.gguf"
        model_class = conversion.get_model_class(architecture)
        model_class.no_mtp = "no_mtp" in case.flags
        model = model_class(source, file_type, converted, eager=True, **options)
        model = getattr(model, "impl", model)
        model.gguf_writer.arch = case.architecture or model.gguf_writer.arch
        model.gguf_writer.add_architecture()
        model.set_vocab = lambda: _finish_metadata(case, model, gguf)  # the converter's last step
        _keep_unchanged(case, model)
        model.write()
    if case.type.isupper():
        return llama_cpp.quantize(converted, out, case.type, "--pure")
    return converted.rename(out)


def _keep_unchanged(case, model):
    modify_tensors = model.modify_tensors

    def modify(tensor, name, block):
        kept = [(f"blk.{block}.{new}", tensor) for ending, new in case.unchanged.items() if name.endswith(ending)]
        # StableLM's converter returns its stacked norms from a generator, which older releases did not lose.
        returned = yield from kept or modify_tensors(tensor, name, block)
        yield from returned or ()

    model.modify_tensors = modify


def _finish_metadata(case, model, gguf):
    writer, fillers = model.gguf_writer, range(len(TOKENS), model.hparams["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS + [f"[PAD{index}]" for index in fillers])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL] * 3 + [kinds.NORMAL] * (len(TOKENS) - 3) + [kinds.UNUSED] * len(fillers))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if "type_vocab_size" in model.hparams:
        writer.add_pad_token_id(0)
        writer.add_token_type_count(model.hparams["type_vocab_size"])
    for key, value in case.keys.items():
        writer.kv_data[0].pop(f"{writer.arch}.{key}", None)
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{writer.arch}.{key}", value, kind)


@torch.no_grad()
def _make(case, folder):
    model_class = getattr(transformers, case.model_class)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = model_class._from_config(dense_config(case), attn_implementation="eager")
        randomize(model, case.type, case.damped, case.mxfp4_experts)
        extra = {name: random_matrix(shape) if shape[1:] else torch.rand(shape) for name, shape in case.extra.items()}
        inputs = {"input_ids": torch.randint(3, len(TOKENS), (1, POSITIONS))}
        if case.auto_class == "AutoModelForSeq2SeqLM":
            inputs["decoder_input_ids"] = torch.randint(3, len(TOKENS), (1, POSITIONS // 2))
    result = model(**inputs)
    output = "logits" if "logits" in result else "last_hidden_state"
    (folder / "expected").mkdir(parents=True)
    save_file(inputs | {output: result[output].contiguous()}, folder / "expected" / "values.safetensors")
    about = {"gguf_file": "tiny.gguf", "auto_class": case.auto_class, "inputs": list(inputs), "output": output}
    (folder / "about.json").write_text(json.dumps(about))

    source = folder.with_name("dense")  # in the cache's scratch folder
    model.save_pretrained(source)
    tensors = load_file(source / "model.safetensors") | extra
    save_file(getattr(published, case.layout)(tensors) if case.layout else tensors, source / "model.safetensors")
    shutil.copy(source / "config.json", folder / "expected")
    tokens = {"model": {"type": "WordPiece", "vocab": list(range(VOCABULARY))}, "added_tokens": []}
    (source / "tokenizer.json").write_text(json.dumps(tokens))  # some converters count its tokens, or ask its kind
    convert(case, model.config.to_dict(), source, folder / "tiny.gguf")
