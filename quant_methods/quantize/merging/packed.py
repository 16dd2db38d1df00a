"""An update, merged into a GPTQ, AWQ or EXL3 module. Its own reader writes it back, in the dialect that it had."""

from __future__ import annotations

from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import pad

from quant_methods.errors import CheckpointError
from quant_methods.formats.stacked import StackedExpert
from quant_methods.formats.stored import StoredWeight
from quant_methods.kernels import ops
from quant_methods.kernels.reference.decode import decode
from quant_methods.kernels.reference.transforms import transform_input, transpose_output
from quant_methods.quantize.gptq import quantize_gptq
from quant_methods.quantize.merging.levels import AFRESH, Carrier, Grid, row_runs
from quant_methods.quantize.merging.survival import Probes, Survival, objective
from quant_methods.quantize.merging.tiles import carry_tiles
from quant_methods.quantize.trellis import load_kernel
from quant_methods.weights.matrices import Grouped, Trellis
from quant_methods.weights.packed import Fields, PackedWeight


def check_mergeable(weight: StoredWeight, advice: str) -> None:
    matrix = weight.layout.parts[0].matrix
    is_trellis = isinstance(matrix, Trellis) and matrix.half_bits % 2 == 0
    is_affine = isinstance(matrix, Grouped) and matrix.table is None and not matrix.subscale_bits
    if not (is_trellis or is_affine) or len(weight.layout.parts) > 1 or isinstance(weight, StackedExpert):
        raise CheckpointError(f"{weight.name} is {weight.format}, for which qx has no encoder. {advice}")
    if is_trellis:
        load_kernel()


def merge_packed(
    weight: StoredWeight, base: Tensor, update: Tensor, hessian: Tensor | None, held_out: Tensor | None = None
) -> tuple[dict[str, Tensor], Survival]:
    """The module's tensors with `base + update` [out, in], which leave out any padding."""
    packed, hessian = weight.load(), None if hessian is None else hessian.cpu()
    part, fields = packed.part, packed.read()
    extra_rows, extra_columns = part.out_features - len(base), part.in_features - base.shape[1]
    metric = pad(objective(update, hessian), (0, extra_columns, 0, extra_columns))
    metric = transform_input(transform_input(metric, packed).T.contiguous(), packed)
    padding = 0, extra_columns, 0, extra_rows
    inner = _inside(pad(update, padding), packed)
    probes = Probes.of(update, hessian, held_out).changed(lambda probe: _transposed(pad(probe, padding), packed))
    if isinstance(part.matrix, Trellis):
        values, bits = decode(packed, slice(None), torch.float32), part.matrix.half_bits // 2
        fields["tiles"] = carry_tiles(
            fields["tiles"], values.contiguous(), inner, probes, metric, bits, part.matrix.codebook
        )
    elif isinstance(part.matrix, Grouped):
        fields |= _carry_affine(part.matrix, fields, inner, probes, metric)
    merged = PackedWeight.from_fields(part, fields)
    result = ops.dequantize(merged.data, merged.layout, torch.float32)[: len(base), : base.shape[1]]
    if not result.isfinite().all():
        raise CheckpointError(f"{weight.name}, with the adapter merged, is too large for the scales of {weight.format}")
    return weight.save(merged), Survival.of(result, base, update, hessian)


def _inside(update: Tensor, packed: PackedWeight) -> Tensor:
    """The update of the bare matrix. Its transforms are scales and rotations, so each inverts as its transpose does."""
    if packed.part.input_scale_dtype:
        update = (update / packed.read_field("input_scales").float().square()).nan_to_num(0, 0, 0)
    if packed.part.output_scale_dtype:
        update = (update / packed.read_field("output_scales").float().square()[:, None]).nan_to_num(0, 0, 0)
    return _transposed(update, packed)


def _transposed(update: Tensor, packed: PackedWeight) -> Tensor:
    return transpose_output(transform_input(update, packed).T.contiguous(), packed).T.contiguous()


def _carry_affine(matrix: Grouped, fields: Fields, update: Tensor, probes: Probes, metric: Tensor) -> Fields:
    groups = fields["groups"] if matrix.ragged_groups else torch.arange(matrix.columns) // matrix.group_size
    scales = fields["scales"].float()
    offsets = scales * (fields["zeros"] if matrix.zero is None else matrix.zero) + fields.get("minimums", 0)
    levels = torch.arange(2.0**matrix.bits)
    # A minimum is a rounded product of the scale, and must stay one.
    carrier = Carrier(metric, 0 if matrix.has_minimum else matrix.group_size)
    whole = Grid(levels, fields["codes"], scales[:, groups], offsets[:, groups])
    may_refit = not matrix.ragged_groups and (matrix.has_minimum or matrix.zero in (None, len(levels) // 2))
    if may_refit and whole.size_in_steps(update) > AFRESH:
        return _afresh(matrix, whole.values(whole.codes.long()) + update, metric, fields["scales"].dtype)
    codes = fields["codes"].clone()
    for rows in row_runs(*codes.shape):
        grid = Grid(levels, codes[rows].long(), whole.scales[rows], whole.offsets[rows])
        codes[rows], factors = carrier.carry(grid, update[rows], probes.changed(itemgetter(rows)))
        scales[rows] *= factors
    return {"codes": codes, "scales": scales.to(fields["scales"].dtype)}


def _afresh(matrix: Grouped, wanted: Tensor, metric: Tensor, dtype: torch.dtype) -> Fields:
    sym = matrix.zero is not None and not matrix.has_minimum
    (codes, scales, zeros), groups, _ = quantize_gptq(wanted, metric, matrix.bits, matrix.group_size, sym, False)
    if matrix.has_minimum:
        return {"codes": codes, "scales": scales.to(dtype), "minimums": (scales.float() * zeros).to(dtype)}
    if sym:
        return {"codes": codes, "scales": scales.to(dtype)}
    mirrored, top = zeros == 0, 2**matrix.bits - 1  # readers of GPTQ disagree about a zero point of 0
    return {
        "codes": torch.where(mirrored[:, groups], top - codes, codes),
        "scales": torch.where(mirrored, -scales, scales).to(dtype),
        "zeros": zeros.masked_fill(mirrored, top),
    }
