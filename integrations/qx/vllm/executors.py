"""vLLM's own kernels, through its schemes for compressed-tensors. vLLM picks the kernel, and its flags apply."""

from __future__ import annotations

import copy
import hashlib
from importlib import import_module
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs  # type: ignore[import-not-found]
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from qx.serving.executors import Engine, ExpertsExecutor, Request

SCHEMES = "vllm.model_executor.layers.quantization.compressed_tensors"


class VllmEngine(Engine):
    def is_embedding(self, layer: nn.Module) -> bool:
        return isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)

    def linear_scheme(self, request: Request) -> Any:
        from vllm.model_executor.layers.quantization.compressed_tensors import schemes

        form, quantizing = request.form, request.quantizes_activations
        if form.kind == "nvfp4":
            return schemes.CompressedTensorsW4A4Fp4(use_a16=not quantizing)
        if form.kind == "mxfp4":
            return schemes.CompressedTensorsW4A4Mxfp4(kMxfp4Dynamic if quantizing else None)
        weights = QuantizationArgs(**request.weight_arguments())
        if form.kind == "fp8":
            scheme = schemes.CompressedTensorsW8A8Fp8 if quantizing else schemes.CompressedTensorsW8A16Fp8
            return scheme(weights, is_static_input_scheme=False)
        if quantizing:
            return schemes.CompressedTensorsW8A8Int8("channel", is_static_input_scheme=False, input_symmetric=True)
        return schemes.CompressedTensorsWNA16(weights.strategy, form.bits, form.group_size, form.symmetric)

    def experts(self, request: Request, layer: Any) -> ExpertsExecutor:
        config = copy.copy(layer.moe_config)
        if config.dp_size > 1 or config.moe_parallel_config.use_all2all_kernels:
            raise NotImplementedError("its kernels would exchange tokens between ranks, which the layer does already")
        if config.is_lora_enabled and get_current_vllm_config().model_config.enforce_eager:
            raise NotImplementedError("with --enable-lora and --enforce-eager, experts stay open to adapters")
        # A kernel that does its own routing could not be compared with the reference.
        config.require_decomposed_backend = True
        if not config.has_bias:
            return _Experts(_experts_scheme(request, config), request, layer)
        if request.form.kind != "mxfp4" or request.quantizes_activations:
            raise NotImplementedError("gpt-oss's experts are handed over only as MXFP4 on 16-bit activations")
        return _GptOssExperts(config, request, layer)

    def kernel_name(self, scheme: Any) -> str:
        if hasattr(scheme, "experts_cls"):
            return scheme.experts_cls.__name__
        held = (getattr(scheme, name, None) for name in ("kernel", "linear_kernel", "fp8_linear"))
        return type(next((kernel for kernel in held if kernel is not None), scheme)).__name__

    def ranks(self) -> Any:
        return get_tp_group().cpu_group


def key_compile_cache(config: Any, kernels: list[str]) -> None:
    """A graph that was compiled for other kernels would look for other parameters. vLLM hashes this dictionary."""
    digest = hashlib.sha256("\n".join(kernels).encode()).hexdigest()
    # A draft model is loaded with the same config, after its target.
    config.additional_config["qx_kernels"] = config.additional_config.get("qx_kernels", "") + digest


class _Experts(ExpertsExecutor):
    """It takes the ids of the whole model, and leaves out those of other ranks."""

    def __init__(self, scheme: Any, request: Request, layer: Any) -> None:
        super().__init__(scheme, request, layer)
        self.holder.quant_method, self.top_k = scheme, layer.top_k
        self.holder.apply_router_weight_on_input = False  # the caller's to do, as it is for qx's kernels

    def engine_ids(self, ids: Tensor) -> Tensor:
        local = self.holder.expert_map
        return ids if local is None else local.argsort()[-self.count :][ids].to(torch.int32)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.scheme.apply(self.holder, x, weights, ids, shared_experts=None, shared_experts_input=None)


class _GptOssExperts(_Experts):
    """They have biases, and sizes that Marlin needs padded."""

    def __init__(self, config: Any, request: Request, layer: Any) -> None:
        from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod

        config.moe_backend = "marlin"  # the others keep their weights where an update in place would miss them
        scheme, (_, hidden, width) = GptOssMxfp4MoEMethod(config), layer.w2_weight.shape
        sizes = scheme.maybe_roundup_sizes(hidden, width, request.dtype, config.moe_parallel_config)
        config.hidden_dim, config.intermediate_size_per_partition = sizes
        super().__init__(scheme, request, layer)
        self.holder.moe_config = config
        self.holder.hidden_size, self.holder.intermediate_size_per_partition = sizes
        self.biases = {"w13_": layer.w13_bias.data, "w2_": layer.w2_bias.data}

    def sizes(self, layer: Any) -> tuple[int, int]:
        return self.scheme.moe.hidden_dim, self.scheme.moe.intermediate_size_per_partition

    def arrange(self, tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        given = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}
        padded = {}
        for name, values in (given | {"bias": self.biases[prefix]}).items():
            padded[name] = values.new_zeros(getattr(self.holder, prefix + name).shape)
            padded[name][tuple(map(slice, values.shape))] = values
        return padded

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        padded = nn.functional.pad(x, (0, self.holder.hidden_size - x.shape[1]))
        return super().forward(padded, ids, weights)[:, : x.shape[1]].contiguous()


def _experts_scheme(request: Request, config: Any) -> Any:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts

    kind, quantizing = request.form.kind, request.quantizes_activations
    if kind == "nvfp4":
        return _method("w4a4_nvfp4", "W4A4Nvfp4")(config, use_a16=not quantizing)
    if kind == "mxfp4":
        if not quantizing:
            config.moe_backend = "marlin"
        scheme = _method("w4a4_mxfp4", "W4A4Mxfp4")(config)
        if not quantizing:  # on Blackwell it would quantize them unasked
            scheme.use_cutlass_mxfp4, scheme.experts_cls = False, MarlinExperts
        return scheme
    weights = QuantizationArgs(**request.weight_arguments())
    if kind == "int" and not quantizing:
        return _method("wna16", "WNA16")(weights, None, config)
    inputs = QuantizationArgs(**request.activation_arguments())
    if kind == "int":
        return _method("w8a8_int8", "W8A8Int8")(weights, inputs, config)
    if not quantizing and config.moe_backend != "humming":
        config.moe_backend = "marlin"  # these two leave activations as they are
    return _method("w8a8_fp8", "W8A8Fp8")(weights, inputs, config)


def _method(module: str, name: str) -> Any:
    """Each imports the kernels that it may choose, so only the wanted one is imported."""
    found = import_module(f"{SCHEMES}.compressed_tensors_moe.compressed_tensors_moe_{module}")
    return getattr(found, f"CompressedTensors{name}MoEMethod")
