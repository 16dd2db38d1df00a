"""A packed weight: one run of bytes and the layout that explains it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from quant_methods.weights import cuts
from quant_methods.weights.layout import ALIGNMENT, MAX_CACHED, Layout, Part
from quant_methods.weights.matrices import Dense, Field, Grouped, Matrix, ceil_div, require, round_up
from quant_methods.weights.memory import suits_huge_pages, zeros_on_huge_pages
from quant_methods.weights.packing import pack, unpack

Fields = dict[str, Tensor]
BLOCK_WEIGHTS = 1 << 21  # unpacked at a time, which bounds scratch memory


def row_blocks(part: Part, weights: int = BLOCK_WEIGHTS) -> Iterator[slice]:
    """Runs of the matrix's rows that can be written and decoded on their own."""
    step = round_up(ceil_div(weights, part.matrix.columns), max(32, cuts.row_block(part)))
    return (slice(start, min(start + step, part.matrix.rows)) for start in range(0, part.matrix.rows, step))


def check_bytes(data: Tensor, layout: Layout, operand: Tensor) -> None:
    """What a kernel must know before it takes the address of `data`."""
    if data.dtype is not torch.uint8 or data.ndim != 1 or data.numel() != layout.nbytes or not data.is_contiguous():
        raise ValueError(f"expected {layout.nbytes} contiguous packed bytes, got {data.dtype} {list(data.shape)}")
    if not (data.is_cpu and operand.is_cpu) and data.device != operand.device:
        raise ValueError(f"the packed weight is on {data.device}, and its input on {operand.device}")


@dataclass(frozen=True, eq=False)
class PackedWeight:
    layout: Layout
    data: Tensor  # uint8 [layout.nbytes]

    @staticmethod
    def empty(layout: Layout, device: torch.device | str = "cpu") -> PackedWeight:
        return PackedWeight(layout, _allocate(torch.zeros, layout.nbytes, device))

    @staticmethod
    def unfilled(layout: Layout) -> PackedWeight:
        """For a caller that will write every field. Only the gaps between them are cleared."""
        weight = PackedWeight(layout, _allocate(torch.empty, layout.nbytes, "cpu"))
        for field, offset in weight.part.sections.values():
            if field.nbytes % ALIGNMENT:
                weight.data.numpy()[offset + field.nbytes : offset + round_up(field.nbytes, ALIGNMENT)] = 0
        return weight

    @staticmethod
    def from_fields(part: Part | Matrix, fields: Mapping[str, Tensor]) -> PackedWeight:
        weight = PackedWeight.empty(Layout.of(part), next(iter(fields.values())).device)
        wanted = {name: field.shape for name, field in weight.part.fields().items()}
        given = {name: tuple(values.shape) for name, values in fields.items()}
        require(given == wanted, f"the layout has the fields {wanted}, not {given}")
        weight.write(fields)
        return weight

    @staticmethod
    def from_dense(values: Tensor) -> PackedWeight:
        """A view of a float matrix, if that is contiguous."""
        layout = _dense_layout(*values.shape, values.dtype)
        return PackedWeight(layout, values.detach().reshape(-1).contiguous().view(torch.uint8))

    @staticmethod
    def concatenate(weights: Sequence[PackedWeight]) -> PackedWeight:
        if len(weights) == 1:
            return weights[0]
        pieces = [piece for weight in weights for piece in weight.parts]
        fused = PackedWeight.empty(Layout.of(*(piece.part for piece in pieces)), pieces[0].data.device)
        for target, piece in zip(fused.parts, pieces, strict=True):
            target.data.copy_(piece.data)
        return fused

    @property
    def part(self) -> Part:
        require(len(self.layout.parts) == 1, "a fused weight has fields only in its parts")
        return self.layout.parts[0]

    @property
    def parts(self) -> list[PackedWeight]:
        """Views of the parts."""
        if len(self.layout.parts) == 1:
            return [self]
        placed = zip(self.layout.parts, self.layout.offsets, strict=True)
        return [PackedWeight(Layout.of(part), self.data[start : start + part.nbytes]) for part, start in placed]

    def section(self, name: str) -> Tensor:
        """A view of one field's packed bytes."""
        field, offset = self.part.sections[name]
        return self.data[offset : offset + field.nbytes]

    def write(self, fields: Mapping[str, Tensor], first_row: int = 0) -> None:
        """Pack whole strips of the matrix's rows. Narrow values must fit their bits."""
        for name, values in fields.items():
            field = self.part.sections[name].field
            start = 0 if field.packing == "shared" else first_row // _rows_per_entry(field)
            stop = start + len(values)
            whole = start % field.strip == 0 == stop % field.strip and field.packing != "shared"
            ends = start % field.strip == 0 and stop == field.shape[0]
            fits = values.shape[1:] == field.shape[1:] and stop <= field.shape[0] and (whole or ends)
            if not fits or values.dtype != getattr(torch, field.dtype):
                raise ValueError(f"{values.dtype} {list(values.shape)} at row {first_row} does not fit {name}: {field}")
            pack(field, values, self.strips(name, start, stop))

    def read(self, rows: slice = slice(None)) -> Fields:
        """The logical fields of some of the matrix's rows, and the shared ones. Some may be views."""
        return {name: self.read_field(name, rows) for name in self.part.sections}

    def read_field(self, name: str, rows: slice = slice(None)) -> Tensor:
        field = self.part.sections[name].field
        if field.packing == "shared":
            return unpack(field, self.section(name))
        start, stop = (row // _rows_per_entry(field) for row in rows.indices(self.part.matrix.rows)[:2])
        skipped = start % field.strip
        return unpack(field, self.strips(name, start, stop))[skipped : skipped + stop - start]

    def cut_rows(self, start: int, stop: int) -> PackedWeight:
        """A copy that gives only these outputs."""
        result = PackedWeight.empty(cuts.cut_rows(self.layout, start, stop), self.data.device)
        sources = self.parts
        for target, (index, cut) in zip(result.parts, cuts.row_cuts(self.layout, start, stop), strict=True):
            runs = _byte_runs(sources[index].layout, target.layout, cut.start)
            if runs is not None:
                for whole, piece in runs:
                    target.data[piece] = sources[index].data[whole]
                continue
            for rows in row_blocks(cut.part):
                target.write(sources[index].read(slice(cut.start + rows.start, cut.start + rows.stop)), rows.start)
        return result

    def paste_rows(self, piece: PackedWeight, start: int) -> None:
        """Put back what `cut_rows` took from `start` on."""
        targets, stop = self.parts, start + piece.layout.out_features
        require(cuts.cut_rows(self.layout, start, stop) == piece.layout, "the piece was not cut from these rows")
        for source, (index, cut) in zip(piece.parts, cuts.row_cuts(self.layout, start, stop), strict=True):
            target, end = targets[index], cut.start + cut.part.matrix.rows
            runs = _byte_runs(target.layout, source.layout, cut.start)
            if runs is not None:
                for whole, run in runs:
                    target.data[whole] = source.data[run]
                continue
            for rows in row_blocks(target.part):
                low, high = max(rows.start, cut.start), min(rows.stop, end)
                if low >= high:
                    continue
                fields = {name: values.clone() for name, values in target.read(rows).items()}
                for name, values in source.read(slice(low - cut.start, high - cut.start)).items():
                    field = target.part.sections[name].field
                    at = 0 if field.packing == "shared" else (low - rows.start) // _rows_per_entry(field)
                    fields[name][at : at + len(values)] = values
                target.write(fields, rows.start)

    def cut_columns(self, start: int, stop: int) -> PackedWeight:
        """A copy that takes only these inputs. The outputs of complementary cuts add up to the whole's."""
        result = PackedWeight.empty(cuts.cut_columns(self.layout, start, stop), self.data.device)
        for target, source in zip(result.parts, self.parts, strict=True):
            if target.part.matrix == source.part.matrix:
                target.data.copy_(source.data)
                continue
            first = cuts.column_cut(source.part, start, stop).start
            for rows in row_blocks(source.part):
                target.write(_columns_of(source.read(rows), source.part, target.part, first), rows.start)
        return result

    def strips(self, name: str, start: int, stop: int) -> Tensor:
        """A view of the packed bytes that hold these entries of a field's first axis."""
        field, offset = self.part.sections[name]
        first, last = start // field.strip, ceil_div(min(stop, field.shape[0]), field.strip)
        return self.data[offset + first * field.strip_nbytes : offset + last * field.strip_nbytes]


def _allocate(make: Callable[..., Tensor], nbytes: int, device: torch.device | str) -> Tensor:
    # Weights outlive the inference mode that a caller may load them in.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        if suits_huge_pages(nbytes, device):
            return zeros_on_huge_pages(nbytes)
        return make(nbytes, dtype=torch.uint8, device=device)


@cache
def _dense_layout(rows: int, columns: int, dtype: torch.dtype) -> Layout:
    return Layout.of(Dense(rows, columns, str(dtype).removeprefix("torch.")))


@lru_cache(maxsize=MAX_CACHED)
def _byte_runs(whole: Layout, piece: Layout, first_row: int) -> tuple[tuple[slice, slice], ...] | None:
    """Where each field of a run of rows lies in both, or None if the run splits a strip."""
    runs = []
    for name, (field, offset) in piece.parts[0].sections.items():
        source, start = whole.parts[0].sections[name]
        first = 0 if field.packing == "shared" else first_row // _rows_per_entry(field)
        end = first + field.shape[0]
        if first % field.strip or (end % field.strip and end != source.shape[0]):
            return None
        start += first // field.strip * field.strip_nbytes
        runs.append((slice(start, start + field.nbytes), slice(offset, offset + field.nbytes)))
    return tuple(runs)


def _rows_per_entry(field: Field) -> int:
    return 16 if field.packing == "rings" else 1


def _columns_of(fields: Fields, old: Part, new: Part, first: int) -> Fields:
    """The fields of `new`, which takes the inputs of `old` from `first` on."""
    width, kept = new.matrix.columns, {}
    for name, field in new.fields().items():
        if name == "tiles":
            kept[name] = fields[name][:, first // 16 : (first + width) // 16]
        elif name in fields and field.columns_per_value and fields[name].shape[-1] > field.shape[-1]:
            kept[name] = fields[name].narrow(-1, first // field.columns_per_value, field.shape[-1])
        elif name in fields:
            kept[name] = fields[name]
    if old.permuted:
        order = fields["order"]
        chosen = ((order >= first) & (order < first + width)).nonzero()[:, 0]
        kept["order"] = order[chosen] - first
        kept |= {name: fields[name][..., chosen] for name in ("codes", "values", "groups") if name in fields}
        if "groups" in new.sections and isinstance(old.matrix, Grouped) and old.matrix.group_size:
            kept["groups"] = (chosen // old.matrix.group_size).int()
    return kept
