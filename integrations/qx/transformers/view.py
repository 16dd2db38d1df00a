"""What a packed module shows as its `weight`, so that code written for dense layers, such as PEFT, works unchanged."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from quant_methods.kernels import ops

if TYPE_CHECKING:
    from qx.transformers.modules import PackedModule

_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


class WeightView(torch.Tensor):
    """A tensor with the dense weight's shape and dtype, and no storage.

    Products and look-ups run packed. Any other read dequantizes, and a write makes the owner an ordinary dense module.
    """

    owner: PackedModule
    transposed: bool  # relative to [out, in]
    stored_transposed: bool  # how the dense module holds it
    is_derived: bool  # made by `detach` or `t`, so unfreezing it, as `nn.Parameter(weight.T)` does, spares the owner
    _is_param = True  # passes for an nn.Parameter, which `tie_weights` demands
    _is_hf_initialized = True  # or a parent, such as GPT-2's attention, would write random values through it

    @staticmethod
    def __new__(cls, owner: PackedModule, transposed: bool, is_derived: bool = False) -> WeightView:
        layout = owner.layout
        shape = (layout.out_features, layout.in_features)[:: -1 if transposed else 1]
        view = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=owner.dense_dtype, device=owner.packed.device)
        view.owner, view.transposed, view.stored_transposed = owner, transposed, owner.transposed
        view.is_derived = is_derived
        return view

    @property
    def is_packed(self) -> bool:
        """False once a write has made the owner dense. The view then stands for the owner's parameter."""
        return "packed" in self.owner._parameters

    def read(self) -> torch.Tensor:
        dense = self.owner.dequantize() if self.is_packed else self.owner.weight.data
        return dense if self.transposed == self.stored_transposed else dense.T

    def for_writing(self) -> torch.Tensor:
        if self.is_packed:
            self.owner.unpack()
        dense = self.read()
        # `parameter.data = view` copies the view's storage with no hook in between, so from now on it has the real one.
        with torch._C.DisableTorchFunctionSubclass():
            vars(torch._C.TensorBase)["data"].__set__(self, dense)
        return dense

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not (isinstance(value, WeightView) and value.owner is self.owner):
            self.for_writing()
            value = value.read() if isinstance(value, WeightView) else value
            self.owner.weight.data = value if self.transposed == self.stored_transposed else value.T
            self.for_writing()

    @property
    def requires_grad(self) -> bool:
        if self.is_derived:
            return super().requires_grad
        return not self.is_packed and self.owner.weight.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if self.is_derived:
            super().requires_grad_(value)
        elif value or not self.is_packed:
            self.for_writing()
            self.owner.weight.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        self.requires_grad = requires_grad
        return self if self.is_packed or self.is_derived else self.owner.weight

    def t(self) -> torch.Tensor:
        return WeightView(self.owner, not self.transposed, is_derived=True) if self.is_packed else self.read().T

    T = property(t)

    def detach(self) -> torch.Tensor:
        return WeightView(self.owner, self.transposed, is_derived=True)

    def data_ptr(self) -> int:
        """Equal for tied weights, which is what callers ask it for."""
        return (self.owner.packed if self.is_packed else self.owner.weight).data_ptr()

    def __setitem__(self, index: Any, value: Any) -> None:
        self.for_writing()[index] = value

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.read().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(view := args[1], cls) and view.is_packed and not isinstance(args[0], cls):
            owner = view.owner
            if func is functional.linear and not view.transposed:
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                return ops.linear(args[0], owner.packed, owner.layout, bias, owner.exact)
            if func in _PRODUCTS and view.transposed and not kwargs:
                return ops.linear(args[0], owner.packed, owner.layout, None, owner.exact)
            if func is functional.embedding and not view.transposed and kwargs.get("max_norm") is None:
                return ops.lookup(args[0], owner.packed, owner.layout, view.dtype)
        if func in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__reduce_ex__):  # these bypass dispatch
            return func(args[0].read(), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for written in tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name)):
                    if isinstance(written, cls):
                        written.for_writing()
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)
