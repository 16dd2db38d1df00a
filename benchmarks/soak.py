"""Keeps a server under 64 requests at once, with two adapters and with cancellations, and watches its memory.

python -m benchmarks.soak vllm [--minutes 10]

It fails if a request does, or if the server holds over 2% more memory at the end than after the first third.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import Request, urlopen

import psutil

from benchmarks.engines import ENGINES, MODEL_NAME, ROOT, Server, serve

CORPUS = ROOT / "tests/data/corpus"
MODEL, ADAPTER = CORPUS / "gptq-4bit-g32-asym-descact", CORPUS / "lora-r8-all-linear"
ADAPTERS = ("first", "second")
CLIENTS, CANCELLED_SHARE, ALLOWED_GROWTH = 64, 0.2, 1.02
FLAGS = {
    "vllm": "--max-model-len 256 --max-num-seqs 64 --kv-cache-memory-bytes 50000000 --max-loras 2 --lora-modules",
    "sglang": "--context-length 256 --max-running-requests 64 --lora-paths",
}


def ask(server: Server, chance: random.Random) -> str:
    adapter, tokens = chance.choice((None, *ADAPTERS)), chance.randrange(4, 48)
    named = adapter if server.engine == "vllm" else f"{MODEL_NAME}:{adapter}"
    body = {
        "model": named if adapter else MODEL_NAME,
        "prompt": [chance.randrange(3, 256) for _ in range(chance.randrange(1, 128))],
        **{"max_tokens": tokens, "temperature": chance.choice((0, 1)), "ignore_eos": True},
        **{"stream": True, "stream_options": {"include_usage": True}},
    }
    request = Request(f"{server.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urlopen(request, timeout=600) as response:
            if chance.random() < CANCELLED_SHARE:
                return "cancelled" if response.readline().startswith(b"data: {") else "failed: no first token"
            last = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")][-1]
    except OSError as error:
        return f"failed: {error}"
    return "completed" if last.get("usage", {}).get("completion_tokens") == tokens else f"failed: {last}"


def keep_asking(server: Server, seed: int, deadline: float) -> Counter[str]:
    chance, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < deadline:
        outcomes[ask(server, chance)] += 1
    return outcomes


def megabytes(server: Server) -> float:
    total = 0
    for process in psutil.Process(server.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    flags = ["--enable-lora", *FLAGS[args.engine].split(), *(f"{name}={ADAPTER}" for name in ADAPTERS)]
    with serve(args.engine, MODEL, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        deadline = time.monotonic() + 60 * args.minutes
        clients = [pool.submit(keep_asking, server, seed, deadline) for seed in range(CLIENTS)]
        memory = []
        for _ in range(3):
            time.sleep(20 * args.minutes)
            memory.append(megabytes(server))
        outcomes = sum((client.result() for client in clients), Counter[str]())
    print(f"{args.engine}: {dict(outcomes)}; MB after each third: {', '.join(f'{held:.0f}' for held in memory)}")
    raise SystemExit(outcomes.keys() != {"completed", "cancelled"} or memory[-1] > ALLOWED_GROWTH * memory[0])


if __name__ == "__main__":
    main()
