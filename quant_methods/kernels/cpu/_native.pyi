from collections.abc import Callable
from typing import Any

from torch import Tensor

Plan = object
Weights = tuple[Plan | Tensor, ...]  # a plan and its bytes for gate, up and down; the first two may be one

def isas() -> tuple[str, ...]: ...
def count_workers(threads: int, /) -> int: ...
def plan(descriptions: tuple[dict[str, Any], ...], nbytes: int, /) -> Plan: ...
def linear(
    isa: int, threads: int, plan: Plan, data: Tensor, x: Tensor, bias: Tensor | None, exact: bool, /
) -> Tensor: ...
def feed_forward(isa: int, threads: int, x: Tensor, weights: Weights, activation: int, exact: bool, /) -> Tensor: ...
def experts(
    isa: int,
    threads: int,
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    count: int,
    weights_of: Callable[[int], Weights],
    activation: int,
    exact: bool,
    /,
) -> Tensor: ...
def decode(isa: int, threads: int, plan: Plan, data: Tensor, first: int, rows: int, out: Tensor, /) -> None: ...
def lookup(isa: int, threads: int, plan: Plan, data: Tensor, ids: Tensor, out: Tensor, /) -> None: ...
def attention(
    isa: int,
    threads: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    soft_cap: float,
    sinks: Tensor | None,
    /,
) -> Tensor | None: ...
def normalize(isa: int, threads: int, x: Tensor, weight: Tensor, epsilon: float, offset: float, /) -> Tensor | None: ...
def rotate(isa: int, threads: int, x: Tensor, cosines: Tensor, sines: Tensor, /) -> Tensor | None: ...
def convolve(
    isa: int, threads: int, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, silu: bool, /
) -> Tensor | None: ...
def recur(
    isa: int,
    threads: int,
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    rate: Tensor,
    is_delta_rule: bool,
    /,
) -> tuple[Tensor, Tensor]: ...
def program(slots: tuple[Any, ...], steps: tuple[Any, ...], /) -> object: ...
def bind(program: object, tensors: list[Any], /) -> bool: ...
def run(isa: int, threads: int, programs: list[object], /) -> None: ...
def watch(objects: tuple[Any, ...], ignored_keys: frozenset[str], /) -> object: ...
def is_unchanged(watch: object, /) -> bool: ...
def repack(isa: int, threads: int, blocks: Tensor, out: Tensor, items: tuple[Any, ...], item_size: int, /) -> None: ...
