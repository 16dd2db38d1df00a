"""A GGUF file in which only the adapted tensors are new."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quant_methods.checkpoint.gguf import TensorInfo, open_header
from quant_methods.checkpoint.gguf.views import SIDECARS
from quant_methods.checkpoint.gguf.writing.container import Outgoing
from quant_methods.checkpoint.gguf.writing.copying import copied, write_like
from quant_methods.checkpoint.gguf.writing.planned import TYPE_NUMBERS, Planned
from quant_methods.errors import CheckpointError
from quant_methods.families.names import is_multimodal
from quant_methods.quantize.ggml.blocks import FORMATS
from quant_methods.quantize.ggml.mixes import EMBEDDING, HEAD
from quant_methods.quantize.ggml.rounding import load_kernel
from quant_methods.quantize.hessian import Hessian
from quant_methods.quantize.merging.blocks import merge_blocks
from quant_methods.quantize.merging.survival import Survival, merge_floats
from qx.quantizing.gguf.layout import Layout
from qx.quantizing.gguf.staging import Staging
from qx.quantizing.gguf_source import plan_model
from qx.quantizing.merging.changes import Change, Load, Target, Tensors, differs, moments
from qx.quantizing.skeleton import Skeleton
from qx.quantizing.source import Source

WIDEST = "q8_0"
FLOAT_TYPES = {"f16": "float16", "bf16": "bfloat16"}
AFRESH = "`--type` quantizes the merged model afresh"


def wider_type(name: str) -> str:
    types = {kind: kind for kind in FORMATS if kind != "mxfp4"} | FLOAT_TYPES
    if name.lower() not in types:
        raise ValueError(f"for GGUF, wider is one of {', '.join(types).upper()}, not {name!r}")
    return types[name.lower()]


class GgufTarget(Target):
    def __init__(self, source: Source, base: Skeleton, out: Path, wider: str | None) -> None:
        assert source.gguf_file and source.lora
        load_kernel()
        towers = [key for key in source.lora.changed_keys() if is_multimodal(key)]
        if towers:
            raise CheckpointError(f"the adapter changes {towers[0]}, which is not in the model's own file. {AFRESH}")
        self._source, self._out, self._wider = source, out, wider
        self._header = open_header(source.location, source.gguf_file)
        self._layout = Layout(source.skeleton, None, None, self._header.tensors)
        self._before = {
            tensor.name: tensor for tensor in plan_model(base, None, None, like=self._header.tensors).tensors
        }
        self._after = {tensor.name: tensor for tensor in self._layout.plan.tensors}
        self._stored = dict(self._header.tensors)
        if HEAD in self._after and HEAD not in self._before:
            self._untie()
        self._new = {name: self._result(tensor) for name, tensor in self._after.items() if self._is_changed(tensor)}
        self.changes = [
            Change(name, math.prod(info.shape), _bits(info), self._layout.readers(self._after[name]))
            for name, info in self._new.items()
        ]
        is_narrow = any(change.bits < FORMATS[WIDEST].bits for change in self.changes)
        self.advice = f"`--wider {WIDEST.upper() if is_narrow else 'F16'}` gives the adapted tensors a wider type"

    def _untie(self) -> None:
        """The head starts as the embedding's blocks, unless the two are still the same."""
        if differs(self._after[HEAD].values[0].tensor, self._after[EMBEDDING].values[0].tensor, HEAD):
            self._before[HEAD] = self._before[EMBEDDING]
            self._stored[HEAD] = replace(self._stored[EMBEDDING], name=HEAD)
        else:
            del self._after[HEAD]

    def _is_changed(self, tensor: Planned) -> bool:
        before, stored = self._before.get(tensor.name), self._stored.get(tensor.name)
        if before and before.shape == tensor.shape:
            pairs = zip(tensor.values, before.values, strict=True)
            if not any(differs(new.tensor, old.tensor, tensor.name) for new, old in pairs):
                return False
            if stored and math.prod(stored.shape) == math.prod(tensor.shape):
                return True
        raise CheckpointError(
            f"the adapter makes {tensor.name} {list(tensor.shape)}, and the file has no such tensor. {AFRESH}"
        )

    def _result(self, tensor: Planned) -> TensorInfo:
        stored = self._stored[tensor.name]
        result = stored
        if self._wider and stored.is_packed:
            fits = self._wider not in FORMATS or stored.shape[-1] % FORMATS[self._wider].block == 0
            widened = replace(stored, type=TYPE_NUMBERS[self._wider if fits else WIDEST])
            if widened.nbytes > stored.nbytes or stored.type_name not in FORMATS:
                result = widened
        if result.is_packed and result.type_name not in FORMATS:
            raise CheckpointError(
                f"{tensor.name} is {stored.type_name.upper()}, for which qx has no encoder. "
                f"`--wider TYPE`, such as Q4_K or {WIDEST.upper()}, gives the adapted tensors a wider type"
            )
        return result

    @contextmanager
    def staged(self, job: Mapping[str, Any]) -> Iterator[Path]:
        staging = Staging(self._out, self._source.files(), job)
        with staging.claimed():
            staging.check_space(sum(info.nbytes for info in (self._stored | self._new).values()))
            self._whole = staging.folder / "whole" / self._out.name
            yield staging.folder

    def merge(self, change: Change, seen: Sequence[Hessian | None]) -> tuple[Tensors, Survival]:
        after, before = self._after[change.name], self._before[change.name]
        stored, result = self._stored[change.name], self._new[change.name]
        pieces, survival = [], Survival()
        for index, (new, old, inputs) in enumerate(zip(after.values, before.values, seen, strict=True)):
            held = stored.stored().read(slice(index, index + 1) if after.is_stack else slice(None))
            base = old.tensor.read().float().reshape(-1, stored.shape[-1])
            update = new.tensor.read().float().view_as(base) - base
            held = held.reshape(len(base), -1)
            if result.is_packed:
                hessian, held_out = (
                    it if it is None else self._layout.in_file_order(after, it) for it in moments(inputs)
                )
                own = held if result.type == stored.type else None
                piece, measured = merge_blocks(base, update, own, result.type_name, hessian, change.name, held_out)
            else:  # the file's own floats are exact, and `base` has been through the family's transforms
                dtype = getattr(torch, result.type_name)
                piece, measured = merge_floats(base if stored.is_packed else held, update, dtype, change.name)
            pieces.append(piece.contiguous().view(-1).view(torch.uint8))
            survival += measured
        return {"bytes": torch.cat(pieces)}, survival

    def assemble(self, load: Load) -> Path:
        def chunks(name: str) -> Iterator[bytes]:
            yield load(name)["bytes"].numpy().tobytes()

        # A new type has these in its own scales.
        spent = {f"{name.removesuffix('.weight')}.{suffix}" for name in self._new for suffix in SIDECARS}
        spent &= self._stored.keys() - self._after.keys()
        tensors = [
            Outgoing(self._new[name], chunks(name)) if name in self._new else copied(info)
            for name, info in self._stored.items()
            if name not in spent
        ]
        self._whole.parent.mkdir(exist_ok=True)
        with self._whole.open("wb") as file:
            write_like(file, self._header, tensors)
        return self._whole

    def publish(self) -> None:
        self._whole.replace(self._out)


def _bits(info: TensorInfo) -> float:
    return 8 * info.nbytes / math.prod(info.shape)
