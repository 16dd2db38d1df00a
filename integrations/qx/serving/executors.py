"""Running a weight on one of the engine's own kernels.

Both engines have a scheme for each form of compressed-tensors, which creates parameters under the same names, picks a
kernel and repacks for it. An executor is such a scheme and the module that holds its parameters.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quant_methods.weights.canonical import FP8_BLOCK, Canonical, Form, UnfitError


class NoKernelError(Exception):
    """The engine has no kernel for a form, on this device and for this shape."""


class Request(NamedTuple):
    """What a scheme is asked to run."""

    form: Form
    dtype: torch.dtype  # of the activations
    quantizes_activations: bool = False

    def weight_arguments(self) -> dict[str, Any]:
        """Of compressed-tensors' QuantizationArgs."""
        form = self.form
        common = {"num_bits": form.bits, "type": "int" if form.kind == "int" else "float", "symmetric": form.symmetric}
        if form.group_size is None:
            return {**common, "strategy": "channel"}
        if form.kind == "fp8":
            return {**common, "strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}
        return {**common, "strategy": "group", "group_size": form.group_size}

    def activation_arguments(self) -> dict[str, Any]:
        """The same for 8-bit activations, whose scales are found at run time."""
        grouping = {"strategy": "group", "group_size": FP8_BLOCK} if self.form.group_size else {"strategy": "token"}
        return {"num_bits": 8, "type": self.weight_arguments()["type"], "dynamic": True, **grouping}


class LinearExecutor(nn.Module):
    """One part of a linear layer. The bias is left to the caller, as only some kernels would repack it."""

    order: Tensor | None
    row_factors: Tensor | None

    def __init__(self, scheme: Any, request: Request, outputs: int, inputs: int) -> None:
        super().__init__()
        self.scheme, self.request = scheme, request
        self.bias, self.has_bias, self.params_dtype, self.tp_size = None, False, request.dtype, 1
        self.input_size = self.input_size_per_partition = inputs
        self.output_size = self.output_size_per_partition = outputs
        self.output_partition_sizes = [outputs]
        scheme.create_weights(
            layer=self,
            input_size=inputs,
            output_size=outputs,
            input_size_per_partition=inputs,
            output_partition_sizes=[outputs],
            params_dtype=request.dtype,
            weight_loader=None,
        )

    def load(self, values: Canonical, input_scale: Tensor | None) -> None:
        tensors = parameters_of(values, self.request)
        factors = None
        if values.row_scales is not None:
            # The kernels take one global scale, where each projection of a fused layer may have its own.
            largest = values.row_scales.abs().max()
            tensors["weight_global_scale"] = (1 / largest).reshape(1)
            factors = None if (values.row_scales == largest).all() else values.row_scales / largest
        if input_scale is not None:
            tensors["input_global_scale"] = input_scale.min().reshape(1)
        if hasattr(self, "weight_shape"):
            tensors["weight_shape"] = torch.tensor([self.output_size, self.input_size])
        fill(self, tensors)
        self.scheme.process_weights_after_loading(self)
        self.register_buffer("order", values.order, persistent=False)
        self.register_buffer("row_factors", factors, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous() if self.order is None else x.index_select(-1, self.order)
        y = self.scheme.apply_weights(self, x, None)
        return y if self.row_factors is None else (y * self.row_factors).to(y.dtype)


class ExpertsExecutor(nn.Module, ABC):
    """A layer's experts. The scheme works on a copy of the layer, so that a failed attempt leaves no trace."""

    holder: Any
    top_k: int

    def __init__(self, scheme: Any, request: Request, layer: Any) -> None:
        super().__init__()
        self.scheme, self.request = scheme, request
        self.count, (hidden, width) = len(layer.w2_weight), self.sizes(layer)
        vars(self)["holder"] = copy.copy(layer)  # not a child, which the engine would take for a second layer
        vars(self.holder).update(_parameters={}, _buffers=dict(layer._buffers), _modules=dict(layer._modules))
        scheme.create_weights(
            layer=self.holder,
            num_experts=self.count,
            hidden_size=hidden,
            intermediate_size_per_partition=width,
            params_dtype=request.dtype,
        )

    def sizes(self, layer: Any) -> tuple[int, int]:
        """The hidden size and the width of an expert, as the kernel wants them."""
        return layer.w2_weight.shape[1:]

    def load(self, gate_up: Canonical, down: Canonical, input_scales: tuple[Tensor, Tensor] | None) -> None:
        """Each of the two holds all experts, one below the other."""
        inherited = set(self.holder.buffers())
        for index, (prefix, values) in enumerate({"w13_": gate_up, "w2_": down}.items()):
            if values.order is not None:
                raise UnfitError("the engine's kernels for experts take no act-order")
            stacked = parameters_of(values, self.request)
            tensors = {name: tensor.unflatten(0, (self.count, -1)) for name, tensor in stacked.items()}
            shape = (self.count, 2) if values is gate_up else (self.count,)
            if values.row_scales is not None:
                scales = values.row_scales.view(self.count, -1)
                if not (scales == scales[:, :1]).all():
                    raise UnfitError("an expert's gate and up projections have different global scales")
                tensors["weight_global_scale"] = _for_each_projection(1 / scales[:, 0], shape)
                # vLLM's scheme has this parameter even where no kernel reads it.
                if hasattr(self.holder, f"{prefix}input_global_scale"):
                    divisors = input_scales[index] if input_scales else torch.ones(self.count, dtype=torch.float32)
                    tensors["input_global_scale"] = _for_each_projection(divisors, shape)
            fill(self.holder, self.arrange(tensors, prefix), prefix)
        self.scheme.process_weights_after_loading(self.holder)
        # Whoever copies new weights in place, or counts memory, finds them here.
        for name, parameter in self.holder.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, buffer in self.holder.named_buffers(recurse=False):
            if buffer not in inherited:
                self.register_buffer(name, buffer, persistent=False)

    def arrange(self, tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """From the order of a checkpoint to that of the scheme's parameters."""
        return tensors

    def engine_ids(self, ids: Tensor) -> Tensor:
        """What a call names this rank's experts by."""
        return ids

    @abstractmethod
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor: ...


class Engine(ABC):
    """What the hand-over needs of an engine. A method may raise anything to say that there is no kernel."""

    @abstractmethod
    def is_embedding(self, layer: nn.Module) -> bool:
        """Whether rows of its weight are looked up."""

    @abstractmethod
    def linear_scheme(self, request: Request) -> Any: ...

    @abstractmethod
    def experts(self, request: Request, layer: Any) -> ExpertsExecutor: ...

    @abstractmethod
    def kernel_name(self, scheme: Any) -> str: ...

    @abstractmethod
    def ranks(self) -> Any:
        """The process group, on CPUs, of the ranks that have the same layers."""


def parameters_of(values: Canonical, request: Request) -> dict[str, Tensor]:
    """By the names that the schemes give them."""
    kind, words, scales = request.form.kind, values.words, values.scales
    if kind == "fp8":
        return {"weight": words.view(torch.float8_e4m3fn), "weight_scale": scales.float()}
    if kind == "nvfp4":
        return {"weight_packed": words.view(torch.uint8), "weight_scale": scales}
    if kind == "mxfp4":
        return {"weight_packed": words.view(torch.uint8), "weight_scale": scales.view(torch.uint8)}
    if request.quantizes_activations:
        return {"weight": (words.view(torch.uint8) ^ 128).view(torch.int8), "weight_scale": scales.float()}
    zeros = {} if values.zeros is None else {"weight_zero_point": values.zeros}
    return {"weight_packed": words, "weight_scale": scales.to(request.dtype), **zeros}


def fill(holder: nn.Module, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
    """Nothing is broadcast or converted, so that a scheme which has changed is noticed."""
    for name, values in tensors.items():
        parameter = getattr(holder, prefix + name)
        if (parameter.dtype, parameter.shape) != (values.dtype, values.shape):
            wanted, given = (f"{each.dtype} {list(each.shape)}" for each in (parameter, values))
            raise ValueError(f"the engine's {prefix}{name} is {wanted}, not {given}")
        parameter.data.copy_(values)


def _for_each_projection(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return values[:, None].expand(shape) if len(shape) == 2 else values
