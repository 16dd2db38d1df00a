"""Watches torch operations as they run, and notes the steps that would repeat them.

A tensor is known by its memory, so an operation that only makes a view needs no step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from quant_methods.kernels.cpu.replay import lowering, products
from quant_methods.kernels.cpu.replay.program import DOES_NOT_GROW, Program, Slot
from quant_methods.kernels.cpu.replay.steps import Buffer, Kind, NotNative, NotRecordable, Step, Steps, View

RULES = lowering.RULES | products.RULES
ATTENTIONS = ("qx::attention", "qx::damped_attention")
KEY_AXIS, MASK_AXIS = 2, 3  # along which they grow
UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
# These hand a tensor's values to Python without passing through the dispatcher.
READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__repr__, Tensor.__format__}
MEASURES = {Tensor.shape.__get__, Tensor.size, Tensor.numel}  # type: ignore[attr-defined]


class Known(NamedTuple):
    buffer: Buffer
    origin: int  # the address that its views are counted from
    tensor: Tensor  # which keeps that address from being used again


def current_trace() -> Trace | None:
    mode = _get_current_dispatch_mode()
    return mode if isinstance(mode, Trace) else None


class Trace(TorchDispatchMode):
    """The operations run as usual, even once it is clear that they cannot be replayed. `finish` then says why."""

    def __init__(self, inputs: Sequence[Tensor], parameters: Iterable[Tensor], states: Iterable[Tensor]) -> None:
        """Slot 0 is scratch memory, and the inputs follow. A state gets the next slot when it is first used."""
        super().__init__()
        self.steps = Steps()
        self.inputs: list[Any] = [None]
        self.slots: list[Slot | None] = [None]
        self.states_before: dict[int, Tensor] = {}  # by slot
        self.growing: set[int] = set()  # the ids of tensors whose length must not reach Python
        self._obstacle: str | None = None
        self._known: dict[int, Known] = {}
        self._ambiguous: set[int] = set()
        self._parameters = {_address(tensor): tensor for tensor in parameters}
        self._states = {_address(tensor): tensor for tensor in states}
        for tensor in inputs:
            self.add_input(tensor)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch wraps every call of the handler

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Readers(self), self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    def give_up(self, obstacle: str) -> None:
        self._obstacle = self._obstacle or obstacle

    def add_input(self, tensor: Tensor, is_writable: bool = False) -> int:
        slot, address = len(self.inputs), _address(tensor)
        if address in self._known:
            self._ambiguous.add(address)
        self._known[address] = Known(Buffer(slot=slot, is_writable=is_writable), tensor.data_ptr(), tensor)
        self.inputs.append(tensor)
        self.slots.append(None)
        return slot

    def add(self, rule: Callable[..., object], out: Tensor, *arguments: Any) -> Tensor:
        """Note steps that give `out`, a new tensor, while the trace is paused."""
        try:
            views = [self.view(each) if isinstance(each, Tensor) else each for each in arguments]
            rule(self.steps, self._result(out), *views)
        except (NotNative, NotRecordable) as error:
            self.give_up(str(error) or "one of its steps is not native")
        return out

    def append(self, cache: Tensor, values: Tensor) -> int:
        """Note that `values` became the last positions of `cache`, a new input. Returns its slot."""
        slot = self.add_input(cache, is_writable=True)
        self.growing.add(id(cache))
        try:
            rows = self.steps.with_contiguous_rows(self.view(values))
            self.steps.add(Step(Kind.APPEND, [self.view(cache, KEY_AXIS), rows]))
        except (NotNative, NotRecordable) as error:
            self.give_up(str(error) or "its cache is not of floats")
        return slot

    def finish(self, results: Sequence[Tensor]) -> tuple[Program, list[Tensor]]:
        """The program, and the tensors that each run of it leaves the results in."""
        if self._obstacle is not None:
            raise NotRecordable(self._obstacle)
        with torch.inference_mode(False):
            outputs = [torch.zeros(result.shape, dtype=result.dtype, device="cpu") for result in results]
        for out, result in zip(outputs, results, strict=True):
            try:
                self.steps.assign(View(Buffer(fixed=out), 0, out.dtype, out.shape, out.stride()), self.view(result))
            except NotNative:
                raise NotRecordable(f"it gives {out.dtype} {list(out.shape)}") from None
        return Program(self.steps, self.slots), outputs

    def view(self, tensor: Tensor, growing_axis: int = DOES_NOT_GROW) -> View:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu:
            raise NotRecordable("it uses a tensor that is not a plain one on the CPU")
        shape = tuple(tensor.shape)
        if 0 in shape:
            return View.new(shape, tensor.dtype)
        address = _address(tensor)
        buffer, origin, whole = self._known.get(address) or self._discover(address)
        if address in self._ambiguous:
            raise NotRecordable("two of its inputs share their memory")
        if buffer.slot is not None:
            slot = Slot(whole.dtype, tuple(whole.shape), whole.stride(), growing_axis)
            if self.slots[buffer.slot] not in (None, slot):
                raise NotRecordable("it uses its whole cache or mask outside of attention")
            self.slots[buffer.slot] = slot
        is_whole = buffer.slot is not None and tensor.is_set_to(whole)
        if growing_axis != DOES_NOT_GROW and not (is_whole and len(shape) == 4):
            raise NotRecordable("its attention reads keys or a mask that it has computed")
        if tensor.dtype is not whole.dtype and (buffer.slot is not None or buffer.fixed is not None):
            raise NotRecordable("it reads a tensor's bits as another dtype")
        return View(buffer, tensor.data_ptr() - origin, tensor.dtype, shape, tensor.stride())

    def _discover(self, address: int) -> Known:
        if address in self._states:
            slot = self.add_input(self._states[address], is_writable=True)
            self.states_before[slot] = self._states[address].clone()
        elif address in self._parameters:
            tensor = self._parameters[address].detach()  # which keeps the memory if the parameter is given another
            self._known[address] = Known(Buffer(fixed=tensor, is_writable=False), tensor.data_ptr(), tensor)
        else:
            raise NotRecordable("it reads a tensor that is neither its own nor an argument")
        return self._known[address]

    def _result(self, tensor: Tensor) -> View:
        address = _address(tensor)
        if address not in self._known:
            self._known[address] = Known(Buffer(tensor.untyped_storage().nbytes()), address, tensor)
        return self.view(tensor)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._obstacle is not None:
            return function(*args, **kwargs)
        if _is_composite(function):  # only in inference mode do these get here whole
            with self:
                return function.decompose(*args, **kwargs)
        name = function._schema.name
        if name == "aten::lift_fresh":  # a constant that the code has just written out
            self._parameters[_address(args[0])] = args[0]
        if function.is_view or name == "aten::_unsafe_view":
            return function(*args, **kwargs)
        try:
            # Before the call, which may change a state.
            views, options = self._views(name, args), {key: _each(self.view, value) for key, value in kwargs.items()}
        except NotRecordable as error:
            self.give_up(str(error))
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        try:
            self._note(function, result, views, options)
        except NotRecordable as error:
            self.give_up(str(error))
        return result

    def _views(self, name: str, args: Sequence[Any]) -> list[Any]:
        if name not in ATTENTIONS:
            return [_each(self.view, value) for value in args]
        query, key, value, mask, *rest = args
        mask = None if mask is None else self.view(mask, MASK_AXIS)
        caches = self.view(key, KEY_AXIS), self.view(value, KEY_AXIS)
        return [self.view(query), *caches, mask, *(_each(self.view, value) for value in rest)]

    def _note(self, function: Any, result: Any, views: list[Any], options: dict[str, Any]) -> None:
        name = function._schema.name
        if result is None and function.namespace == "qx":  # the kernel has declined
            return
        results = result if isinstance(result, tuple | list) else [result]
        has_fixed_shape = name == "aten::index" and all(each is None or each.dtype is torch.int64 for each in views[1])
        is_repeatable = has_fixed_shape or not UNREPEATABLE.intersection(function.tags)
        if not is_repeatable or function.namespace not in ("aten", "qx") or not all(map(torch.is_tensor, results)):
            raise NotRecordable(f"{name} gives what the next token may not")
        if torch.Tag.inplace_view in function.tags:
            return
        outs = [self._result(tensor) for tensor in results]
        if all(0 in out.shape for out in outs):
            return
        count = len(self.steps)
        try:
            if name not in RULES or "out" in options:
                raise NotNative
            RULES[name](self.steps, outs if isinstance(result, tuple | list) else outs[0], *views, **options)
        except (NotNative, TypeError):  # the second is for an overload with other arguments
            del self.steps[count:]
            self.steps.add(_torch_step(function, outs, views, options))


class _Readers(TorchFunctionMode):
    """Sees values and lengths go to Python, where a recording cannot follow them."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in READERS or (function in MEASURES and id(args[0]) in self.trace.growing):
            self.trace.give_up("it reads a tensor's values, or its cache's length, in Python")
        return function(*args, **kwargs or {})


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()  # type: ignore[return-value]


@cache
def _is_composite(function: Any) -> bool:
    return function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _each(convert: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """An operation's argument, with its tensors converted."""
    if isinstance(value, kind):
        return convert(value)
    return [_each(convert, item, kind) for item in value] if isinstance(value, list) else value


def _torch_step(function: Any, outs: list[View], views: list[Any], options: dict[str, Any]) -> Step:
    operands: list[Any] = []
    _each(operands.append, [*views, *options.values()], View)
    if function._schema.is_mutable and not all(out in operands for out in outs):
        raise NotRecordable(f"{function._schema.name} changes an argument on the side")
    return Step(Kind.TORCH, [*outs, *operands], outputs=len(outs), call=partial(_call, function, views, options))


def _call(function: Any, views: list[Any], options: dict[str, Any], *tensors: Tensor) -> Sequence[Tensor]:
    given = iter(tensors)
    args = _each(lambda _: next(given), views, View)
    kwargs = {key: _each(lambda _: next(given), value, View) for key, value in options.items()}
    result = function(*args, **kwargs)
    return result if isinstance(result, tuple | list) else [result]
