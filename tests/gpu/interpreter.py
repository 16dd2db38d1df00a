"""What Triton's interpreter lacks to run these kernels as a GPU would, and a check of every address they touch."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language import target_info
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from quant_methods.kernels.triton import description, mixture, planning, tiles

EMULATED = tiles.Hardware(processors=2, generation="hopper")


class Memory:
    """The bytes that the running kernel may touch: its tensors', and those that it is given by address."""

    def __init__(self):
        self.arguments, self.tables, self.experts = [], [], []

    def check(self, addresses, size):
        addresses = addresses.astype(np.int64)
        assert not (addresses % size).any(), "a misaligned access"
        for start, stop in (*self.arguments, *self.tables, *self.experts):
            addresses = addresses[(addresses < start) | (addresses + size > stop)]
            if not addresses.size:
                return
        raise AssertionError(f"{addresses.size} accesses outside every tensor")


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def install(patch):
    """`patch` is a pytest MonkeyPatch."""
    memory = Memory()

    def wrap(owner, name):
        original = getattr(owner, name)
        return lambda function: patch.setattr(owner, name, lambda *a, **k: function(original, *a, **k))

    @wrap(GridExecutor, "__call__")
    def launch(original, executor, *args, **kwargs):
        memory.arguments = [extent(argument) for argument in args if isinstance(argument, torch.Tensor)]
        with np.errstate(all="ignore"):
            return original(executor, *args, **kwargs)

    @wrap(description, "_table")
    def table(original, *args):
        memory.tables.append(extent(found := original(*args)))
        return found

    def plan_for(original, gate_up, down, device):
        plan = original(gate_up, down, device)
        memory.experts = [extent(data) for data in (*(weight.data for weight in (*gate_up, *down)), *plan.copies)]
        return plan

    wrap(planning, "plan_for")(plan_for)
    patch.setattr(mixture, "plan_for", planning.plan_for)

    @wrap(InterpreterBuilder, "create_masked_load")
    def load(original, builder, pointers, mask, *args):
        mask = _boolean(mask)
        memory.check(pointers.data[mask.data], pointers.get_element_ty().primitive_bitwidth // 8)
        return original(builder, pointers, mask, *args)

    @wrap(InterpreterBuilder, "create_masked_store")
    def store(original, builder, pointers, values, mask, *args):
        mask = _boolean(mask)
        memory.check(pointers.data[mask.data], values.data.itemsize)
        return original(builder, pointers, values, mask, *args)

    # The interpreter holds bfloat16 as integers, multiplies those, and truncates when it converts.
    @wrap(InterpreterBuilder, "cast_impl")
    def cast(original, builder, source, target):
        if source.dtype.scalar == tl.bfloat16:
            return original(builder, _widened(source), target)
        if target.scalar == tl.bfloat16:
            rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
            return TensorHandle(rounded, tl.bfloat16)
        return original(builder, source, target)

    @wrap(InterpreterBuilder, "create_dot")
    def dot(original, builder, a, b, total, precision, *args):
        assert a.dtype.scalar != tl.float32 or precision.name == "IEEE", "a GPU would round this product to TF32"
        return original(builder, _widened(a), _widened(b), total, precision, *args)

    def fused_multiply_add(builder, x, y, z):
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32)

    def inline_assembly(builder, code, constraints, values, *_):
        operands = [value.data.astype(np.int64) & (-1 if value.data.itemsize == 8 else 2**32 - 1) for value in values]
        result = TensorHandle(_execute(code, operands, memory).astype(np.int32), tl.int32)
        return SimpleNamespace(get_result=lambda index: result)

    patch.setattr(InterpreterBuilder, "create_fma", fused_multiply_add)
    patch.setattr(InterpreterBuilder, "create_inline_asm", inline_assembly)
    patch.setattr(tiles, "hardware", lambda device: EMULATED)
    patch.setattr(target_info, "current_target", lambda: None)
    _speed_up(patch)


def _speed_up(patch):
    """Drop overflow checks whose results nothing reads, and work that is repeated for each operation or call."""
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    numpy_dtype, scalar_dtype = interpreter._get_np_dtype, cache(interpreter._get_np_dtype)
    patch.setattr(
        interpreter, "_get_np_dtype", lambda dtype: (scalar_dtype if type(dtype) is tl.dtype else numpy_dtype)(dtype)
    )
    patch_language, patched = interpreter._patch_lang, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            patch_language(function.fn)
        return function.rewrite()(*args, **kwargs)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call)


def _boolean(mask):
    """The interpreter gives a comparison of scalars its operands' type when it is broadcast, and 3.9 refuses that."""
    return TensorHandle(mask.data.astype(bool), tl.int1)


def _widened(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return TensorHandle(handle.data.astype(np.float32), tl.float32)


def _execute(code, operands, memory):
    """The instructions of instructions.py, as the PTX manual defines them, on unsigned operands."""
    a, b, *rest = operands
    if code.startswith("prmt.b32 $0, $1, $2, $3"):
        selectors = [rest[0] >> 4 * index & 15 for index in range(4)]
        assert all((selector < 8).all() for selector in selectors), "this would replicate a sign"
        return sum(((b << 32 | a) >> 8 * selector & 255) << 8 * index for index, selector in enumerate(selectors))
    if code.startswith("dp4a.u32.u32 $0, $1, $2, $3"):
        return rest[0] + sum((a >> shift & 255) * (b >> shift & 255) for shift in (0, 8, 16, 24))
    if code.startswith("shf.r.wrap.b32 $0, $1, $2, $3"):
        return (b << 32 | a) >> (rest[0] & 31)
    assert "ld.global.nc.b32" in code, code
    if "shfl.sync.idx" in code:
        memory.check(a + 4 * 31, 4)
        b = b & 31
    memory.check(addresses := a + 4 * b, 4)
    everywhere, zeros = np.ones(addresses.shape, bool), np.zeros(addresses.shape, np.int32)
    return interpreter._interpreter.load(addresses.astype(np.uint64), everywhere, zeros, zeros.dtype)
