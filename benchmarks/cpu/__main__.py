"""Prints qx's CPU speed beside its peers and limits."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks import llama_cpp, models
from benchmarks.cpu import report
from benchmarks.cpu.contenders import LlamaCpp, best_rates, transformers
from benchmarks.cpu.layers import layers
from benchmarks.cpu.report import Row
from quant_methods.kernels import ops

WORKS = ("decode", "prefill")
MAIN_TYPES = ("Q4_0", "Q4_K_M", "Q8_0")
HAS_AVX2_ALONE = ops.backend_name("cpu") == "avx2"
DECODE_TARGET, PREFILL_TARGET = (1.0, 1.3) if HAS_AVX2_ALONE else (1.1, 2.0)


def against_llama_cpp(name: str, path: Path, targets: dict[str, float], threads: int, rounds: int) -> Iterator[Row]:
    peer = LlamaCpp(path, threads)
    peer_load = min(peer.load_seconds() for _ in range(rounds))  # which also brings the file into the page cache
    with transformers(path, threads) as qx:
        for work, target in targets.items():
            yield Row(f"{name} {work}", *best_rates([(qx, work), (peer, work)], rounds), "tok/s", "llama.cpp", target)
    if name == "Q4_0":
        yield Row("Q4_0 load to first token", qx.load["seconds"], peer_load, "s", "llama.cpp", 2.0, True)
        yield Row("Q4_0 peak memory", qx.load["peak"] / 1e6, path.stat().st_size / 1e6, "MB", "the file", 1.3, True)
    if name in ("Q4_0", "SmolLM2 Q8_0", "Hybrid Q4_0"):
        yield Row(f"{name} recording", qx.load["recording"] * 1e3, 300, "ms", "the limit", 1.0, True)


def gguf(threads: int, rounds: int) -> Iterator[Row]:
    targets = {"decode": DECODE_TARGET, "prefill": PREFILL_TARGET}
    for type in MAIN_TYPES:
        yield from against_llama_cpp(type, models.gguf_1b(type), targets, threads, rounds)


def long_prompts(threads: int, rounds: int) -> Iterator[Row]:
    """llama.cpp makes its three runs in one turn, between qx's."""
    for type in MAIN_TYPES:
        path = models.gguf_1b(type)
        with transformers(path, threads) as qx:
            before, theirs, *after = best_rates(
                [(qx, "long"), (LlamaCpp(path, threads), "long"), *[(qx, "long")] * 2], 1
            )
        yield Row(f"{type} decode after 2,048 tokens", max(before, *after), theirs, "tok/s", "llama.cpp", 1.25)


def shapes(threads: int, rounds: int) -> Iterator[Row]:
    yield from against_llama_cpp("SmolLM2 Q8_0", llama_cpp.smollm2_gguf("Q8_0"), {"decode": 1.0}, threads, rounds)
    targets = {"decode": 1.0, "prefill": PREFILL_TARGET}
    yield from against_llama_cpp("Experts Q4_K_M", models.gguf_experts(), targets, threads, rounds)
    yield from against_llama_cpp("Hybrid Q4_0", models.gguf_hybrid(), targets, threads, rounds)


def lora(threads: int, rounds: int) -> Iterator[Row]:
    path = models.gguf_1b("Q4_0")
    with transformers(path, threads, "lora") as adapted, transformers(path, threads) as plain:
        rates = best_rates([(adapted, "decode"), (plain, "decode")], rounds)
    yield Row("Q4_0 decode with a LoRA", *rates, "tok/s", "qx without it", 0.9)


def low_bits(threads: int, rounds: int) -> Iterator[Row]:
    targets = {"decode": 1.0, "prefill": min(1.5, PREFILL_TARGET)}
    for type in "IQ2_XS", "IQ3_S", "IQ4_XS", "Q2_K", "Q3_K":
        yield from against_llama_cpp(type, models.gguf_1b(type), targets, threads, rounds)


def compiled(threads: int, rounds: int) -> Iterator[Row]:
    path = models.gguf_1b("Q4_0")
    with transformers(path, threads) as qx:
        qx.rate("compiled")
        rates = best_rates([(qx, "compiled"), (LlamaCpp(path, threads), "decode")], rounds)
    yield Row("Q4_0 decode, compiled", *rates, "tok/s", "llama.cpp", 0.85 if HAS_AVX2_ALONE else 1.0)


def gptqmodel(threads: int, rounds: int) -> Iterator[Row]:
    for name, path in ("GPTQ", models.gptq_1b()), ("AWQ", models.awq_1b()):
        with transformers(path, threads) as qx, transformers(path, threads, "stock") as peer:
            for work in WORKS:
                yield Row(f"{name} {work}", *best_rates([(qx, work), (peer, work)], rounds), "tok/s", "gptqmodel", 1.4)


def relatives(threads: int, rounds: int) -> Iterator[Row]:
    """Other checkpoints beside plain GPTQ, all in qx."""
    targets = {
        "Act-order": (models.gptq_1b(act_order=True), {"decode": 0.95, "prefill": 0.95}),
        "EXL3 mul1": (models.exl3_1b("mul1"), {"decode": 0.6, "prefill": 0.7}),
        "EXL3 mcg": (models.exl3_1b("mcg"), {"decode": 0.35, "prefill": 0.7}),
        "GPTQ experts": (models.gptq_moe(), {"decode": 0.8}),
    }
    with transformers(models.gptq_1b(), threads) as plain:
        for name, (path, works) in targets.items():
            with transformers(path, threads) as qx:
                for work, target in works.items():
                    rates = best_rates([(qx, work), (plain, work)], rounds)
                    yield Row(f"{name} {work}", *rates, "tok/s", "qx GPTQ", target)


def growth(threads: int, rounds: int) -> Iterator[Row]:
    paths = models.gptq_8b(), models.gptq_1b()
    sizes = [(path / "model.safetensors").stat().st_size / 1e9 for path in paths]
    with transformers(paths[0], threads) as large, transformers(paths[1], threads) as small:
        rates = best_rates([(large, "decode"), (small, "decode")], rounds)
    times = (1e3 / rate / size for rate, size in zip(rates, sizes, strict=True))
    yield Row("8B decode", *times, "ms/GB", "qx 1B", 1.15, True)
    peaks = (model.load["peak"] / 1e6 / size for model, size in zip((large, small), sizes, strict=True))
    yield Row("8B peak memory", *peaks, "MB/GB", "qx 1B", 1.15, True)


SECTIONS = {
    it.__name__: it
    for it in (gguf, long_prompts, shapes, lora, low_bits, compiled, gptqmodel, relatives, layers, growth)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="draw the latest results of every section")
    args = parser.parse_args()

    results = llama_cpp.cache_root() / "cpu-results"
    results.mkdir(parents=True, exist_ok=True)
    print(f"{ops.backend_name('cpu')} kernels, {args.threads} threads, best of {args.rounds}\n\n{report.HEADER}")
    for name in args.only:
        rows = []
        for row in SECTIONS[name](args.threads, args.rounds):
            print(row, flush=True)
            rows.append(row)
        (results / f"{name}.json").write_text(json.dumps(rows))
    if args.plot:
        saved = [file for name in SECTIONS for file in results.glob(f"{name}.json")]
        report.plot([Row(*row) for file in saved for row in json.loads(file.read_text())], args.plot)


if __name__ == "__main__":
    main()
