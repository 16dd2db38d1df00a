import numpy as np
import pytest
import torch

from quant_methods.kernels.reference.codebooks import codebook_values
from quant_methods.quantize.trellis import load_kernel, nearest_symbols, symbol_values
from quant_methods.weights.matrices import CODEBOOKS


def squared_error(targets, bits, codebook="mul1"):
    return (symbol_values(nearest_symbols(targets, bits, codebook), bits, codebook) - targets).square()


@pytest.mark.parametrize(("bits", "gain", "limit"), [(2, 1.0, 0.073), (3, 0.95, 0.0195), (4, 0.9, 0.0050)])
@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_error_on_unit_gaussians(codebook, bits, gain, limit):
    gain *= codebook_values(codebook).square().mean().sqrt()
    assert squared_error(torch.randn(48, 256) * gain, bits, codebook).mean() / gain**2 <= limit


@pytest.mark.parametrize("bits", range(1, 9))
def test_a_ring_of_codebook_values_is_found(bits):
    symbols = torch.randint(2**bits, (3, 256), dtype=torch.uint8)
    assert squared_error(symbol_values(symbols, bits, "mul1"), bits).mean() < 0.01 * 4.0**-bits


def least_error(ring, bits):
    """Of any path, in float32, through the node at which the kernel closed the ring."""
    symbols = nearest_symbols(ring, bits, "mul1")[0].flip(0).tolist()
    closing_node = sum(symbol << bits * age for age, symbol in enumerate(symbols)) % (1 << 16 - bits)
    costs = torch.full((1 << 16 - bits,), torch.inf)
    costs[closing_node] = 0
    for target in ring[0]:
        by_state = costs[:, None] + (codebook_values("mul1").view(len(costs), -1) - target).square()
        costs = by_state.view(2**bits, -1).amin(0)
    return costs[closing_node]


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_fixed_point_costs_lose_under_a_percent_to_an_exact_search(bits):
    ring = torch.randn(1, 256) * 0.8
    assert squared_error(ring, bits).sum() <= 1.01 * least_error(ring, bits)


@pytest.mark.parametrize("bits", [4, 7, 8])
def test_a_run_of_outliers_does_not_blind_the_search(bits):
    ring = torch.randn(1, 256) * 0.7
    ring[:, 100:106] = 3.2
    assert squared_error(ring, bits).sum() <= 1.05 * least_error(ring, bits)


@pytest.mark.parametrize("bits", range(1, 9))
def test_the_portable_kernel_chooses_the_same_symbols(bits, monkeypatch):
    targets = torch.randn(1, 256) * torch.linspace(0.5, 2, 256)
    vectorised = nearest_symbols(targets, bits, "mcg")
    monkeypatch.setenv("QX_CPU_ISA", "portable")
    assert torch.equal(nearest_symbols(targets, bits, "mcg"), vectorised)


def test_threads_change_nothing(monkeypatch):
    targets = torch.randn(7, 256)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(nearest_symbols(targets, 4, "mul1"))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebook": np.zeros(100, np.int16)}, "expected 65536 values"),
        ({"targets": np.zeros(255, np.int16), "symbols": np.zeros(255, np.uint8)}, "rings of 256"),
        ({"symbols": np.zeros(16, np.uint8)}, "a symbol for each"),
        ({"targets": np.zeros(256, np.float32)}, "targets must be"),
        ({"targets": np.zeros(513, np.uint8)[1:].view(np.int16)}, "targets must be aligned"),
        ({"targets": np.zeros(512, np.int16)[::2]}, "contiguous"),
        ({"symbols": np.frombuffer(bytes(256), np.uint8)}, "read-only"),
        ({"bits": 9}, "1 to 8 bits"),
    ],
)
def test_the_kernel_checks_its_arguments(change, message):
    good = {"codebook": np.zeros(65536, np.int16), "targets": np.zeros(256, np.int16)}
    good |= {"symbols": np.zeros(256, np.uint8), "bits": 4, "vectorised": True}
    with pytest.raises(ValueError, match=message):
        load_kernel().search(*(good | change).values())
