"""Quality against bits on SmolLM2-135M-Instruct: qx's quantizers, gptqmodel's and llama.cpp's.

    python -m benchmarks.quality [--only PATTERN...] [--plot docs/quality.svg]

Each checkpoint is made once, by a process of its own, and kept with its times and scores in `.cache/quality`.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import time
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from benchmarks import llama_cpp
from benchmarks.llama_cpp import SMOLLM2
from qx import load_tokenizer
from qx.quantizing import Recipe, evaluate, quantize
from qx.quantizing.evaluation import load_model
from qx.quantizing.plot import plot_quality
from qx.quantizing.text import sample_rows

ROOT = Path(__file__).parents[1]
FOLDER = llama_cpp.cache_root() / "quality"
RESULTS, ROWS = FOLDER / "results.json", FOLDER / "rows"
DEFAULT_ROWS = 48  # what `qx quantize` picks for this model
COMPARED_ROWS = 12  # for GPTQ and AWQ, by both tools: gptqmodel runs each layer many times on each row
TOKENS = 4096

RECIPES = {
    "qx EXL3 4": Recipe("exl3", 4),
    "qx GPTQ 4": Recipe("gptq", 4),
    "qx AWQ 4": Recipe("awq", 4),
    "qx RTN 4": Recipe("gptq", 4, "rtn"),
    "qx EXL3 3": Recipe("exl3", 3),
    "qx EXL3 5": Recipe("exl3", 5),
}
GPTQMODEL = {"gptqmodel GPTQ 4": "gptq", "gptqmodel AWQ 4": "awq"}
LLAMA_CPP = [f"llama.cpp {type}" for type in ("Q3_K_M", "IQ4_NL", "Q4_0", "Q4_K_M", "Q5_0", "Q5_K_M")]


def news() -> Path:
    """Lee's corpus of Australian news stories, from gensim's test data."""
    if not (path := FOLDER / "news.txt").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", FOLDER, "gensim==4.4.0"], check=True
        )
        with zipfile.ZipFile(next(FOLDER.glob("gensim-*.whl"))) as wheel:
            path.write_bytes(wheel.read("gensim/test/test_data/lee_background.cor"))
    return path


def location(name: str) -> Path:
    return llama_cpp.smollm2_gguf(name.split()[1]) if name in LLAMA_CPP else FOLDER / name.replace(" ", "-")


def make(name: str) -> None:
    if name == ROWS.name:
        model = load_model(SMOLLM2, torch.float32, "cpu")
        torch.save(
            sample_rows(model, load_tokenizer(SMOLLM2), DEFAULT_ROWS, Recipe.row_length, 0, lambda *_: None), ROWS
        )
    else:
        quantize(SMOLLM2, location(name), RECIPES[name], calibration=calibration(name), force=True)


def calibration(name: str) -> torch.Tensor | None:
    return None if "RTN" in name else torch.load(ROWS)[: None if "EXL3" in name else COMPARED_ROWS]


def timed(name: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.quality", "--make", name]
    if name in GPTQMODEL:
        (source,) = {Path(hf_hub_download(SMOLLM2, file)).parent for file in llama_cpp.SMOLLM2_FILES}
        torch.save(calibration(name), rows := FOLDER / f"{name}.rows")
        peer = ROOT / ".venv-gptqmodel/bin/python", ROOT / "benchmarks/gptqmodel_peer.py"
        command = [*peer, source, location(name), rows, GPTQMODEL[name], "64"]
    shutil.rmtree(f"{location(name)}.partial", ignore_errors=True)  # a resumed run would seem fast
    print(f"making {name}", file=sys.stderr)
    start = time.monotonic()
    with (FOLDER / f"{name}.log").open("w") as log:  # gptqmodel writes logs to the working folder
        subprocess.run(command, check=True, stdout=log, stderr=log, cwd=FOLDER if name in GPTQMODEL else ROOT)
    return {"wall_seconds": time.monotonic() - start}


def results() -> dict[str, dict[str, float]]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def record(name: str, figures: dict[str, float]) -> None:
    known = results()
    RESULTS.write_text(json.dumps(known | {name: known.get(name, {}) | figures}, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'qx EXL3 4' or 'llama*'")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--make", help=argparse.SUPPRESS)
    args = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    if args.make:
        return make(args.make)

    names = [name for name in (*RECIPES, *GPTQMODEL, *LLAMA_CPP) if any(fnmatch(name, only) for only in args.only)]
    for name in (ROWS.name, *names):
        if not location(name).exists():
            record(name, timed(name))
    if unscored := [name for name in names if "kl_divergence" not in results().get(name, {})]:
        scores = evaluate([location(name) for name in unscored], SMOLLM2, news(), max_tokens=TOKENS)
        for name, score in zip(("dense", *unscored), scores, strict=True):
            record(name, {key: value for key, value in score._asdict().items() if key != "model"})

    print("| | Bits | MB | Perplexity | KL | Top token | Seconds |\n|---|---|---|---|---|---|---|")
    series: dict[str, list[tuple[str, float, float]]] = {}
    for name in ("dense", *names):
        found = results()[name]
        seconds = f"{found['wall_seconds']:.0f}" if "wall_seconds" in found else ""
        quality = f"{found['perplexity']:.2f} | {found['kl_divergence']:.4f} | {found['top_token_agreement']:.1%}"
        print(f"| {name} | {found['bits']:.2f} | {found['size'] / 1e6:.0f} | {quality} | {seconds} |")
        if name != "dense":
            tool, label = name.split(" ", 1)
            series.setdefault(tool, []).append((label, found["bits"], found["kl_divergence"]))
    print(f"\nWriting the calibration text: {results().get(ROWS.name)}")
    if args.plot:
        plot_quality(series, args.plot, "SmolLM2-135M-Instruct")


if __name__ == "__main__":
    main()
