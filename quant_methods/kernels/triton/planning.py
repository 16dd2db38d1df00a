"""What a layer's experts need launched. It is worked out once, as a model has thousands of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from quant_methods.kernels.triton.operands import aligned
from quant_methods.kernels.triton.resident import pin_if_capturing, to_device
from quant_methods.weights.layout import Layout, Part
from quant_methods.weights.packed import PackedWeight

MAX_PLANS = 1024  # offloaded weights come back at new addresses


class Launch(NamedTuple):
    """One part of all the experts that share a layout."""

    part: Part
    addresses: Tensor  # of each expert's bytes; 0 for those with another layout
    outputs: slice


class Plan(NamedTuple):
    gate_up: list[Launch]
    down: list[Launch]
    experts: int
    inputs: int
    inner: int
    outputs: int
    layouts: frozenset[str]
    examples: tuple[int, ...]  # experts that have every layout between them
    copies: list[Tensor]  # of weights that were not aligned


_plans: dict[Hashable, Plan] = {}
_data_of, _key_of = attrgetter("data"), attrgetter("layout.key")


def plan_for(gate_up: Sequence[PackedWeight], down: Sequence[PackedWeight], device: torch.device) -> Plan:
    """A plan holds addresses and not values, so it is right for any weights that have these places and layouts."""
    weights = [*gate_up, *down]
    data = list(map(_data_of, weights))
    key = device, len(down), *map(Tensor.data_ptr, data), *map(Tensor.numel, data), *map(_key_of, weights)
    plan = _plans.get(key)
    if plan is None:
        plan = _make_plan(gate_up, down, device)
        if len(_plans) >= MAX_PLANS:
            del _plans[next(iter(_plans))]
        if not plan.copies:
            _plans[key] = plan
    pin_if_capturing(plan, device)
    return plan


def _make_plan(gate_up: Sequence[PackedWeight], down: Sequence[PackedWeight], device: torch.device) -> Plan:
    count, pieces = len(down), len(gate_up) // len(down)
    inputs, inner, outputs = gate_up[0].layout.in_features, down[0].layout.in_features, down[0].layout.out_features
    rows = 2 * inner // pieces
    _validate(gate_up, rows, inputs, device)
    _validate(down, outputs, inner, device)
    copies: list[Tensor] = []
    firsts = [launch for at in range(pieces) for launch in _launches(gate_up[at::pieces], at * rows, copies)]
    seconds = _launches(down, 0, copies)
    owners = {weight.layout.key: index // pieces for index, weight in enumerate(gate_up)}
    owners |= {weight.layout.key: index for index, weight in enumerate(down)}
    examples = tuple(sorted({0, *owners.values()}))
    return Plan(firsts, seconds, count, inputs, inner, outputs, frozenset(owners), examples, copies)


def _validate(weights: Sequence[PackedWeight], rows: int, columns: int, device: torch.device) -> None:
    """The kernels take the experts by address, so nothing later would notice a wrong size or device."""
    for index, weight in enumerate(weights):
        layout, data = weight.layout, weight.data
        found = layout.out_features, layout.in_features, data.nbytes, data.device, data.is_contiguous()
        if found != (rows, columns, layout.nbytes, device, True):
            raise ValueError(f"expert weight {index} is not a packed {rows} x {columns} matrix on {device}")


def _launches(weights: Sequence[PackedWeight], first_output: int, copies: list[Tensor]) -> list[Launch]:
    starts: dict[Layout, list[int]] = {}
    for expert, weight in enumerate(weights):
        data = aligned(weight.data)
        if data is not weight.data:
            copies.append(data)
        starts.setdefault(weight.layout, [0] * len(weights))[expert] = data.data_ptr()
    launches = []
    for layout, addresses in starts.items():
        first = first_output
        for part, offset in zip(layout.parts, layout.offsets, strict=True):
            table = torch.tensor([start and start + offset for start in addresses], dtype=torch.int64, device="cpu")
            outputs = slice(first, first + part.out_features)
            launches.append(Launch(part, to_device(table, weights[0].data.device), outputs))
            first = outputs.stop
    return launches
