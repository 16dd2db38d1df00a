"""Slices, reshapes and other views of a packed weight. Reading one leaves the module packed, and writing reaches it.

They are views of one dense copy, which lives as long as they do. On the first write it becomes the module's weight.
"""

from __future__ import annotations

import weakref
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from quant_methods.kernels import ops
from quant_methods.weights.layout import Layout
from qx.transformers.dtypes import DtypeSource

TO_NUMPY = (Tensor.numpy, Tensor.__array__)
_UNCOUNTED_WRITES = (Tensor.apply_, Tensor.map_, Tensor.__dlpack__)  # whoever gets the last may write unseen


class WeightOwner(Protocol):
    """What a view needs of a packed module."""

    transposed: ClassVar[bool]
    packed: nn.Parameter
    layout: Layout
    exact: bool
    dtype_source: DtypeSource
    _parameters: dict[str, Any]

    @property
    def weight(self) -> Tensor: ...

    def unpack(self) -> None: ...


class SharedWeight:
    """What all views of one packed weight have in common, also across tied modules. It lives as long as they do."""

    _alive: ClassVar[weakref.WeakValueDictionary[tuple[int, bool], SharedWeight]] = weakref.WeakValueDictionary()

    def __init__(self, owner: WeightOwner) -> None:
        self.owner, self.packed, self.layout, self.transposed = owner, owner.packed, owner.layout, owner.transposed
        self.dtype_source, self.exact = owner.dtype_source, owner.exact
        self._views: list[weakref.ref[Any]] = []
        self.parameter: Any = None  # what took the place of the packed weight
        self._copy: weakref.ref[DenseCopy] | None = None

    @classmethod
    def of(cls, owner: WeightOwner) -> SharedWeight:
        key = id(owner.packed), owner.transposed
        shared = cls._alive.get(key)
        if shared is None:
            shared = cls._alive[key] = cls(owner)
        elif not shared.is_held:
            shared.owner = owner
        return shared

    @property
    def is_held(self) -> bool:
        return self.owner._parameters.get("packed") is self.packed

    @property
    def state(self) -> tuple[Any, ...]:
        """It changes when the model is cast or moved, or loads other bytes."""
        version = 0 if self.packed.is_inference() else self.packed._version
        return self.dtype_source.dtype, self.packed.device, version

    def add_view(self, view: Tensor) -> None:
        """Remember one that has no storage."""
        self._views = [*(reference for reference in self._views if reference() is not None), weakref.ref(view)]

    def dequantize(self) -> Tensor:
        """As the dense module would hold it."""
        with torch.inference_mode(False):
            dense = ops.dequantize(self.packed, self.layout, self.dtype_source.dtype)
            return dense.T.contiguous() if self.transposed else dense

    def dense_copy(self) -> DenseCopy:
        copy = None if self._copy is None else self._copy()
        if copy is None or copy.state != self.state:
            copy = DenseCopy(self)
            self._copy = weakref.ref(copy)
        return copy

    def unpack(self) -> None:
        """Make the module dense, for a write."""
        if self.parameter is not None:
            return
        if not self.is_held:
            raise RuntimeError("this view is of a packed weight that has since been replaced: take it again")
        self.owner.unpack()
        self.settle(self.owner.weight)  # type: ignore[arg-type]

    def settle(self, parameter: nn.Parameter) -> None:
        """From now on, every view is one of `parameter`."""
        if self.parameter is not None:
            return
        copy = None if self._copy is None else self._copy()
        if copy is not None and copy.state == self.state and copy.values is not None:
            parameter.data = copy.values
        self.parameter = parameter
        for reference in self._views:
            view = reference()
            if view is not None and view.dense is None:
                view.take_storage(parameter.data)


def settle_views(owner: WeightOwner, parameter: nn.Parameter) -> None:
    """Call just before `parameter`, with the same values, takes the place of the packed weight."""
    SharedWeight.of(owner).settle(parameter)


class DenseCopy:
    """Dequantized when it is first read."""

    def __init__(self, shared: SharedWeight) -> None:
        self.shared, self.state = shared, shared.state
        self.values: Tensor | None = None

    def read(self) -> Tensor:
        if self.values is None:
            self.values = self.shared.dequantize()
        return self.values

    def was_written(self) -> None:
        if self.shared.parameter is None and self.state != self.shared.state:
            raise RuntimeError("this view was taken before its model was cast, moved or loaded: take it again")
        self.shared.unpack()

    def watch(self, result: Any) -> Any:
        """`result`, with each view of these values in it made an Alias."""
        if self.values is None or self.shared.parameter is not None:
            return result
        return tree_map_only(Tensor, self._watch, result)

    def _watch(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or not torch._C._is_alias_of(tensor, self.values):  # type: ignore[attr-defined]
            return tensor
        with torch.inference_mode(False):
            if tensor.is_inference():  # it would not count its writes
                place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)
            alias = tensor.as_subclass(Alias)
        alias.dense_copy = self
        return alias


class Alias(Tensor):
    """An ordinary view of a DenseCopy, which it tells of any write."""

    dense_copy: DenseCopy

    def plain(self) -> Tensor:
        """A copy that has nothing to do with the module."""
        with torch._C.DisableTorchFunctionSubclass():
            values = self.detach().clone()
            if isinstance(self, nn.Parameter):
                return nn.Parameter(values, self.requires_grad)
            return values.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain()

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):  # a WeightView goes first, and comes back here
            return NotImplemented
        return call_watching(func, args, kwargs or {})


def call_watching(func: Any, args: Any, kwargs: dict[str, Any], copies: Any = ()) -> Any:
    """Call `func`, pass on its writes to any Alias, and watch the views that it gives of those or of `copies`."""
    with torch._C.DisableTorchFunctionSubclass():
        aliases = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Alias)]
        versions = [alias._version for alias in aliases]
        result = func(*args, **kwargs)
        for alias, version in zip(aliases, versions, strict=True):
            if alias._version != version or func in _UNCOUNTED_WRITES:
                alias.dense_copy.was_written()
        if func in TO_NUMPY and aliases and aliases[0].dense_copy.shared.parameter is None:
            result.flags.writeable = result.flags.owndata
        for copy in {*copies, *(alias.dense_copy for alias in aliases)}:
            result = copy.watch(result)
        return result
