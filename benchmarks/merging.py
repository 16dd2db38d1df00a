"""How much of an adapter's gain is left once it is merged into a GGUF, GPTQ, AWQ or EXL3 base.

    python -m benchmarks.merging [--only GPTQ EXL3] [--layers attention]

One LoRA, trained on dense SmolLM2, learns eight facts, which is a large gain, and the style of news stories, which is a
small one. Each base and result is made once, and kept in `.cache/merging`. Delete the results to measure a change.
"""

from __future__ import annotations

import argparse
import json
import time
from functools import cache
from pathlib import Path
from runpy import run_path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks import llama_cpp, quality
from benchmarks.llama_cpp import SMOLLM2
from qx import load_tokenizer
from qx.quantizing import Recipe, merge, quantize
from qx.quantizing.evaluation import load_model

FOLDER = "merging"
FACTS = run_path(str(quality.ROOT / "examples" / "fine_tune_gguf.py"))["FACTS"]
STEPS, ROW_LENGTH, UNSEEN_ROWS = 24, 128, 12
BASES = ("Q4_K_M", "GPTQ", "AWQ", "EXL3")
# The adapter is cut down to these layers. Making and merging EXL3 on all of them takes a quarter of an hour.
LAYERS = {
    "all": ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    "attention": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "kv": ("k_proj", "v_proj"),
}
KV_SHAPE = (192, 576)


class KeysAndValues(Recipe):
    """Leaves all other layers dense."""

    def holds(self, shape: tuple[int, int]) -> bool:
        return shape == KV_SHAPE


@cache
def chats() -> list[tuple[Tensor, int]]:
    """The tokens of each question and answer, and how many of them are the answer's."""
    tokenizer, found = load_tokenizer(SMOLLM2), []
    for question, answer in FACTS.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        wanted = tokenizer.encode(answer + tokenizer.eos_token)
        found.append((torch.tensor(prompt + wanted), len(wanted)))
    return found


@cache
def news() -> tuple[Tensor, Tensor]:
    """Rows to train on, and rows of other stories to score."""
    tokens = torch.tensor(load_tokenizer(SMOLLM2).encode(quality.news().read_text(), verbose=False))
    rows = tokens[: len(tokens) - len(tokens) % ROW_LENGTH].view(-1, ROW_LENGTH)
    return rows[:STEPS], rows[-UNSEEN_ROWS:]


def loss(model: Any, tokens: Tensor, scored: int = ROW_LENGTH - 1) -> Tensor:
    logits = model(input_ids=tokens[None, :-1], logits_to_keep=scored, use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits, tokens[-scored:])


def whole_adapter() -> Path:
    def train(out: Path) -> None:
        torch.manual_seed(0)
        lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = get_peft_model(load_model(SMOLLM2, torch.float32, "cpu"), lora)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
        for step, row in enumerate(news()[0]):
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / STEPS)
            loss(model, row).backward()
            for index in 2 * step, 2 * step + 1:
                (loss(model, *chats()[index % len(FACTS)]) / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(out)

    return llama_cpp.cached(f"{FOLDER}/adapter", train)


def adapter(layers: str) -> Path:
    def cut(out: Path) -> None:
        config = LoraConfig.from_pretrained(str(whole_adapter()))
        config.target_modules = list(LAYERS[layers])
        config.save_pretrained(str(out))
        tensors = load_file(whole_adapter() / "adapter_model.safetensors")
        kept = {key: tensor for key, tensor in tensors.items() if key.split(".")[-3] in LAYERS[layers]}
        save_file(kept, out / "adapter_model.safetensors")

    return llama_cpp.cached(f"{FOLDER}/adapter-{layers}", cut)


def base(name: str, layers: str) -> Path:
    """A merge depends on the base's grids, and not on how its codes were chosen. So the quickest method makes them."""
    if name == "Q4_K_M":
        return llama_cpp.smollm2_gguf(name)
    recipe = Recipe(name.lower(), 4, "rtn")
    if (name, layers) == ("EXL3", "kv"):
        name, recipe = "EXL3-kv", KeysAndValues("exl3", 4, "rtn")
    return llama_cpp.cached(f"{FOLDER}/{name}", lambda out: quantize(SMOLLM2, out, recipe))


def calibration() -> Tensor:
    """The training data, as rows of one length."""
    tokens = torch.cat([tokens for tokens, _ in chats()])
    chat_rows = tokens[: len(tokens) - len(tokens) % ROW_LENGTH].view(-1, ROW_LENGTH)
    return torch.cat([news()[0], chat_rows])


@torch.no_grad()
def losses(model: Any) -> list[float]:
    """On the taught answers, and on the unseen news."""
    answers = torch.stack([loss(model, *chat) for chat in chats()])
    stories = torch.stack([loss(model, row) for row in news()[1]])
    return [answers.mean().item(), stories.mean().item()]


def unmerged(name: str, layers: str) -> dict[str, Any]:
    def measure(record: Path) -> None:
        model = load_model(base(name, layers), torch.float32, "cpu")
        before = losses(model)
        adapted = losses(PeftModel.from_pretrained(model, adapter(layers)))
        record.write_text(json.dumps({"base": before, "adapted": adapted}))

    return json.loads(llama_cpp.cached(f"{FOLDER}/{name}-{layers}-unmerged.json", measure).read_text())


def merged(name: str, layers: str) -> dict[str, Any]:
    def measure(record: Path) -> None:
        source, lora, rows = base(name, layers), adapter(layers), calibration()
        out = record.with_name(f"merged{source.suffix}")
        start = time.process_time()
        result = merge(source, out, lora, calibration=rows, min_kept=0)
        figures = {"kept": result.kept, "cpu_seconds": time.process_time() - start}
        record.write_text(json.dumps(figures | {"merged": losses(load_model(out, torch.float32, "cpu"))}))

    return json.loads(llama_cpp.cached(f"{FOLDER}/{name}-{layers}-merged.json", measure).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=BASES, default=BASES)
    parser.add_argument("--layers", choices=LAYERS, default="all")
    args = parser.parse_args()

    print("| Base | Update kept | Answers: base, adapted, merged | Gain kept | News | Gain kept | CPU seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in args.only:
        found = unmerged(name, args.layers) | merged(name, args.layers)
        cells = [name, f"{found['kept']:.0%}"]
        for before, adapted, after in zip(found["base"], found["adapted"], found["merged"], strict=True):
            cells += [f"{before:.3f}, {adapted:.3f}, {after:.3f}", f"{(before - after) / (before - adapted):.1%}"]
        print(f"| {' | '.join(cells)} | {found['cpu_seconds']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
