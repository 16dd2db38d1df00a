"""What a packed module shows as its `weight`, so that code written for dense layers, such as PEFT, works unchanged."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from quant_methods.kernels import ops
from qx.transformers.aliases import TO_NUMPY, SharedWeight, WeightOwner, call_watching

_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_NEED_STORAGE = (*TO_NUMPY, torch.Tensor.tolist, torch.Tensor.__dlpack__, torch.Tensor.apply_, torch.Tensor.map_)
_ATTRIBUTES = tuple(getattr(torch.Tensor, name).__get__ for name in ("dtype", "device", "shape"))  # often read


class WeightView(torch.Tensor):
    """A tensor with the dense weight's shape and dtype, and no storage.

    Products and look-ups run packed. Any other read dequantizes, and a write makes the owner an ordinary dense module.
    """

    shared: SharedWeight
    transposed: bool  # relative to [out, in]
    is_derived: bool  # made by `data`, `detach` or `t`: it can be unfrozen alone, and keeps its values if replaced
    dense: torch.Tensor | None = None  # once the owner is dense, as it holds it
    _is_param = True  # passes for an nn.Parameter, which `tie_weights` demands
    _is_hf_initialized = True  # or a parent, such as GPT-2's attention, would write random values through it

    @staticmethod
    def __new__(cls, owner: WeightOwner | SharedWeight, transposed: bool, is_derived: bool = False) -> WeightView:
        _guard_storage()
        shared = owner if isinstance(owner, SharedWeight) else SharedWeight.of(owner)
        rows, columns = shared.layout.out_features, shared.layout.in_features
        if transposed:
            rows, columns = columns, rows
        strides = (columns, 1) if transposed == shared.transposed else (1, rows)
        dtype, device = shared.dtype_source.dtype, shared.packed.device
        view = torch.Tensor._make_wrapper_subclass(cls, (rows, columns), strides, dtype=dtype, device=device)
        view.shared, view.transposed, view.is_derived = shared, transposed, is_derived
        shared.add_view(view)
        return view

    @property
    def owner(self) -> WeightOwner:
        return self.shared.owner

    @property
    def is_packed(self) -> bool:
        """Whether the owner still holds these bytes. After a write, the view stands for the owner's parameter."""
        return self.shared.is_held

    def read(self) -> torch.Tensor:
        if self.dense is None:
            dense = self.shared.dense_copy().read()
        else:
            follows = not self.is_derived and self.shared.parameter is not None
            dense = self.shared.parameter.data if follows else self.dense
        return self._oriented(dense)

    def take_storage(self, dense: torch.Tensor) -> None:
        """`parameter.data = view` copies the view's storage, so it needs the real one."""
        self.dense = dense
        with torch._C.DisableTorchFunctionSubclass():
            vars(torch._C.TensorBase)["data"].__set__(self, self._oriented(dense))

    def _oriented(self, dense: torch.Tensor) -> torch.Tensor:
        return dense if self.transposed == self.shared.transposed else dense.T

    def _derived(self, transposed: bool) -> torch.Tensor:
        view = WeightView(self.shared, transposed, is_derived=True)
        if self.dense is not None:
            view.take_storage(self._oriented(self.read()))
        return view

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        view = value if isinstance(value, WeightView) else None
        if view is not None and (view.shared, view.transposed) == (self.shared, self.transposed) and self.dense is None:
            return
        self.shared.unpack()
        dense = self._oriented(value if view is None else view.read())
        if not self.is_derived:
            self.shared.parameter.data = dense
        self.take_storage(dense)

    @property
    def requires_grad(self) -> bool:
        if self.is_derived:
            return super().requires_grad
        return self.shared.parameter is not None and self.shared.parameter.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if self.is_derived:
            super().requires_grad_(value)
        elif value or self.shared.parameter is not None:
            self.shared.unpack()
            self.shared.parameter.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        self.requires_grad = requires_grad
        return self if self.shared.parameter is None or self.is_derived else self.shared.parameter

    def t(self) -> torch.Tensor:
        return self._derived(not self.transposed) if self.dense is None else self.read().T

    T = property(t)

    def detach(self) -> torch.Tensor:
        return self._derived(self.transposed)

    def data_ptr(self) -> int:
        """Equal for tied weights, which is what callers ask it for."""
        return (self.shared.packed if self.dense is None else self.read()).data_ptr()

    def __setitem__(self, index: Any, value: Any) -> None:
        self.shared.unpack()
        self.read()[index] = value

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        view = args[1] if len(args) > 1 else None
        if isinstance(view, cls) and view.dense is None and not isinstance(args[0], cls):
            shared = view.shared
            if func is functional.linear and not view.transposed:
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                return ops.linear(args[0], shared.packed, shared.layout, bias, shared.exact)
            if func in _PRODUCTS and view.transposed and not kwargs:
                return ops.linear(args[0], shared.packed, shared.layout, None, shared.exact)
            if func is functional.embedding and not view.transposed and kwargs.get("max_norm") is None:
                return ops.lookup(args[0], shared.packed, shared.layout, view.dtype)
        if func in _ATTRIBUTES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        views = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        copies = [view.shared.dense_copy() for view in views if view.dense is None]  # so they outlive the call
        if func in _NEED_STORAGE:  # these bypass dispatch
            return func(args[0].shared.dense_copy().watch(args[0].read()), *args[1:], **kwargs)
        return call_watching(func, args, kwargs, copies)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for written in tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name)):
                    if isinstance(written, cls):
                        written.shared.unpack()
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls) and not args[0].is_derived:
            args = args[0].shared.parameter, *args[1:]  # `t_` and `set_` change the tensor, and not its values
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)


def _before_sharing_storage(target: torch.Tensor, source: torch.Tensor) -> bool:
    """`target.data = source` asks this, and then copies the storage. That of a view would crash the process."""
    if isinstance(source, WeightView) and source.dense is None and target is not source:
        if source.is_packed:
            source.shared.unpack()
        else:
            source.take_storage(source.shared.dequantize())
    with torch._C.DisableTorchFunctionSubclass():
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)


@cache
def _guard_storage() -> torch.library.Library:
    """Only tensor subclasses have this dispatch key, and the operator never reaches their `__torch_dispatch__`."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", _before_sharing_storage, "PythonTLSSnapshot")
    return library  # the registration lasts as long as this does
