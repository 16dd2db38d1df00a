"""Holds one model in transformers, and times it on request: a line names the work, and a line of JSON answers.

worker.py qx|stock PATH THREADS; `stock` runs in gptqmodel's environment.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (imports are kept out of the load time)

PROMPT_TOKENS, NEW_TOKENS = 512, 32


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
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths, **options)
    return clock.times[1:]  # the first is the prompt


def decode_rate(model, **options) -> float:
    times = generate(model, 1, NEW_TOKENS + 1, **options)
    return NEW_TOKENS / (times[-1] - times[0])


def prefill_rate(model) -> float:
    start = time.perf_counter()
    return PROMPT_TOKENS / (generate(model, PROMPT_TOKENS, 1)[0] - start)


def main(kind: str, path: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    torch.set_num_threads(int(threads))
    options = {"device_map": "cpu"}
    if kind == "qx":
        from qx import QxConfig

        options = {"quantization_config": QxConfig()}
    resident, start = memory("VmRSS"), time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16, **options)
    seconds = generate(model, 1, 1)[0] - start
    print(json.dumps({"seconds": seconds, "peak": memory("VmHWM") - resident}), file=answers)

    eager, compiled = model.forward, None
    for work in map(str.strip, sys.stdin):
        if work == "compiled":
            model.forward = compiled = compiled or torch.compile(eager, fullgraph=True)
            rate = decode_rate(model, cache_implementation="static")
            model.forward = eager
        else:
            rate = {"decode": decode_rate, "prefill": prefill_rate}[work](model)
        print(json.dumps(rate), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
