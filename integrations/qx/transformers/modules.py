"""Modules that hold a packed weight.

A dense module becomes one in place, by a change of class. It so keeps its attributes, hooks and identity, and still
passes for what it was, which is how PEFT and the model's own code recognise it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, Self, cast

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quant_methods.kernels import ops
from quant_methods.weights.layout import Layout
from quant_methods.weights.packed import PackedWeight
from qx.transformers.aliases import settle_views
from qx.transformers.dtypes import DtypeSource
from qx.transformers.view import WeightView


class Assignments:
    """Counts those to the attributes of packed modules and experts, which are too many to look at for each token."""

    count = 0


class PackedModule(nn.Module):
    """Holds the frozen uint8 parameter `packed`, which `layout` describes, in place of `weight`."""

    dense_class: ClassVar[type[nn.Module]]
    transposed: ClassVar[bool] = False  # the dense weight is [in, out]

    packed: nn.Parameter
    layout: Layout
    exact: bool
    dtype_source: DtypeSource
    tied_to: tuple[weakref.ref[PackedModule], ...] = ()  # weak, so that `del model` frees both at once
    _parameters: dict[str, Any]

    @property
    def dense_dtype(self) -> torch.dtype:
        return self.dtype_source.dtype

    @property
    def weight(self) -> torch.Tensor:
        if torch.compiler.is_compiling():  # a graph cannot build the view, and drops this call if only dtype is read
            return self.dequantize()
        return WeightView(self, self.transposed)

    @property
    def twins(self) -> list[PackedModule]:
        """The modules that it has been tied to."""
        modules = (reference() for reference in self.tied_to)
        return [module for module in modules if module is not None]

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The weight as the dense module would hold it."""
        dense = ops.dequantize(self.packed, self.layout, dtype or self.dense_dtype)
        return dense.T.contiguous() if self.transposed else dense

    def unpack(self, weight: torch.Tensor | None = None) -> None:
        """Become the dense module again. Tied modules do too, and stay tied, unless this one gets a new `weight`."""
        keeps_values = weight is None
        sharers = self._sharers() if keeps_values else [self]
        with torch.inference_mode(False):
            if not isinstance(weight, nn.Parameter):
                weight = nn.Parameter(self.dequantize() if weight is None else weight, requires_grad=False)
        if keeps_values:
            settle_views(self, weight)
        for module in sharers:
            del module.packed, module.layout, module.exact, module.dtype_source
            module.__class__ = module.dense_class  # type: ignore[assignment]
            module.register_parameter("weight", weight)
            vars(module).pop("tied_to", None)

    def _sharers(self) -> list[PackedModule]:
        """It, and all that ties lead to and that hold the same bytes. T5 ties three modules to a fourth."""
        found = [self]
        for module in found:
            found += [
                twin for twin in module.twins if twin._parameters.get("packed") is self.packed and twin not in found
            ]
        return found

    def tie(self, other: PackedModule) -> None:
        if other is not self and other not in self.twins:
            self.tied_to, other.tied_to = (*self.tied_to, weakref.ref(other)), (*other.tied_to, weakref.ref(self))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """To train the weight itself is to make it dense."""
        if requires_grad:
            self.unpack()
        return nn.Module.requires_grad_(self, requires_grad)

    def __setattr__(self, name: str, value: Any) -> None:
        Assignments.count += 1
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, WeightView) and value.is_packed:  # tying
            owner = cast(PackedModule, value.owner)
            self.packed, self.layout = owner.packed, owner.layout
            self.tie(owner)
        else:
            self.unpack(value.read() if isinstance(value, WeightView) else value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:  # as an adapter that brings its own embedding does
            self.unpack()
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_packed, (self.dense_class,), self.__getstate__() | {"tied_to": self.twins}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state | {"tied_to": tuple(map(weakref.ref, state.get("tied_to", ())))})

    def extra_repr(self) -> str:
        layout = self.layout
        bits = 8 * layout.nbytes / (layout.in_features * layout.out_features)
        families = "+".join(dict.fromkeys(part.family for part in layout.parts))
        return f"{layout.out_features} x {layout.in_features}, {families}, {bits:.2f} bits a weight"


class PackedLinear(PackedModule, nn.Linear):  # type: ignore[override]
    dense_class = nn.Linear

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        parameters = self._parameters  # nn.Module.__getattr__ is slow
        return ops.linear(input, parameters["packed"], self.layout, parameters["bias"], self.exact)


_PACKED_FORWARD = PackedLinear.forward


class PackedConv1D(PackedModule, Conv1D):
    dense_class = Conv1D
    transposed = True
    forward = PackedLinear.forward
    __repr__ = nn.Module.__repr__


class PackedEmbedding(PackedModule, nn.Embedding):  # type: ignore[override]
    dense_class = nn.Embedding

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return ops.lookup(input, self._parameters["packed"], self.layout, self.dense_dtype)


class DenseLinear(nn.Linear):
    """A layer that the checkpoint leaves unquantized. torch's own product is slow for a few 16-bit rows."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if weight.dtype is torch.float32 and input.dtype is torch.float16 and not _autocasts(input):
            # transformers keeps some of DeepSeek-V4's layers in float32, and yet feeds them float16.
            return nn.functional.linear(input.float(), weight, self.bias).half()
        if input.requires_grad and not weight.requires_grad and _torch_backward_is_slow(weight):
            dense = PackedWeight.from_dense(weight)
            return ops.linear(input, dense.data, dense.layout, self.bias, exact=True)
        return ops.dense_linear(input, weight, self.bias)


def only_multiplies(layer: Any) -> bool:
    """Whether calling it would do nothing but multiply: no adapter, bias, hook or offloading is in the way."""
    is_plain = type(layer) is PackedLinear and PackedLinear.forward is _PACKED_FORWARD
    return is_plain and layer._parameters["bias"] is None and not is_intercepted(layer)


def is_intercepted(module: nn.Module) -> bool:
    """Whether it has a hook, or a `forward` of its own, as offloading gives it."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooked) or "forward" in module.__dict__


def _autocasts(x: torch.Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _torch_backward_is_slow(weight: torch.Tensor) -> bool:
    """Without 16-bit instructions, torch's `grad @ weight` takes 40 times as long as qx's."""
    if torch.compiler.is_compiling() or type(weight) is not nn.Parameter:
        return False
    return weight.is_cpu and weight.element_size() == 2 and ops.backend_name("cpu") == "avx2"


@cache
def packed_class(dense_class: type[nn.Module]) -> type[PackedModule]:
    """A model's own class keeps its forward, which reaches the kernels through `super()` or the `weight` view."""
    bases: tuple[type, ...] = (PackedModule, dense_class)
    for packed in PackedLinear, PackedConv1D, PackedEmbedding:
        if dense_class is packed.dense_class:
            return packed
        if issubclass(dense_class, packed.dense_class):
            bases = (dense_class, packed)
    return type(f"Packed{dense_class.__name__}", bases, {"dense_class": dense_class})


def _new_packed(dense_class: Any) -> PackedModule:
    return object.__new__(packed_class(dense_class))


def placeholder(layout: Layout) -> nn.Parameter:
    return nn.Parameter(torch.empty(layout.nbytes, dtype=torch.uint8, device="meta"), requires_grad=False)


def bare_linear(weight: nn.Parameter) -> nn.Linear:
    """An `nn.Linear` without a bias, and without its initialisation, which is slow even on the meta device."""
    layer = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(layer)
    outputs, inputs = weight.shape
    vars(layer).update(in_features=inputs, out_features=outputs)
    layer._parameters.update(weight=weight, bias=None)
    return layer


def pack(module: Any, layout: Layout, exact: bool, dtype_source: DtypeSource) -> None:
    """Turn a module on the meta device into a packed one."""
    del module._parameters["weight"]
    object.__setattr__(module, "__class__", packed_class(module.__class__))  # a module's own is slow
    module._parameters["packed"] = placeholder(layout)
    # Spared from initialisation, unless that is what fills a buffer, such as the scale of Gemma's embedding.
    vars(module).update(layout=layout, exact=exact, dtype_source=dtype_source, _is_hf_initialized=not module._buffers)


def matrix_shape(module: nn.Module) -> tuple[int, int] | None:
    """Outputs and inputs of a module whose weight is a matrix."""
    weight = module._parameters.get("weight")
    if weight is None or weight.ndim != 2:
        return None
    rows, columns = weight.shape
    return (columns, rows) if isinstance(module, Conv1D) else (rows, columns)


def matrix_shapes(modules: Mapping[str, nn.Module]) -> dict[str, tuple[int, int]]:
    shapes = {name: matrix_shape(module) for name, module in modules.items()}
    return {name: shape for name, shape in shapes.items() if shape}


def mark_untied(model: Any) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config(decoder=True).tie_word_embeddings = False


def refuse_if_offloaded(model: nn.Module, action: str) -> None:
    for name, module in model.named_modules():
        if isinstance(module, PackedModule) and module.packed.is_meta:
            raise NotImplementedError(f"{action} needs {name} in memory: load the model without offloading")


def num_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    counted = original(model, only_trainable, exclude_embeddings)
    return counted if only_trainable else counted + uncounted_parameters(model, exclude_embeddings)


def uncounted_parameters(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """Weights of the packed modules less their bytes: what a sum of `numel` over the parameters lacks."""
    first_holders: dict[int, PackedModule] = {}
    for module in model.modules():
        if isinstance(module, PackedModule):
            first_holders.setdefault(id(module.packed), module)
    weights = sum(
        module.layout.out_features * module.layout.in_features
        for module in first_holders.values()
        if not (exclude_embeddings and isinstance(module, nn.Embedding))
    )
    return weights - sum(module.packed.numel() for module in first_holders.values())
