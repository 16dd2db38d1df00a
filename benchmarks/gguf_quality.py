"""qx's GGUF files beside llama-quantize's, scored by llama-perplexity.

    python -m benchmarks.gguf_quality [--only PATTERN...] [--plot docs/gguf-quality.svg]

Both tools calibrate on the same text, which SmolLM2 wrote, and are scored on news. Each file is made once, and kept
with its CPU time and scores in `.cache/gguf-quality`. Delete that folder to measure a change.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM

from benchmarks import llama_cpp, quality
from qx import load_tokenizer
from qx.quantizing.plot import plot_quality

FOLDER = "gguf-quality"
MODELS = {"SmolLM2": llama_cpp.SMOLLM2, "GPT-2": "openai-community/gpt2"}
TYPES = ("Q4_0", "Q3_K_M", "Q4_K_M")
MAKERS = ("llama.cpp", "llama.cpp imatrix", "qx rtn", "qx imatrix", "qx", "qx size")
ROW_LENGTH = 256  # qx's default, and so llama-imatrix's here
SCORING = ("-c", "512", "-b", "512", "--chunks", "12")  # the second half of each chunk is scored


def calibration_text() -> Path:
    def write(out: Path) -> None:
        if not quality.ROWS.exists():
            quality.make(quality.ROWS.name)
        texts = load_tokenizer(llama_cpp.SMOLLM2).batch_decode(torch.load(quality.ROWS), skip_special_tokens=True)
        out.write_text("\n".join(texts))

    return llama_cpp.cached(f"{FOLDER}/calibration.txt", write)


def dense(model: str) -> Path:
    def convert_gpt2(out: Path) -> None:
        # Saved anew, as the Hub's file holds attention masks that llama.cpp's converter refuses.
        AutoModelForCausalLM.from_pretrained(MODELS[model]).save_pretrained(out.parent)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(MODELS[model], name), out.with_name(name))
        llama_cpp.convert(out.parent, out, "f32")

    if model == "SmolLM2":
        return llama_cpp.smollm2_gguf("BF16")
    return llama_cpp.cached(f"{FOLDER}/{model}.gguf", convert_gpt2)


def imatrix(model: str) -> Path:
    flags = ("-c", str(ROW_LENGTH), "--process-output")
    return llama_cpp.cached(
        f"{FOLDER}/{model}-imatrix.gguf", lambda out: llama_cpp.imatrix(dense(model), calibration_text(), out, *flags)
    )


def dense_logits(model: str) -> Path:
    def write(out: Path) -> None:
        llama_cpp.perplexity(dense(model), "-f", quality.news(), *SCORING, "--kl-divergence-base", out)

    return llama_cpp.cached(f"{FOLDER}/{model}.logits", write)


def command(model: str, maker: str, type: str, out: Path) -> list[str | Path]:
    importance = ["--imatrix", imatrix(model)] if "imatrix" in maker else []
    if maker.startswith("llama.cpp"):
        return [llama_cpp.tool("llama-quantize"), *importance, dense(model), out, type]
    qx = [Path(sys.executable).with_name("qx"), "quantize", "--format", "gguf"]
    if maker in ("qx rtn", "qx imatrix"):  # from the file that llama-quantize reads
        return [*qx, dense(model), out, "--type", type, "--method", "rtn", *importance]
    target = ["--type", type]
    if maker == "qx size":
        target = ["--size", str((made(model, "qx", type) / "model.gguf").stat().st_size)]
    return [*qx, MODELS[model], out, *target, "--calibration", calibration_text()]


def score(model: str, file: Path) -> dict[str, float]:
    printed = llama_cpp.perplexity(file, *SCORING, "--kl-divergence-base", dense_logits(model), "--kl-divergence")
    ((divergence, error),) = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", printed)
    return {"size": file.stat().st_size, "kl": float(divergence), "kl_error": float(error)}


def made(model: str, maker: str, type: str) -> Path:
    """A folder with the file, and the times that making it took."""

    def make(folder: Path) -> None:
        print(f"making {folder.name}", file=sys.stderr)
        folder.mkdir()
        arguments = command(model, maker, type, folder / "model.gguf")
        before = os.times()
        subprocess.run(arguments, check=True, capture_output=True)
        after = os.times()
        seconds = after.children_user + after.children_system - before.children_user - before.children_system
        times = {"cpu_seconds": seconds, "wall_seconds": after.elapsed - before.elapsed}
        (folder / "times.json").write_text(json.dumps(times))

    return llama_cpp.cached(f"{FOLDER}/{model}-{maker.replace(' ', '-')}-{type}", make)


def measured(model: str, maker: str, type: str) -> dict[str, float]:
    folder = made(model, maker, type)

    def measure(record: Path) -> None:
        record.write_text(json.dumps(score(model, folder / "model.gguf")))

    scores = llama_cpp.cached(f"{FOLDER}/{folder.name}.json", measure)
    return json.loads(scores.read_text()) | json.loads((folder / "times.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'GPT-2 Q4_0 *'")
    parser.add_argument("--plot", type=Path, help="of SmolLM2")
    args = parser.parse_args()
    quality.FOLDER.mkdir(parents=True, exist_ok=True)

    print("| Model | Type | Made by | MB | KL | Of llama.cpp's with imatrix | CPU seconds | Seconds |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    series: dict[str, list[tuple[str, float, float]]] = {}
    for model, type, maker in ((model, type, maker) for model in MODELS for type in TYPES for maker in MAKERS):
        if not any(fnmatch(f"{model} {type} {maker}", only) for only in args.only):
            continue
        found, peer = measured(model, maker, type), measured(model, "llama.cpp imatrix", type)
        figures = f"{found['kl']:.4f} ± {found['kl_error']:.4f} | {found['kl'] / peer['kl']:.2f}"
        megabytes = found["size"] / 1e6
        times = f"{found['cpu_seconds']:.1f} | {found['wall_seconds']:.1f}"
        print(f"| {model} | {type} | {maker} | {megabytes:.1f} | {figures} | {times} |", flush=True)
        if model == "SmolLM2" and maker not in ("qx rtn", "qx imatrix"):
            series.setdefault(maker, []).append(("" if maker == "qx size" else type, megabytes, found["kl"]))
    if args.plot:
        plot_quality(series, args.plot, "SmolLM2-135M-Instruct as GGUF", "file size (MB)")


if __name__ == "__main__":
    main()
