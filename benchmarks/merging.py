"""How much of an adapter's gain is left once it is merged into a GGUF, GPTQ, AWQ or EXL3 base.

    python -m benchmarks.merging [--only GPTQ EXL3]

One LoRA, trained on dense SmolLM2, learns eight facts, which is a large gain, and the style of news stories, which is a
small one. Each base and result is made once, and kept in `.cache/merging`. Delete the results to measure a change.
"""

from __future__ import annotations

import argparse
import json
import shutil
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
MLP_WIDTH = 1536


class AttentionOnly(Recipe):
    """A quarter of the weights, as making EXL3 is slow. The adapter is cut down to the same layers."""

    def holds(self, shape: tuple[int, int]) -> bool:
        return MLP_WIDTH not in shape


# A merge depends on the base's grids, and not on how its codes were chosen. So the quickest method makes them.
RECIPES = {
    "GPTQ": Recipe("gptq", 4, "rtn"),
    "AWQ": Recipe("awq", 4, "rtn"),
    "EXL3-attention": AttentionOnly("exl3", 4, "rtn"),
    "EXL3": Recipe("exl3", 4, "rtn"),
}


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


def adapter(name: str) -> Path:
    def cut(out: Path) -> None:
        shutil.copytree(whole_adapter(), out)
        config = LoraConfig.from_pretrained(str(out))
        config.target_modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
        config.save_pretrained(str(out))
        tensors = load_file(whole_adapter() / "adapter_model.safetensors")
        save_file({key: tensors[key] for key in tensors if ".self_attn." in key}, out / "adapter_model.safetensors")

    if isinstance(RECIPES.get(name), AttentionOnly):
        return llama_cpp.cached(f"{FOLDER}/attention-adapter", cut)
    return whole_adapter()


def base(name: str) -> Path:
    if name not in RECIPES:
        return llama_cpp.smollm2_gguf(name)
    return llama_cpp.cached(f"{FOLDER}/{name}", lambda out: quantize(SMOLLM2, out, RECIPES[name]))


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


def measured(name: str) -> dict[str, Any]:
    def unmerged(record: Path) -> None:
        model = load_model(base(name), torch.float32, "cpu")
        before = losses(model)
        record.write_text(
            json.dumps({"base": before, "adapted": losses(PeftModel.from_pretrained(model, adapter(name)))})
        )

    def merged(record: Path) -> None:
        out = record.with_name("merged" if name in RECIPES else "merged.gguf")
        paths, rows = (base(name), out, adapter(name)), calibration()
        start = time.process_time()
        result = merge(*paths, calibration=rows, min_kept=0)
        figures = {"kept": result.kept, "cpu_seconds": time.process_time() - start}
        record.write_text(json.dumps(figures | {"merged": losses(load_model(out, torch.float32, "cpu"))}))

    records = (llama_cpp.cached(f"{FOLDER}/{name}-{make.__name__}.json", make) for make in (unmerged, merged))
    return {key: value for record in records for key, value in json.loads(record.read_text()).items()}


def main() -> None:
    names = ["Q4_K_M", *RECIPES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    print(
        "| Base | Update kept | Answers: base, adapted, merged | Gain kept | News: the same | Gain kept | CPU seconds |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in args.only:
        found = measured(name)
        cells = [name, f"{found['kept']:.0%}"]
        for before, adapted, after in zip(found["base"], found["adapted"], found["merged"], strict=True):
            cells += [f"{before:.3f}, {adapted:.3f}, {after:.3f}", f"{(before - after) / (before - adapted):.1%}"]
        print(f"| {' | '.join(cells)} | {found['cpu_seconds']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
