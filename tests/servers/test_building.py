"""What building a layer must do for a GPU, as far as that shows without one."""

import pytest
import torch

from qx.serving.tracing import Blank
from tests.servers.test_tracing import stand_in_and_dense, traced_layer


@pytest.mark.parametrize("packed", [True, False])
def test_a_piece_leaves_the_host_as_soon_as_it_is_cut(packed):
    stand_in, dense = stand_in_and_dense("awq-gemm-g32-qwen2-bias")
    blank = Blank.replacing(torch.empty(64, 256), "layer.weight", torch.device("meta"))
    blank.data.copy_((stand_in if packed else dense)[:64])
    (piece,) = blank.owner.pieces.values()
    assert piece.value.data.is_meta


@pytest.mark.parametrize("packed", [True, False])
def test_deepseeks_dense_kernel_is_kept_only_for_a_dense_weight(packed):
    stand_in, dense = stand_in_and_dense("awq-gemm-g32-qwen2-bias")
    layer, method = traced_layer(256, 256)
    layer._use_min_latency_gemm = True  # as vLLM sets it on sm_90, from the placeholder
    layer.weight.data.copy_(stand_in if packed else dense)
    method.build(layer, torch.device("cpu"), {})
    assert layer._use_min_latency_gemm == hasattr(layer, "weight") != packed
