"""Run by test_guest.py. It watches transformers and PEFT while qx is imported, used and switched on."""

import sys
from pathlib import Path

import peft
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoProcessor, AutoTokenizer  # noqa: F401

CORPUS = Path(__file__).parents[1] / "data" / "corpus"
ROOT = Path(__file__).parents[2]
OUR_CODE = (str(ROOT / "integrations"), str(ROOT / "quant_methods"))


def functions():
    """Those of the libraries' modules and classes, by their owner and name."""
    names = [name for name in sys.modules if name.startswith(("transformers", "peft", "torch"))]
    owners = {id(sys.modules[name]): sys.modules[name] for name in names}
    for module in list(owners.values()):
        owners |= {id(value): value for value in list(vars(module).values()) if issubclass(type(value), type)}
    members = ((key, name, value) for key, owner in owners.items() for name, value in list(vars(owner).items()))
    return {(key, name): value for key, name, value in members if callable(value) or type(value) is classmethod}


def assert_only_changed(before, *tables):
    from qx.transformers.patches import find_target

    targets = [target for table in tables for patch in table for target in patch.targets]
    listed = {(id(owner), name) for target in targets for owner, name in find_target(target)}
    changed = {key for key, value in functions().items() if before.get(key, value) is not value}
    assert changed == listed & before.keys(), sorted(name for _, name in changed ^ (listed & before.keys()))


def dense_results():
    """Of inference and of a LoRA's gradient, in bfloat16. No code of qx may run in them."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(CORPUS / "dense-llama", dtype=torch.bfloat16)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    ids = AutoTokenizer.from_pretrained(CORPUS / "dense-llama")("the sea", return_tensors="pt").input_ids
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    output = model.generate(ids, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    adapted(ids, labels=ids).loss.backward()
    sys.setprofile(None)
    assert any(file.endswith("modeling_llama.py") for file in files)
    assert not [file for file in files if file.startswith(OUR_CODE)]
    return [*output.logits, *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


def assert_same_bits(wanted):
    assert all(torch.equal(ours, stock) for ours, stock in zip(dense_results(), wanted, strict=True))


def main():
    wanted = dense_results()
    before, finders, attention = functions(), list(sys.meta_path), AttentionInterface()["sdpa"]

    import qx
    from qx.transformers import patches

    assert_only_changed(before, patches.ON_IMPORT, patches.AUTO_PEFT)
    assert_same_bits(wanted)

    packed = CORPUS / "gptq-4bit-g32-asym-descact"
    model = AutoModelForCausalLM.from_pretrained(packed, quantization_config=qx.QxConfig(), dtype=torch.bfloat16)
    model.generate(torch.tensor([[3, 17, 42]]), max_new_tokens=4)
    assert_only_changed(before, patches.ON_IMPORT, patches.AUTO_PEFT, patches.ON_LOAD, patches.PEFT)
    assert sys.meta_path == finders
    assert AttentionInterface()["sdpa"] is attention
    assert_same_bits(wanted)

    qx.enable()
    assert_same_bits(wanted)


if __name__ == "__main__":
    main()
