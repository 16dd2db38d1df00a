"""One LoRA step on the 1B shape in bfloat16: qx beside the dense model and bitsandbytes NF4.

A step is forward, backward and AdamW, with rank 16 on all linear layers. Each run is a process of its own, so that peak
memory is its own; the contenders take turns, and each one's best step counts.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import llama_cpp

BITSANDBYTES = "bitsandbytes==0.50.2"
MAX_TIME_RATIO = 1.15
MIN_SHARE_SAVED = 0.8


def measure(kind: str, path: str, tokens: int, steps: int, dtype: str) -> dict[str, float]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from qx import QxConfig

    options: dict = {"quantization_config": QxConfig()} if kind == "qx" else {}
    if kind == "nf4":
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        options = {"quantization_config": nf4, "device_map": "cpu"}
    base = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **options)
    weight_bytes = base.get_memory_footprint()
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    ids = torch.randint(base.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    (peak_kib,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return {"seconds": min(seconds), "peak": 1024 * int(peak_kib), "weights": weight_bytes}


def run(kind: str, path: Path, tokens: int, steps: int, dtype: str) -> dict[str, float]:
    environment = dict(os.environ)
    if kind == "nf4":  # kept out of the project's environment, where PEFT would import it for every model
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", BITSANDBYTES, "--target"]
        folder = llama_cpp.cached(BITSANDBYTES.replace("==", "-"), lambda out: subprocess.check_call([*install, out]))
        environment["PYTHONPATH"] = str(folder)
    call = f"measure({kind!r}, {str(path)!r}, {tokens}, {steps}, {dtype!r})"
    code = f"import json; from benchmarks.lora_step import measure; print(json.dumps({call}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dense", type=Path, help="a dense checkpoint, in place of the 1B shape")
    parser.add_argument("--quantized", type=Path, nargs="+", help="its quantized twins; by default Q4_0")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--dtype", default="bfloat16", help="float32 suits a CPU on which torch emulates bfloat16")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    from benchmarks import models

    dense = args.dense or models.dense_1b()
    contenders = {"dense": ("dense", dense), "bitsandbytes NF4": ("nf4", dense)}
    contenders |= {f"qx {path.name}": ("qx", path) for path in args.quantized or [models.gguf_1b("Q4_0")]}
    rounds = [
        {name: run(*it, args.tokens, args.steps, args.dtype) for name, it in contenders.items()}
        for _ in range(args.rounds)
    ]
    best = {name: {key: min(r[name][key] for r in rounds) for key in rounds[0][name]} for name in contenders}

    reference = best["dense"]
    print("| | Seconds a step | Of dense | Peak MB | Weights MB | Peak saved / weights saved |\n" + "|---" * 6 + "|")
    for name, it in best.items():
        saved = reference["weights"] - it["weights"]
        share = f"{(reference['peak'] - it['peak']) / saved:.2f}" if saved else ""
        ratio = it["seconds"] / reference["seconds"]
        memory = f"{it['peak'] / 1e6:,.0f} | {it['weights'] / 1e6:,.0f}"
        print(f"| {name} | {it['seconds']:.2f} | {ratio:.2f} | {memory} | {share} |")
    print(f"\nTargets: at most {MAX_TIME_RATIO} of dense, faster than NF4, and {MIN_SHARE_SAVED} in the last column.")


if __name__ == "__main__":
    main()
