"""`quantize`: checks a request, and hands it to the writer of its format.

Each writer is imported late. torch and transformers take seconds to import, and a dense GGUF file needs neither.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from quant_methods.checkpoint import find_checkpoint
from quant_methods.checkpoint.staging import MAX_SHARD_SIZE
from quant_methods.checkpoint.writing.side_files import adapter_beside
from quant_methods.quantize.ggml import rounding
from quant_methods.quantize.recipe import LayerReport, Progress, Recipe
from qx.quantizing.gguf.direct import dense_header, quantize_directly
from qx.quantizing.gguf.staging import check_output

if TYPE_CHECKING:
    from torch import Tensor


def quantize(
    model: str | Path,
    out: str | Path,
    recipe: Recipe,
    *,
    calibration: str | Path | Tensor | None = None,
    imatrix: str | Path | None = None,
    adapter: str | Path | None = None,
    device: str = "cpu",
    gguf_file: str | None = None,
    mmproj_file: str | None = None,
    revision: str | None = None,
    force: bool = False,
    max_shard_size: int = MAX_SHARD_SIZE,
    progress: Progress = lambda stage, done, total, layer: None,
) -> list[LayerReport]:
    """Write a model as a GGUF file, or as an EXL3, GPTQ or AWQ checkpoint. A call that was killed resumes.

    Example:
        ```python
        quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "smol.gguf", Recipe("gguf", type="Q4_K_M"))
        ```

    Args:
        model: a folder, a `.gguf` file or a Hub id. It may be quantized already.
        out: the folder, or the `.gguf` file, to write.
        recipe: the format and its settings.
        calibration: a text file, or token ids [rows, length]. By default the model writes its own text.
        imatrix: for GGUF, llama.cpp's importance matrix, in place of calibration.
        adapter: a LoRA to merge first. On a quantized model use `merge`, as rounding afresh can erase the update.
        device: where calibration runs.
        gguf_file: which GGUF file, where `model` holds several.
        mmproj_file: a GGUF model's projector, to keep with it in a checkpoint of another format.
        revision: a branch, tag or commit on the Hub.
        force: replace what is in `out`.
        max_shard_size: the most bytes of one safetensors file.
        progress: is called with the stage's name, its work done and in all, and each layer as it is finished.

    Returns:
        A report for each layer that was quantized.
    """
    out = Path(out)
    imatrix = None if imatrix is None else Path(imatrix)
    _check_data(recipe, calibration, imatrix)
    if recipe.format != "gguf":
        from quant_methods.quantize import trellis
        from qx.quantizing.folders import quantize_folder
        from qx.quantizing.source import Source

        if recipe.format == "exl3":
            trellis.load_kernel()
        source = Source(model, gguf_file, revision, adapter, device, keep_unused=True, mmproj_file=mmproj_file)
        return quantize_folder(source, out, recipe, calibration, force, max_shard_size, progress)

    if mmproj_file:
        raise ValueError("mmproj_file does not apply to gguf, which keeps the projector in a file of its own")
    if recipe.is_packed:
        rounding.load_kernel()
    check_output(out, force)
    location, gguf_file = find_checkpoint(model, gguf_file, revision=revision)
    runs_no_text = recipe.method == "rtn" or imatrix is not None
    if gguf_file and recipe.type and recipe.is_packed and runs_no_text and not adapter:
        header = dense_header(location, gguf_file)
        if header:
            adapter_beside(location, gguf_file)  # warns that it is left out
            return quantize_directly(header, out, recipe.type, imatrix, progress)

    from qx.quantizing.gguf.pipeline import quantize_gguf
    from qx.quantizing.source import Source

    source = Source(location, gguf_file, None, adapter, device, dtype="float32", as_gguf=True)
    return quantize_gguf(source, out, recipe, calibration, imatrix, force, progress)


def _check_data(recipe: Recipe, calibration: str | Path | Tensor | None, imatrix: Path | None) -> None:
    """Refuses, before the model is opened, text or an importance matrix that is missing or would go unused."""
    has_text = calibration is not None
    if recipe.algorithm == "rtn" and has_text:
        raise ValueError("the method rtn takes no calibration text")
    for path in calibration, imatrix:
        if isinstance(path, str | Path) and str(path) != "-":
            Path(path).stat()
    if imatrix and recipe.format != "gguf":
        raise ValueError(f"imatrix does not apply to {recipe.format}")
    if not recipe.is_packed and (has_text or imatrix):
        raise ValueError(f"{recipe.type} takes no calibration text and no importance matrix")
    if imatrix and (has_text or recipe.size or recipe.method == "gptq"):
        raise ValueError("an importance matrix takes the place of calibration, which a size and the method gptq need")
