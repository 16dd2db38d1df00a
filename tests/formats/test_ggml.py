"""ggml's block types, against libggml's own values and the gguf library."""

import gguf
import numpy as np
import pytest
import torch

from quant_methods.checkpoint.contents import QX_FORMAT
from quant_methods.checkpoint.gguf import read_header
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from quant_methods.formats.ggml import FP8, TYPES
from quant_methods.formats.reader import Reader
from tests.corpus import corpus_folder, expected
from tests.formats.helpers import in_memory, read_layer

FOLDER = corpus_folder("gguf-blocks")


def blocks_of(name):
    """The 8 x 512 sample of a type."""
    if name == FP8:
        return torch.linspace(-448, 448, 8 * 512).view(8, 512).to(torch.float8_e4m3fn).view(torch.uint8)
    info = read_header(FOLDER / "blocks.gguf").tensors[name.upper()]
    nbytes = 8 * 512 // TYPES[name].weights * TYPES[name].nbytes
    return torch.from_numpy(np.fromfile(FOLDER / "blocks.gguf", np.uint8, nbytes, offset=info.offset)).view(8, -1)


@pytest.mark.parametrize("name", sorted(TYPES.keys() - {FP8}))
def test_blocks_match_libggml_and_save_back(name):
    values, wanted = read_layer({name: blocks_of(name)}, QX_FORMAT), expected(FOLDER)[name.upper()]
    assert ((values - wanted).abs() <= 2e-7 * wanted.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("name", sorted(TYPES.keys() - {"q1_0", "q2_0", "tq1_0", "mxfp4", "nvfp4", FP8}))
def test_random_bits_match_the_gguf_library(name):
    """A quantizer leaves some bits unused. Here all vary, and those blocks are kept whose scales are finite."""
    blocks = np.random.default_rng(0).integers(0, 256, (200, TYPES[name].nbytes), np.uint8)
    with np.errstate(all="ignore"):
        wanted = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])
    finite = np.isfinite(wanted).all(1)
    values, wanted = read_layer({name: torch.from_numpy(blocks[finite])}, QX_FORMAT), torch.from_numpy(wanted[finite])
    assert ((values - wanted).abs() <= 2e-7 * wanted.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("name", TYPES)
def test_a_packed_matrix_is_hardly_larger_than_its_blocks(name):
    blocks = blocks_of(name).repeat(4, 4)
    stored = find_weights(in_memory({f"layer.{name}": blocks}, QX_FORMAT))["layer"]
    if name == "q1_0":  # its values are -d and +d, and with whole zero points that takes a minimum beside each scale
        assert stored.layout.nbytes == blocks.nbytes // 18 * 20
    else:
        assert stored.layout.nbytes <= 1.1 * blocks.nbytes


@pytest.mark.parametrize("name", TYPES)
def test_scales_that_are_not_finite_are_refused(name):
    with pytest.raises(CheckpointError, match=f"layer.{name} .* not finite"):
        read_layer({name: torch.full_like(blocks_of(name), 255)}, QX_FORMAT)


def test_fp8_codes_have_the_values_that_ggml_defines():
    codes = torch.tensor([[code for code in range(256) if code & 127 != 127]])
    exponents, mantissas = codes >> 3 & 15, codes & 7
    magnitudes = torch.where(exponents == 0, mantissas / 512, (1 + mantissas / 8) * 2.0 ** (exponents - 7))
    assert torch.equal(read_layer({FP8: codes.byte()}, QX_FORMAT), magnitudes * (1 - 2 * (codes >> 7)))


@pytest.mark.parametrize("name", [FP8, "nvfp4", "q8_0"])
def test_a_scale_beside_a_matrix_multiplies_it_and_is_saved_back(name):
    tensors = {name: blocks_of(name), "scale": torch.tensor([0.375]), "input_scale": torch.tensor([7.0])}
    assert torch.equal(read_layer(tensors, QX_FORMAT), read_layer({name: blocks_of(name)}, QX_FORMAT) * 0.375)
    with pytest.raises(CheckpointError, match=r"layer\.scale .* not finite"):
        read_layer(tensors | {"scale": torch.tensor([torch.inf])}, QX_FORMAT)


def test_a_newer_format_version_is_refused():
    with pytest.raises(CheckpointError, match="format_version 2, which needs a newer qx"):
        read_layer({"q4_0": blocks_of("q4_0")}, QX_FORMAT | {"format_version": 2})


@pytest.mark.parametrize("name", TYPES)
def test_repacking_natively_gives_the_bytes_of_the_plain_way(name):
    blocks = blocks_of(name).view(16, -1)[torch.randint(16, (37, 3))].flatten(1)
    stored = find_weights(in_memory({f"layer.{name}": blocks}, QX_FORMAT))["layer"]
    assert torch.equal(stored.load().data, Reader.load(stored).data)
