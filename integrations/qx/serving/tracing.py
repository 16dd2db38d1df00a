"""Tensors without storage, which record what an engine's weight loader does.

The engine is handed a `StandIn` for each packed weight, and its layers hold a `Blank` in place of each dense one.
It renames, slices and copies as it would for a dense model, and each copy is noted as a `RecordedCopy`. So fused
layers, tensor-parallel slices, replicated heads and padding come out as the engine means them, with no copy of its
rules here.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
from torch.utils._pytree import tree_map_only

from quant_methods.errors import CheckpointError
from quant_methods.kernels import ops
from quant_methods.weights.packed import PackedWeight

aten = torch.ops.aten
CPU = torch.device("cpu")


class Region(NamedTuple):
    """A rectangle of a matrix. A stack of experts counts as one matrix, with each expert's rows after the last's."""

    rows: range
    columns: range


class RecordedCopy(NamedTuple):
    region: Region
    value: PackedWeight | torch.Tensor
    source: str | None  # the module that it was cut from, unless the engine computed it


def labelled(tensor: torch.Tensor, source: str) -> torch.Tensor:
    """A dense tensor, marked so that a piece cut from it knows its module."""
    tensor.untyped_storage().qx_source = source  # type: ignore[attr-defined]
    return tensor


@dataclass(eq=False)
class Source:
    """A packed module of the checkpoint."""

    name: str
    size: tuple[int, int]  # outputs, inputs
    load: Callable[[], PackedWeight]
    used: bool = False
    expanded: bool = False  # the engine needed its dense values


@dataclass(eq=False)
class Joined:
    """Matrices whose rows follow one another, of which some are packed: a stack of experts, or a fused layer."""

    name: str
    size: tuple[int, int]
    members: list[torch.Tensor]
    starts: list[int]  # the first row of each

    @classmethod
    def of(cls, members: Sequence[torch.Tensor]) -> torch.Tensor:
        packed = next((member for member in members if isinstance(member, StandIn)), None)
        if packed is None:
            return torch.cat(list(members))
        *starts, rows = accumulate(map(len, members), initial=0)
        return StandIn.of(cls(packed.owner.name, (rows, packed.shape[1]), list(members), starts), packed.dtype)

    def cuts(self, region: Region) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each member's share of a region, and the region's rows that it takes."""
        rows, columns = region
        for index in range(bisect_right(self.starts, rows.start) - 1, bisect_left(self.starts, rows.stop)):
            member, first = self.members[index], self.starts[index]
            start, stop = max(rows.start, first), min(rows.stop, first + len(member))
            share = member[start - first : stop - first, columns.start : columns.stop]
            yield slice(start - rows.start, stop - rows.start), share


@dataclass(eq=False)
class Target:
    """A weight of the engine's model, and what has been written to it."""

    name: str
    size: tuple[int, int]  # rows, columns
    pieces: dict[Region, RecordedCopy] = field(default_factory=dict)
    zeros: list[Region] = field(default_factory=list)
    device: torch.device = CPU  # each piece goes there at once, so that host memory holds one weight at a time
    is_tied: bool = False  # several layers hold it


class TracedTensor(torch.Tensor):
    """A view of a contiguous matrix that has no storage."""

    owner: Any

    @classmethod
    def like(cls, geometry: torch.Tensor, owner: Source | Joined | Target) -> Self:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, geometry.shape, geometry.stride(), geometry.storage_offset(), dtype=geometry.dtype, device=CPU
        )
        tensor.owner = owner
        return tensor

    def viewing(self, matrix: torch.Tensor) -> torch.Tensor:
        """The same view of a real matrix."""
        return matrix.as_strided(self.shape, self.stride(), self.storage_offset())

    def region(self) -> Region | None:
        """The rectangle that a two-dimensional view covers in the matrix's own orientation, if it is one."""
        width = self.owner.size[1]
        row, column = divmod(int(self.storage_offset()), width)
        if self.ndim != 2 or self.stride(1) != 1 or column + self.shape[1] > width:
            return None
        if self.shape[0] > 1 and self.stride(0) != width:
            return None
        return Region(range(row, row + self.shape[0]), range(column, column + self.shape[1]))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.owner.name}, {list(self.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if func.is_view and isinstance(first, TracedTensor):
            geometry = first.viewing(torch.empty(first.owner.size, dtype=first.dtype, device="meta"))
            result = func(geometry, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: first.like(view, first.owner), result)
        if isinstance(first, StandIn) and func is aten.clone.default and first.is_upright():
            return first.like(first, first.owner)  # `contiguous()` of a cut; nothing can write to either
        if func is aten.cat.default and _stack_as_rows(*args, **kwargs):
            return Joined.of(first)
        if isinstance(first, Blank) and func is aten.copy_.default:
            first.record(args[1])
            return first
        if isinstance(first, Blank) and (func is aten.zero_.default or (func is aten.fill_.Scalar and args[1] == 0)):
            first.record(None)
            return first
        if isinstance(first, TracedTensor) and func is aten.zeros_like.default:
            return func(torch.empty(first.shape, dtype=first.dtype), **kwargs)
        if isinstance(first, TracedTensor) and func._schema.is_mutable:
            raise CheckpointError(f"the engine changes {first.owner.name} in place ({func}), which qx cannot follow")
        args, kwargs = tree_map_only(TracedTensor, lambda tensor: tensor.dense(), (args, kwargs))
        return func(*args, **kwargs)

    def dense(self) -> torch.Tensor:
        raise NotImplementedError


def _stack_as_rows(tensors: Sequence[torch.Tensor], dim: int = 0) -> bool:
    is_alike = all(tensor.ndim == 2 and tensor.shape[1] == tensors[0].shape[1] for tensor in tensors)
    traced = [tensor for tensor in tensors if isinstance(tensor, TracedTensor)]
    return dim in (0, -2) and is_alike and all(isinstance(tensor, StandIn) and tensor.region() for tensor in traced)


class StandIn(TracedTensor):
    @classmethod
    def of(cls, source: Source | Joined, dtype: torch.dtype) -> StandIn:
        return cls.like(torch.empty(source.size, dtype=dtype, device="meta"), source)

    def is_upright(self) -> bool:
        """Whether it is a rectangle of the matrix, or a stack of such."""
        matrix: Any = self[0] if self.ndim == 3 and len(self) else self
        return matrix.region() is not None

    def dense(self) -> torch.Tensor:
        """The values, for an engine that computes with a weight or keeps it outside its quantizable layers."""
        if isinstance(self.owner, Joined):
            members = tree_map_only(StandIn, StandIn.dense, self.owner.members)
            return self.viewing(torch.cat(members).to(self.dtype))
        self.owner.used = self.owner.expanded = True
        weight = self.owner.load()
        return self.viewing(ops.dequantize(weight.data, weight.layout, self.dtype).contiguous())

    def cut(self, region: Region) -> PackedWeight:
        weight = self.owner.load()
        outputs, inputs = self.owner.size
        if len(region.rows) < outputs:
            weight = weight.cut_rows(region.rows.start, region.rows.stop)
        if len(region.columns) < inputs:
            weight = weight.cut_columns(region.columns.start, region.columns.stop)
        return weight


class Blank(TracedTensor):
    owner: Target

    @classmethod
    def replacing(cls, parameter: torch.Tensor, name: str, device: torch.device = CPU) -> Blank:
        """A parameter with the shape and loader attributes of another."""
        target = Target(name, (parameter.shape[:-1].numel(), parameter.shape[-1]), device=device)
        blank = cls.like(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), target)
        vars(blank).update(vars(parameter), owner=target)
        vars(blank)["_is_param"] = True  # torch's mark of a parameter of a tensor subclass
        return blank

    def dense(self) -> torch.Tensor:
        raise CheckpointError(f"the engine reads the dense values of {self.owner.name}, which qx holds packed")

    def record(self, value: torch.Tensor | None) -> None:
        """Note that this view was filled with `value`, or with zeros."""
        if isinstance(value, StandIn) and isinstance(value.owner, Source):
            value.owner.used = True
        if self.numel() == 0:
            return
        if value is not None and value.shape != self.shape:
            raise CheckpointError(f"{self.owner.name} takes {list(self.shape)}, but is given {list(value.shape)}")
        if self.ndim > 2:
            for index in range(len(self)):
                self[index].record(None if value is None else value[index])  # type: ignore[attr-defined]
            return
        if (region := self.region()) is None:
            raise CheckpointError(f"the engine fills {self.owner.name} in an order that qx cannot follow")
        if value is None:
            self.owner.zeros.append(region)
        elif isinstance(value, StandIn) and isinstance(value.owner, Joined) and (part := value.region()):
            for rows, share in value.owner.cuts(part):
                self[rows].record(share)  # type: ignore[attr-defined]
        elif isinstance(value, StandIn) and (part := value.region()):
            cut = value.cut(part)
            uploaded = PackedWeight(cut.layout, cut.data.to(self.owner.device))
            self.owner.pieces[region] = RecordedCopy(region, uploaded, value.owner.name)
        else:
            source = (
                value.owner.name if isinstance(value, StandIn) else getattr(value.untyped_storage(), "qx_source", None)
            )
            self.owner.pieces[region] = RecordedCopy(
                region, value.to(self.owner.device, self.dtype, copy=True).contiguous(), source
            )
