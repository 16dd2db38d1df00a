"""Holds one model in transformers, and times it on request: a line names the work, and a line of JSON answers.

worker.py qx|lora|stock PATH THREADS; `stock` runs in gptqmodel's environment.
"""

import copy
import json
import os
import re
import sys
import time
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (imports are kept out of the load time)

PROMPT_TOKENS, LONG_PROMPT_TOKENS, NEW_TOKENS = 512, 2048, 32


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def memory(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def generate(model, prompt_tokens: int, new_tokens: int, **options) -> list[float]:
    ids, clock = torch.randint(100, 40000, (1, prompt_tokens)), Clock()
    lengths = {"max_new_tokens": new_tokens, "eos_token_id": None}
    model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths, **options
    )
    return clock.times[1:]  # the first is the prompt


def decode_rate(model, prompt_tokens: int = 1, **options) -> float:
    times = generate(model, prompt_tokens, NEW_TOKENS + 1, **options)
    return NEW_TOKENS / (times[-1] - times[0])


@cache
def long_prompt(model):
    with torch.no_grad():
        return model(torch.randint(100, 40000, (1, LONG_PROMPT_TOKENS - 2)), logits_to_keep=1).past_key_values


def long_decode_rate(model) -> float:
    """All but the end of the prompt is read only once."""
    return decode_rate(model, LONG_PROMPT_TOKENS, past_key_values=copy.deepcopy(long_prompt(model)))


def recording_seconds(model) -> float:
    """How much longer the first replayed token takes than the next."""
    times = generate(model, 1, 3)
    return (times[1] - times[0]) - (times[2] - times[1])


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)).eval()


def prefill_rate(model) -> float:
    start = time.perf_counter()
    return PROMPT_TOKENS / (generate(model, PROMPT_TOKENS, 1)[0] - start)


def main(kind: str, path: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    torch.set_num_threads(int(threads))
    options = {"device_map": "cpu"}
    if kind != "stock":
        from qx import QxConfig

        options = {"quantization_config": QxConfig()}
    resident, start = memory("VmRSS"), time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16, **options)
    seconds = generate(model, 1, 1)[0] - start
    model = with_lora(model) if kind == "lora" else model
    recording = recording_seconds(model)
    print(json.dumps({"seconds": seconds, "recording": recording, "peak": memory("VmHWM") - resident}), file=answers)

    eager, compiled = model.forward, None
    for work in map(str.strip, sys.stdin):
        if work == "compiled":
            model.forward = compiled = compiled or torch.compile(eager, fullgraph=True)
            rate = decode_rate(model, cache_implementation="static")
            model.forward = eager
        else:
            rate = {"decode": decode_rate, "long": long_decode_rate, "prefill": prefill_rate}[work](model)
        print(json.dumps(rate), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
