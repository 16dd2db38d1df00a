"""Quantize SmolLM2-135M-Instruct to 4 bits, save it as a GPTQ checkpoint, and run it packed beside the original."""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, TextStreamer
from transformers.utils.logging import disable_progress_bar

from qx import QxConfig, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(model, tokenizer, prompt, max_new_tokens):
    """Print the model's answer as it comes, and return its speed in tokens a second."""
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model.generate(**inputs, max_new_tokens=2)  # warm up
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, streamer=streamer)
    return (output.shape[1] - inputs["input_ids"].shape[1]) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="What is gravity? Answer in two sentences.")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--out", type=Path, default=Path(".cache/demo"))
    args = parser.parse_args()
    disable_progress_bar()

    # A dense model is rounded to nearest as it loads.
    rounding = QxConfig(format="gptq", bits=4, group_size=32)
    tokenizer = load_tokenizer(MODEL)
    AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=rounding).save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)

    models = {
        "dense bfloat16": AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16),
        # This line opens any quantized checkpoint.
        "qx, GPTQ 4-bit": AutoModelForCausalLM.from_pretrained(args.out, quantization_config=QxConfig()),
    }
    speeds = {}
    for name, model in models.items():
        print(f"\n[{name}] {args.prompt}")
        speeds[name] = answer(model, tokenizer, args.prompt, args.max_new_tokens)

    print(f"\n{'':16}{'memory':>10}{'tokens/s':>10}")
    for name, model in models.items():
        print(f"{name:16}{model.get_memory_footprint() / 1e6:7.0f} MB{speeds[name]:10.1f}")
    print(f"\nThe quantized model is in {args.out}. Try: .venv/bin/qx inspect {args.out}")


if __name__ == "__main__":
    main()
