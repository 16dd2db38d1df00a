"""Decode speed of a server with a 4-bit model through qx, against the same server with the dense bfloat16 model.

python -m benchmarks.servers [--engine vllm] [--dense FOLDER --packed PATH]
"""

from __future__ import annotations

import argparse
import os
import random
import time
from pathlib import Path

from openai import OpenAI

from benchmarks import models
from benchmarks.engines import ENGINES, MODEL_NAME, Server, serve

PROMPT_TOKENS = 16
FLAGS = {"vllm": "--max-model-len 512 --max-num-batched-tokens 512", "sglang": "--context-length 512"}


def seconds(server: Server, requests: int, tokens: int) -> float:
    """To complete a batch of fresh prompts, which no prefix cache holds."""
    prompts = [[random.randrange(3, 500) for _ in range(PROMPT_TOKENS)] for _ in range(requests)]
    client = OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    start = time.perf_counter()
    answer = client.completions.create(
        model=MODEL_NAME, prompt=prompts, max_tokens=tokens, temperature=0, extra_body={"ignore_eos": True}
    )
    elapsed = time.perf_counter() - start
    if answer.usage.completion_tokens != requests * tokens:
        raise RuntimeError(f"{server.engine} made {answer.usage.completion_tokens} tokens, not {requests * tokens}")
    return elapsed


def decode_speeds(servers: list[Server], requests: int, tokens: int, rounds: int) -> list[float]:
    """Each server's best tokens a second over all requests, without the time to the first token. They take turns."""

    def best(tokens: int, rounds: int) -> list[float]:
        turns = [[seconds(server, requests, tokens) for server in servers] for _ in range(rounds)]
        return [min(times) for times in zip(*turns, strict=True)]

    best(2, 1)  # warm up
    first, whole = best(1, rounds), best(1 + tokens, rounds)
    return [requests * tokens / (end - start) for start, end in zip(first, whole, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=ENGINES, action="append")
    parser.add_argument("--dense", type=Path, help="by default, the 1B shape")
    parser.add_argument("--packed", type=Path, help="by default, the 1B shape in Q4_0")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--eager", action="store_true", help="pass --enforce-eager to vLLM")
    args = parser.parse_args()
    args.dense, args.packed = args.dense or models.dense_1b(), args.packed or models.gguf_1b("Q4_0")

    print("| Engine | Requests | Dense bfloat16, tokens/s | qx, tokens/s | Ratio |\n|---|---|---|---|---|")
    for engine in args.engine or ENGINES:
        flags = [*FLAGS[engine].split(), "--dtype", "bfloat16"]
        flags += ["--enforce-eager"] if args.eager and engine == "vllm" else []
        env = {"OMP_NUM_THREADS": args.threads, "MKL_NUM_THREADS": args.threads}
        with (
            serve(engine, args.dense.absolute(), *flags, with_qx=False, env=env) as dense_server,
            serve(engine, args.packed.absolute(), *flags, env=env) as packed_server,
        ):
            for count in args.requests:
                dense, packed = decode_speeds([dense_server, packed_server], count, args.tokens, args.rounds)
                print(f"| {engine} | {count} | {dense:.1f} | {packed:.1f} | {packed / dense:.2f} |", flush=True)


if __name__ == "__main__":
    main()
