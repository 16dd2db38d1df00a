"""Finds the mmproj file of a GGUF model. On the Hub, only headers and a few rows are fetched for that."""

from __future__ import annotations

import math
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from quant_methods.checkpoint.gguf import views
from quant_methods.checkpoint.gguf.config import read_architecture
from quant_methods.checkpoint.gguf.header import Header, TensorInfo
from quant_methods.checkpoint.gguf.parts import open_header
from quant_methods.checkpoint.gguf.projector import UNUSED_TENSORS, Tower, read_tower
from quant_methods.checkpoint.gguf.types import BLOCK_TYPES
from quant_methods.checkpoint.gguf_names import first_part, weight_files
from quant_methods.checkpoint.location import Location
from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.projectors import projectors_for

if TYPE_CHECKING:
    import numpy as np


class NoProjectorError(CheckpointError):
    """No mmproj file beside a model fits it."""

    def __init__(self, message: str, reasons: list[str] | None = None) -> None:
        super().__init__(message)
        self.reasons = reasons or []  # why each one that lies there does not


def open_mmproj_header(location: Location, name: str) -> Header:
    """`name` is one that `find_mmproj` gives."""
    path = Path(name)
    return open_header(Location(str(path.parent)), path.name) if path.is_absolute() else open_header(location, name)


def find_mmproj(location: Location, gguf_file: str | None, named: str | Path | None = None) -> str:
    """The file that the user `named`, or the one beside the model, by its name in `location` or its absolute path."""
    if gguf_file is None:
        raise CheckpointError(f"an mmproj file goes with a GGUF model, and {location} is not one")
    location = location.in_ranges(0)
    if named is not None:
        return _named_file(location, gguf_file, Path(named))
    text = open_header(location, gguf_file)
    architecture = read_architecture(text)
    if not projectors_for(architecture):
        raise NoProjectorError(f"{text.path} has the architecture {architecture}, for which qx reads no mmproj file")
    towers, reasons = {}, []
    for name in _candidates(location, gguf_file):
        try:
            towers[name] = read_tower(open_header(location, name), text)
        except CheckpointError as error:
            reasons.append(str(error))
    if not towers:
        advice = "Images need one: put it there, or name it as mmproj_file or --mmproj"
        raise NoProjectorError(". ".join(reasons) or f"{text.path} has no mmproj file beside it. {advice}", reasons)
    best = max(towers, key=lambda name: _precision(towers[name]))
    if not all(_is_same(towers[best], tower, location) for name, tower in towers.items() if name != best):
        raise CheckpointError(
            f"{location} has several projectors that fit {gguf_file}, and they differ. "
            f"Name one as mmproj_file or --mmproj: {', '.join(towers)}"
        )
    return best


def leading_row(type_name: str, tensor: StoredTensor, index: int = 0) -> np.ndarray:
    """One index of a tensor's first axis, in float32, without torch."""
    import gguf

    kind = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}.get(type_name, type_name.upper())
    try:
        row = views.row_run(tensor, index, 1).read_bits().view("uint8")
        return gguf.dequantize(row, gguf.GGMLQuantizationType[kind]).astype("float32").ravel()
    except (KeyError, NotImplementedError):
        raise CheckpointError(f"{tensor.name} is {kind}, of which qx cannot read a single row") from None


def _named_file(location: Location, gguf_file: str, named: Path) -> str:
    if not named.is_absolute() and ".." not in named.parts:
        for name in named.as_posix(), str(PurePosixPath(gguf_file).parent / named):
            if location.find_weights(name):
                return name
    if not named.is_file():
        raise CheckpointError(f"the mmproj file {named} is neither in {location} nor a path that exists")
    return str(named.absolute())


def _candidates(location: Location, gguf_file: str) -> list[str]:
    """Those in the model's folder, or else any: a repository may have a folder for each type, and share them."""
    folder = PurePosixPath(gguf_file).parent
    files = {first_part(name) for name in weight_files(location.list_files(or_cached=True), ".gguf")}
    if location.is_local:
        files |= {str(folder / path.name) for path in (location.folder / folder).glob("[!.]*.gguf")}
    names = sorted(name for name in files - {gguf_file} if "mmproj" in PurePosixPath(name).name.lower())
    return [name for name in names if PurePosixPath(name).parent == folder] or names


def _bits(info: TensorInfo) -> float:
    """float16 holds a weight more closely than bfloat16 does."""
    if info.is_packed:
        return 8 * BLOCK_TYPES[info.type].nbytes / BLOCK_TYPES[info.type].weights
    return {"float32": 32, "float16": 16, "bfloat16": 15}[info.type_name]


def _precision(tower: Tower) -> tuple[float, int]:
    """The bits of most weights in the linear layers, and then the size."""
    weights: Counter[float] = Counter()
    for info in tower.header.tensors.values():
        weights[_bits(info)] += math.prod(info.shape) * (len(info.shape) == 2 and "position" not in info.name)
    return weights.most_common(1)[0][0], sum(info.nbytes for info in tower.header.tensors.values())


def _is_same(one: Tower, other: Tower, location: Location) -> bool:
    """Whether they have the same settings and vectors, and matrices that start alike."""
    ours, theirs = (
        {name: info for name, info in tower.header.tensors.items() if not name.startswith(UNUSED_TENSORS)}
        for tower in (one, other)
    )
    shapes = [{name: info.shape for name, info in tensors.items()} for tensors in (ours, theirs)]
    if one.projector is not other.projector or one.settings != other.settings or shapes[0] != shapes[1]:
        return False
    names = list(ours)
    if not location.is_local:  # each row is a request
        last = f"v.blk.{one.settings.get('num_hidden_layers', 0) - 1}."
        names = [name for name in names if name.startswith(last) or not name.startswith("v.blk.")]
    return all(location.map(lambda name: _agree(ours[name], theirs[name]), names))


def _agree(one: TensorInfo, other: TensorInfo) -> bool:
    """Within the rounding of the coarser type. A vector is float32 in every type of file, and so must be equal."""
    import numpy as np

    if len(one.shape) == 1 and one.type == other.type:
        return np.array_equal(one.stored().read_bits(), other.stored().read_bits())
    ours, theirs = (leading_row(info.type_name, info.stored()) for info in (one, other))
    allowed = 2 ** (3 - min(_bits(one), _bits(other), 10))
    return bool(np.linalg.norm(ours - theirs) <= allowed * np.linalg.norm(ours) + 1e-6)
