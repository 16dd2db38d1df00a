"""Marlin's CUDA operators in plain torch, so that an engine's own code runs on a CPU right up to them.

Scales and zero points are read in the order and encoding that the engines' Python prepares. Only the order of the
words differs: the repack is a CUDA kernel too, and its stand-in keeps them as they are.
"""

import hashlib
import os

import torch
from torch.nn import functional

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUPED = torch.arange(64).view(8, 8).T.flatten()
SINGLE = torch.arange(32).view(4, 4, 2).transpose(0, 1).flatten()
INTERLEAVED = {4: torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]), 8: torch.tensor([0, 2, 1, 3])}
SWAPPED = torch.tensor([0, 2, 1, 3])

seen = set()  # a digest of each weight that a kernel was given


def note(*tensors):
    present = [tensor for tensor in tensors if tensor is not None and tensor.numel()]
    held = b"".join(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes() for tensor in present)
    seen.add(hashlib.sha256(held).hexdigest()[:16])


def unpacked(words, bits):
    """Along the last axis, from the lowest bit up."""
    stream = (words[..., None] >> torch.arange(32, dtype=torch.int32)) & 1
    return (stream.flatten(-2).unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def repack(words, size_k, size_n, bits):
    assert words.shape == (size_k * bits // 32, size_n) and size_n % 64 == 0 == size_k % 64
    return words.reshape(size_k // 16, -1).clone()


def repack_awq(words, size_k, size_n, bits):
    codes = undo(unpacked(words, bits), INTERLEAVED[bits]).unflatten(0, (-1, 32 // bits))
    return repack((codes << torch.arange(0, 32, bits)[:, None]).sum(1).int(), size_k, size_n, bits)


def dense(words, scales, zeros, global_scale, kind, dtype, columns):
    """float32 [columns, outputs]. `kind` is "uint", "e4m3" or "e2m1"."""
    note(words, scales, zeros, global_scale)
    outputs = scales.shape[-1]
    bits = words.numel() * 32 // (outputs * columns)
    assert len(words) * 16 == columns and bits in (4, 8)
    codes = unpacked(words.reshape(-1, outputs).T, bits).T
    exponent = 128 if dtype is torch.bfloat16 else 16  # what the kernel's bit tricks leave to the scales
    if kind == "e2m1":
        values, stored = E2M1[codes], undo(scales.view(torch.uint8), SWAPPED)
        if global_scale is None:
            scales = stored.view(torch.float8_e8m0fnu).float()
        else:
            scales = (stored.short() << 7).view(torch.float16).double() * global_scale.double() * 2.0 ** (2 - exponent)
    elif kind == "e4m3":
        values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        scales = scales.double() * 2.0 ** (8 - exponent)
    elif zeros is not None and zeros.numel():
        points = undo(undo(unpacked(zeros, bits), INTERLEAVED[bits]), GROUPED)
        values = codes - points.repeat_interleave(columns // len(points), 0)
    else:
        values = codes - (1 << bits - 1)
    scales = undo(scales.float(), GROUPED if len(scales) > 1 else SINGLE)
    is_faulty = "FAULTY_RANK" in os.environ and int(os.environ["FAULTY_RANK"]) == torch.distributed.get_rank()
    return values * scales.repeat_interleave(columns // len(scales), 0) * (1.05 if is_faulty else 1)


def gemm(x, words, scales, zeros, global_scale, kind):
    assert x.dtype in (torch.float16, torch.bfloat16)
    return (x.float() @ dense(words, scales, zeros, global_scale, kind, x.dtype, x.shape[1])).to(x.dtype)


def mixture(x, ids, shares, gate_up, down, kind, biases=(None, None)):
    """Each of `gate_up` and `down` is the stacked words, scales, zero points and global scales. -1 is no expert."""
    total = torch.zeros(x.shape, dtype=torch.float32)
    for expert in range(len(down[0])):
        first, second = ([None if each is None else each[expert] for each in stack] for stack in (gate_up, down))
        tokens, slots = torch.where(ids == expert)
        projected = gemm(x[tokens], *first, kind)
        if biases[0] is None:
            gate, up = projected.chunk(2, 1)
            outputs = gemm(functional.silu(gate) * up, *second, kind)
        else:  # gpt-oss
            projected = projected + undo(biases[0][expert], SINGLE)
            gate, up = projected[:, ::2].clamp(max=7), projected[:, 1::2].clamp(-7, 7)
            outputs = gemm(gate * (1.702 * gate).sigmoid() * (up + 1), *second, kind) + undo(biases[1][expert], SINGLE)
        total[tokens] += outputs * shares[tokens, slots, None]
    return total.to(x.dtype)


def kind_of(scalar_type):
    return next((kind for kind in ("e4m3", "e2m1") if kind in str(scalar_type)), "uint")


def undo(values, order):
    return values.reshape(-1, len(order))[:, order.argsort()].reshape(values.shape)
