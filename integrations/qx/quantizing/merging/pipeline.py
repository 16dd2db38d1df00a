"""From a quantized base and an adapter to one checkpoint of the base's format, measured before it is published."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quant_methods.checkpoint.writing.writer import MAX_SHARD_SIZE, check_output
from quant_methods.errors import CheckpointError
from quant_methods.quantize.hessian import Hessian
from quant_methods.quantize.merging.survival import Survival, share_kept
from quant_methods.quantize.recipe import LayerReport, Progress, Recipe
from qx.exporting import dense_checkpoint
from qx.quantizing.calibration import Walk
from qx.quantizing.gguf import staging
from qx.quantizing.gguf.inputs import observe_layers
from qx.quantizing.merging.changes import Change, SplitHessian, Target, Tensors
from qx.quantizing.merging.folder import ADVICE, FolderTarget
from qx.quantizing.merging.gguf import GgufTarget, wider_type
from qx.quantizing.merging.trial import AdaptedText, Perplexities, compare
from qx.quantizing.skeleton import Skeleton, matrix
from qx.quantizing.source import Source, save_whole

logger = logging.getLogger(__name__)

SCORED_ROWS = 16  # at most, and a quarter of all


class Merged(NamedTuple):
    """What `merge` measured.

    Attributes:
        kept: the share of the update that is in the result.
        perplexities: `base`, `adapted` and `merged`, and `gain_kept`. None without text, or if the model writes none.
        layers: a report for each tensor that was changed.
    """

    kept: float
    perplexities: Perplexities | None
    layers: list[LayerReport]


@torch.no_grad()
def merge(
    model: str | Path,
    out: str | Path,
    adapter: str | Path,
    *,
    wider: str | int | None = None,
    min_kept: float = 0.9,
    method: str | None = None,
    calibration: str | Path | Tensor | None = None,
    rows: int | None = None,
    row_length: int = 128,
    seed: int = 0,
    device: str = "cpu",
    gguf_file: str | None = None,
    revision: str | None = None,
    force: bool = False,
    max_shard_size: int = MAX_SHARD_SIZE,
    progress: Progress = lambda stage, done, total, layer: None,
) -> Merged:
    """Merge a LoRA into a quantized base, which keeps its format and size. A call that was killed resumes.

    Example:
        ```python
        result = merge("base.gguf", "tuned.gguf", "my-lora", calibration="training-data.jsonl")
        print(result.kept)
        ```

    Args:
        model: a GGUF file, or a GPTQ, AWQ or EXL3 checkpoint, as a path or a Hub id.
        out: the `.gguf` file, or the folder, to write.
        adapter: a PEFT adapter's folder or Hub id, or a llama.cpp LoRA file.
        wider: for the adapted tensors, a GGUF type such as "Q8_0", or bits for GPTQ and EXL3.
        min_kept: with less of the update kept, or less of the adapter's gain on `calibration`, nothing is written.
        method: "rtn" uses no text, and measures no perplexity.
        calibration: a text file or token ids [rows, length], best like the adapter's training data. By default the
            adapted model writes its own.
        rows: of calibration tokens. By default at least 32, and 4 tokens for each input of the widest layer.
        row_length: tokens in a row.
        seed: decides the calibration rows.
        device: where the model runs.
        gguf_file: which GGUF file, where `model` holds several.
        revision: a branch, tag or commit on the Hub.
        force: replace what is in `out`.
        max_shard_size: the most bytes of one safetensors file.
        progress: is called with the stage's name, its work done and in all, and each tensor as it is finished.

    Returns:
        How much of the update, and of its gain, the result has kept.
    """
    if not 0 <= min_kept <= 1:
        raise ValueError(f"min_kept is a share from 0 to 1, not {min_kept}")
    if method not in (None, "rtn"):
        raise ValueError(f"a merge takes the method rtn or none, not {method!r}")
    if method == "rtn" and calibration is not None:
        raise ValueError("the method rtn takes no calibration text")
    if method is None and not find_spec("peft"):
        raise ValueError('measuring a merge needs PEFT: pip install "qx-quant[peft]", or use the method rtn')
    shape = Recipe("gptq", rows=rows, row_length=row_length, seed=seed)  # of the text
    source = Source(model, gguf_file, revision, adapter, device, dtype="float32", keep_unused=True)
    target = _target(source, Path(out), wider, force, max_shard_size)
    if not target.changes:
        raise CheckpointError(f"the adapter {adapter} changes no weight")
    readers = (layer for change in target.changes for layer in change.readers if layer)
    widest = max((matrix(layer).shape[1] for layer in readers), default=1)
    reads_text = method is None and source.skeleton.reads_text
    text = AdaptedText(source, shape, calibration, widest // 2) if reads_text else None

    job: dict[str, object] = {"command": "merge", "qx": version("qx-quant"), "file": source.gguf_file, "wider": wider}
    job |= {"text": [text.digest, rows, row_length, seed] if text else None}
    with target.staged(job) as folder:
        run, scored = _Run(target, folder, progress), None
        if text:
            tokens = text.rows(folder, progress)
            spare = min(SCORED_ROWS, len(tokens) // 4)
            scored = tokens[:spare] if spare else tokens
            run.calibrated(source.skeleton, tokens[spare:])
        run.merge(target.changes, {})
        kept = share_kept(run.survivals.values())
        if kept < min_kept:
            raise _too_little(f"{kept:.0%} of the update", min_kept, target)

        whole, perplexities = target.assemble(run.load), None
        if text and scored is not None and source.skeleton.writes_text:
            progress("measuring", 0, 1, None)
            perplexities = compare(source, whole, scored, text.unscored)
            _judge(perplexities, min_kept, target, is_users_text=calibration is not None)
        target.publish()
    return Merged(kept, perplexities, run.reports)


def _target(source: Source, out: Path, wider: str | int | None, force: bool, max_shard_size: int) -> Target:
    assert source.lora
    method = source.stored.quantization.get("quant_method")
    if not source.gguf_file and method not in ADVICE:
        raise CheckpointError(
            f"{source.location} is {method or 'dense'}, and a merge keeps only GGUF, GPTQ, AWQ and EXL3. "
            "`--format` with `--bits` or `--type` quantizes the merged model afresh"
        )
    if source.lora.brings_a_head:
        raise CheckpointError(
            f"the adapter {source.lora.source} makes another kind of model: `qx dequantize` merges it"
        )
    (staging.check_output if source.gguf_file else check_output)(out, force)
    device = source.skeleton.device
    base = Skeleton(dense_checkpoint(source.stored, "float32", None, device, keep_unused=True), device)
    if source.gguf_file:
        return GgufTarget(source, base, out, None if wider is None else wider_type(str(wider)))
    if wider is not None and not str(wider).isdecimal():
        raise ValueError(f"for {method}, wider is a number of bits, not {wider!r}")
    bits = None if wider is None else int(wider)
    return FolderTarget(source, base, out, bits, {"force": force, "max_shard_size": max_shard_size})


def _too_little(what: str, min_kept: float, target: Target) -> CheckpointError:
    return CheckpointError(
        f"the merge keeps {what}, and --min-kept asks for {min_kept:.0%}, so nothing was written. {target.advice}"
    )


def _judge(found: Perplexities, min_kept: float, target: Target, is_users_text: bool) -> None:
    """The model's own text may hardly touch what the adapter taught, so a shortfall there proves less."""
    if found.gain_kept is None or found.gain_kept >= min_kept or not min_kept:
        return
    what = f"{found.gain_kept:.0%} of the adapter's gain in perplexity"
    if is_users_text:
        raise _too_little(
            f"{what} ({found.base:.2f} to {found.adapted:.2f}; merged {found.merged:.2f})", min_kept, target
        )
    message = "qx: warning: the merge keeps %s on the model's own text. `--calibration` measures it on yours. %s"
    logger.warning(message, what, target.advice)


class _Run:
    """Each finished change is a file of the folder, which a later run does not make again."""

    def __init__(self, target: Target, folder: Path, progress: Progress) -> None:
        self._target, self._progress = target, progress
        self._paths = {change.name: folder / f"{number}.pt" for number, change in enumerate(target.changes)}
        self._done, self._total = 0, sum(change.size for change in target.changes)
        self.survivals: dict[str, Survival] = {}
        self.reports: list[LayerReport] = []

    def load(self, name: str) -> Tensors:
        return torch.load(self._paths[name], mmap=True)["tensors"]

    def calibrated(self, skeleton: Skeleton, rows: Tensor) -> None:
        """Each layer on the inputs that it has in the adapted model."""
        self._progress("merging", 0, self._total, None)
        walk = Walk(skeleton, rows)
        names = {module: name for name, module in skeleton.model.named_modules()}
        with walk.started():
            for position, root in enumerate(walk.visits):
                inner = set(root.modules())
                changes = [change for change in self._target.changes if inner.intersection(change.readers)]
                if root is skeleton.head and not changes:
                    break
                layers = {names[layer]: layer for change in changes for layer in change.readers if layer}
                with skeleton.filled(root):
                    seen = observe_layers(walk, position, layers, skeleton.head, SplitHessian)[1]
                    self.merge(changes, seen)

    def merge(self, changes: list[Change], seen: Mapping[nn.Module | None, Hessian]) -> None:
        for change in changes:
            if change.name in self.survivals:
                continue
            path = self._paths[change.name]
            if not path.exists():
                tensors, survival = self._target.merge(change, [seen.get(layer) for layer in change.readers])
                save_whole({"tensors": tensors, "survival": list(survival.sums)}, path)
            survival = self.survivals[change.name] = Survival(tuple(torch.load(path, mmap=True)["survival"]))
            self.reports.append(LayerReport(change.name, change.bits, survival.error))
            self._done += change.size
            self._progress("merging", self._done, self._total, self.reports[-1])
