"""vLLM and SGLang with qx against llama.cpp's own server, on the same Q4_K_M file of the 1B shape and the same threads.

python -m benchmarks.servers [--engine vllm] [--model FILE.gguf]
"""

from __future__ import annotations

import argparse
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import mean
from typing import NamedTuple
from urllib.request import Request, urlopen

from benchmarks.engines import ENGINES, LLAMA_SERVER, MODEL_NAME, Server, serve, serve_llama_cpp

PROMPT_TOKENS, REPLY_TOKENS = 512, 128
CONTEXT = 768  # of a request


class Figures(NamedTuple):
    tokens_a_second: float  # of prompts and replies together
    first_token: float  # seconds, the mean over the requests


def complete(server: Server, prompt_tokens: int, reply_tokens: int) -> float:
    """Stream the reply to a fresh prompt, which no prefix cache holds, and give the seconds to its first token."""
    body = {
        "model": MODEL_NAME,
        "prompt": [random.randrange(300, 3000) for _ in range(prompt_tokens)],
        **{"max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True},
        **{"stream": True, "stream_options": {"include_usage": True}},
    }
    request = Request(f"{server.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urlopen(request, timeout=1800) as response:
        events = [(time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")]
    made = events[-1][1].get("usage", {}).get("completion_tokens")
    if made != reply_tokens:
        raise RuntimeError(f"{server.engine} made {made} tokens, not {reply_tokens}: {events[-1][1]}")
    return events[0][0] - start


def measure(server: Server, requests: int) -> Figures:
    start = time.perf_counter()
    with ThreadPoolExecutor(requests) as pool:
        waits = list(pool.map(lambda _: complete(server, PROMPT_TOKENS, REPLY_TOKENS), range(requests)))
    return Figures(requests * (PROMPT_TOKENS + REPLY_TOKENS) / (time.perf_counter() - start), mean(waits))


def start(engine: str, model: Path, threads: int, requests: int) -> AbstractContextManager[Server]:
    """With each server's defaults, but for the room that the requests need."""
    if engine == LLAMA_SERVER:
        room = ("--parallel", requests, "--ctx-size", requests * CONTEXT)
        return serve_llama_cpp(model, "--threads", threads, *room)
    length = "--max-model-len" if engine == "vllm" else "--context-length"
    return serve(
        engine, model, length, CONTEXT, env=dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    )


def report(servers: list[Server], counts: list[int], rounds: int) -> None:
    """The servers take turns, and each is judged by its best round. The first is the peer."""
    for server in servers:
        complete(server, 32, 4)  # warm up
    print("| Requests | Server | Tokens/s | Ratio | First token, s | Ratio |\n|---|---|---|---|---|---|")
    for count in counts:
        turns = [[measure(server, count) for server in servers] for _ in range(rounds)]
        best = [max(figures) for figures in zip(*turns, strict=True)]
        for server, (speed, wait) in zip(servers, best, strict=True):
            ratios = speed / best[0].tokens_a_second, wait / best[0].first_token
            print(
                f"| {count} | {server.engine} | {speed:.0f} | {ratios[0]:.2f} | {wait:.1f} | {ratios[1]:.2f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=ENGINES, action="append")
    parser.add_argument("--model", type=Path, help="by default, the 1B shape in Q4_K_M")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if args.model is None:
        from benchmarks import models

        args.model = models.gguf_1b("Q4_K_M")
    with ExitStack() as running:
        settings = args.model.absolute(), args.threads, max(args.requests)
        servers = [
            running.enter_context(start(engine, *settings)) for engine in (LLAMA_SERVER, *(args.engine or ENGINES))
        ]
        report(servers, args.requests, args.rounds)


if __name__ == "__main__":
    main()
