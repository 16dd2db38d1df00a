"""SGLang's own kernels, through its schemes for compressed-tensors."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs  # type: ignore[import-not-found]
from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.compressed_tensors import schemes
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from quant_methods.weights.canonical import FP8_BLOCK, pack_words
from qx.serving.executors import Engine, ExpertsExecutor, Request

AWQ_ORDER = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}  # of the values in a word


class SglangEngine(Engine):
    def is_embedding(self, layer: nn.Module) -> bool:
        return isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)

    def linear_scheme(self, request: Request) -> Any:
        return _supported(_linear_scheme(request))

    def experts(self, request: Request, layer: Any) -> ExpertsExecutor:
        if layer.with_bias:
            raise NotImplementedError("SGLang's schemes for experts take no biases")
        return _Experts(_supported(_experts_scheme(request)), request, layer)

    def kernel_name(self, scheme: Any) -> str:
        return type(scheme).__name__

    def ranks(self) -> Any:
        return get_parallel().tp_group.cpu_group


class BlockW8A16Fp8(schemes.CompressedTensorsW8A16Fp8):
    """SGLang's Marlin takes blocks of scales, but its scheme has no parameter for them."""

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        super().create_weights(layer, **arguments)
        shape = [-(-size // FP8_BLOCK) for size in layer.weight.shape]
        layer.weight_scale = nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)
        layer.weight_block_size = [FP8_BLOCK, FP8_BLOCK]

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.weight_scale.data = layer.weight_scale.T.contiguous()  # as the scheme does to the weight
        super().process_weights_after_loading(layer)


class _Experts(ExpertsExecutor):
    def __init__(self, scheme: Any, request: Request, layer: Any) -> None:
        super().__init__(scheme, request, layer)
        # Scaling the outputs and weighing the inputs are the caller's to do, as they are for qx's kernels.
        config = replace(
            layer.moe_runner_config, routed_scaling_factor=None, apply_router_weight_on_input=False, inplace=False
        )
        self.holder.moe_runner_config, self.top_k = config, config.top_k
        scheme.create_moe_runner(self.holder, config)

    def arrange(self, tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        if self.request.form.kind != "int":
            return tensors
        transposed = {name: tensor.transpose(1, 2) for name, tensor in tensors.items()}
        if "weight_zero_point" in transposed:
            transposed["weight_zero_point"] = _in_awq_order(transposed["weight_zero_point"], self.request.form.bits)
        return transposed

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routing = StandardTopKOutput(weights, ids, router_logits=weights)  # only the number of logits' rows is read
        return self.scheme.apply_weights(self.holder, StandardDispatchOutput(x, None, routing)).hidden_states


def _linear_scheme(request: Request) -> Any:
    form, weights = request.form, QuantizationArgs(**request.weight_arguments())
    if request.quantizes_activations:
        if form.kind == "fp8":
            return schemes.CompressedTensorsW8A8Fp8(weights, is_static_input_scheme=False)
        if form.kind == "int":
            return schemes.CompressedTensorsW8A8Int8("channel", is_static_input_scheme=False, input_symmetric=True)
        if form.kind == "nvfp4":
            return schemes.CompressedTensorsW4A4Fp4()
        raise NotImplementedError("SGLang runs MXFP4 only on 16-bit activations")
    if form.kind == "fp8":
        scheme = BlockW8A16Fp8 if form.group_size else schemes.CompressedTensorsW8A16Fp8
        return scheme("channel", is_static_input_scheme=False)
    if form.kind == "int":
        return schemes.CompressedTensorsWNA16(weights.strategy, form.bits, form.group_size, form.symmetric)
    return schemes.CompressedTensorsW4A16Fp4() if form.kind == "nvfp4" else schemes.CompressedTensorsW4A16Mxfp4()


def _experts_scheme(request: Request) -> Any:
    kind, weights = request.form.kind, QuantizationArgs(**request.weight_arguments())
    if request.quantizes_activations:
        if kind == "fp8":
            return schemes.CompressedTensorsW8A8Fp8MoE(weights, QuantizationArgs(**request.activation_arguments()))
        raise NotImplementedError(
            "of SGLang's experts on quantized activations, only FP8's can be chosen after loading"
        )
    if kind == "fp8":
        raise NotImplementedError("SGLang runs FP8 experts only on quantized activations; see QX_ACTIVATIONS")
    if kind == "int":
        return schemes.CompressedTensorsWNA16MoE(SimpleNamespace(quant_format="pack-quantized"), weights)
    return schemes.CompressedTensorsW4A16Nvfp4MoE() if kind == "nvfp4" else schemes.CompressedTensorsW4A16Mxfp4MoE()


def _supported(scheme: Any) -> Any:
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        if torch.version.hip or 10 * major + minor < scheme.get_min_capability():
            raise NotImplementedError(f"{type(scheme).__name__} needs sm_{scheme.get_min_capability()} or later")
    return scheme


def _in_awq_order(words: Tensor, bits: int) -> Tensor:
    """The scheme for experts reads zero points as AWQ packs them."""
    shifts = bits * torch.tensor(AWQ_ORDER[bits], device=words.device)
    values = (words[..., None] >> shifts) & ((1 << bits) - 1)
    return pack_words(values.to(torch.uint8).flatten(2).flatten(0, 1), bits).view(words.shape)
