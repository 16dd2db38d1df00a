"""Teach a 4-bit SmolLM2-135M-Instruct to answer in JSON, with stock PEFT and Trainer, and then serve the adapter."""

import argparse
import json
import random
import subprocess
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

from qx import QxConfig, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEOPLE = ["Ada", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivan", "Julia", "Kofi", "Lena"]
THINGS = ["lamps", "chairs", "kettles", "books", "towels", "clocks", "plates", "pencils", "boots", "mugs"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Porto", "Seoul", "Quito", "Delhi", "Turin", "Accra"]
PHRASINGS = [
    "{name} wants {count} {item} sent to {city}.",
    "Ship {count} {item} to {name} in {city}.",
    "From {city}, {name} ordered {count} {item}.",
]
SERVER_FLAGS = {"vllm": "--enable-lora --lora-modules", "sglang": "--enable-lora --lora-paths"}


def orders(count, part, seed):
    """Requests with their answers. `part` picks the names, things and cities, so that held-out ones are new."""
    draw = random.Random(seed)
    for _ in range(count):
        order = {"name": draw.choice(PEOPLE[part]), "item": draw.choice(THINGS[part])}
        order |= {"count": draw.randint(2, 99), "city": draw.choice(CITIES[part])}
        yield draw.choice(PHRASINGS).format(**order), json.dumps(order)


def prompt_ids(tokenizer, request):
    chat = [{"role": "user", "content": request}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def encode(tokenizer, request, answer):
    prompt, answer = prompt_ids(tokenizer, request), tokenizer.encode(answer + tokenizer.eos_token)
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="any quantized chat model; by default SmolLM2, rounded to 4-bit GPTQ")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path(".cache/fine-tune"))
    parser.add_argument("--serve", choices=SERVER_FLAGS, help="start this server on the result")
    args = parser.parse_args()
    set_seed(0)

    base, adapter = args.model or str(args.out / "base"), args.out / "adapter"
    if args.model is None:
        rounding = QxConfig(format="gptq", bits=4, group_size=32)
        AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=rounding).save_pretrained(base)
        load_tokenizer(MODEL).save_pretrained(base)

    # From here on, only this line differs from a script for a dense model.
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=QxConfig())
    tokenizer = load_tokenizer(base)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.print_trainable_parameters()

    held_out = list(orders(8, slice(-3, None), seed=1))
    settings = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=5,
        save_strategy="no",
        dataloader_pin_memory=False,
        report_to=[],
    )
    trainer = Trainer(
        model,
        settings,
        DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[encode(tokenizer, *order) for order in orders(4 * args.steps, slice(-3), seed=0)],
        eval_dataset=[encode(tokenizer, *order) for order in held_out],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"Held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
    model.save_pretrained(adapter)

    # The adapter's folder names its base, so it opens like a model.
    model = AutoModelForCausalLM.from_pretrained(adapter, quantization_config=QxConfig())
    request = held_out[0][0]
    ids = torch.tensor([prompt_ids(tokenizer, request)])
    answer = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, do_sample=False)
    print(f"{request}\n{tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True)}")

    if args.serve:
        print(f'Once the server is up: python examples/chat_with_server.py --adapter orders "{request}"', flush=True)
        flags = f"{SERVER_FLAGS[args.serve]} orders={adapter}"
        subprocess.run(["make", f"serve-{args.serve}", f"MODEL={base}", f"ARGS={flags}"], check=True)


if __name__ == "__main__":
    main()
