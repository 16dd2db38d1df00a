"""A transformers model without weights, whose parts are filled from a dense checkpoint one at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quant_methods.checkpoint.contents import Checkpoint
from quant_methods.checkpoint.tensors import DerivedTensor, StoredTensor
from quant_methods.dense.views import Tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import EXPERT_KEY, HEAD, POOLER, is_multimodal, is_router
from qx.transformers import experts
from qx.transformers.meta import fitting_model

NARROWEST = 32  # a thinner matrix steers something, and takes no room

Layers = dict[str, nn.Module]


def matrix(layer: Any) -> Tensor:
    """A view [out, in] of a layer's weight."""
    return layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data


class Skeleton:
    """Keys are those to be written: the checkpoint's own, with one module for each expert. Names are the model's."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.device, self.tensors = device, dict(checkpoint.tensors)
        try:
            self.meta = fitting_model(checkpoint.config, self.tensors)
        except ImportError as error:
            raise CheckpointError(f"transformers cannot build this model: {str(error).strip()}") from error
        self.model: Any = self.meta.model
        self._names = self.meta.names
        self._paths = {module: name for name, module in self.model.named_modules()}
        self.blocks = self._find_blocks()
        self._add_prefix()
        self.values: Tensors = {}  # of every parameter, by name
        self._apply_conversions()
        self._initialize_buffers()
        self._split_experts()
        self._paths = {module: name for name, module in self.model.named_modules()}
        self._keys = {self._names.in_model(key): key for key in self.tensors}
        self._keys = {name: key for name, key in self._keys.items() if name not in self.values}
        self.values |= {name: self.tensors[key] for name, key in self._keys.items()}

        self.is_tied = f"{HEAD}.weight" not in self.values
        self._share_tied()
        head = self.model.get_output_embeddings()
        is_plain = (
            isinstance(head, nn.Linear) and self._paths[head] == HEAD and not self.model.config.is_encoder_decoder
        )
        self.head: nn.Module | None = head if is_plain and (self.is_tied or self.may_change(head)) else None
        self._check_parameters()
        for name, buffer in self.model.named_buffers():
            if name in self.values:
                buffer.data = self.values[name].read().to(device, buffer.dtype)

    @property
    def reads_text(self) -> bool:
        return self.model.main_input_name == "input_ids"

    @property
    def writes_text(self) -> bool:
        return self.model.can_generate() and not self.model.config.is_encoder_decoder

    def key(self, module: nn.Module, parameter: str = "weight") -> str:
        return self._keys[f"{self._paths[module]}.{parameter}"]

    def may_change(self, module: nn.Module) -> bool:
        """Whether its weight is stored just as it is, and for it alone."""
        return f"{self._paths[module]}.weight" in self._keys

    def layers(self, block: nn.Module) -> Layers:
        """The linear layers to quantize."""
        found = (layer for name, layer in block.named_modules() if _is_worth_packing(name, layer))
        return {self.key(layer).removesuffix(".weight"): layer for layer in found if self.may_change(layer)}

    @contextmanager
    def filled(self, root: nn.Module, skip: Callable[[nn.Module], bool] = lambda module: False) -> Iterator[None]:
        """Holds the parameters of `root` and its descendants, as float32."""
        slots = [
            (module, name, parameter)
            for module in root.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if not skip(module)
        ]
        for module, name, placeholder in slots:
            stored = self.values.get(f"{self._paths[module]}.{name}".removeprefix("."))
            if stored is None and not placeholder.is_meta:
                continue
            values = stored.read() if stored else torch.zeros(placeholder.shape)  # of a pooler
            dtype = torch.float32 if placeholder.is_floating_point() else placeholder.dtype
            setattr(module, name, nn.Parameter(values.to(self.device, dtype), requires_grad=False))
        yield
        for slot in slots:
            setattr(*slot)

    def is_in_tower(self, module: nn.Module) -> bool:
        return is_multimodal(self._paths[module])

    def _find_blocks(self) -> list[nn.Module]:
        """Those of the decoder, and of an encoder beside it."""
        model = self.model
        roots = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model.get_decoder()]
        for candidates in roots, [model.base_model]:  # to some encoders, the decoder is the head
            blocks = [block for root in candidates for block in self._blocks_in(root)]
            if blocks:
                return list(dict.fromkeys(blocks))
        raise CheckpointError(f"{self.meta.title} has no list of blocks with linear layers")

    def _blocks_in(self, module: nn.Module) -> Iterator[nn.Module]:
        if module not in self._paths or self.is_in_tower(module):
            return
        entries = list(module.children())
        is_list = isinstance(module, nn.ModuleList) and not any(isinstance(e, nn.ModuleList) for e in entries)
        if is_list and any(name and _is_worth_packing(name, m) for e in entries for name, m in e.named_modules()):
            yield from entries
            return
        for child in entries:
            yield from self._blocks_in(child)

    def _add_prefix(self) -> None:
        """To a checkpoint of the bare base model, as GPT-2's is. Readers of quantized files expect the full names."""
        prefix = self._names.prefix
        inner = (key for key in self.tensors if key.endswith(".weight") and not key.startswith(HEAD))
        if all(self._names.in_model(key) == prefix + key for key in inner):
            self.tensors = {key if key.startswith(HEAD) else prefix + key: t for key, t in self.tensors.items()}

    def _apply_conversions(self) -> None:
        """What transformers rearranges cannot be packed. So blocks are stored rearranged, where it allows that."""
        mixtures = {path for module, path in self._paths.items() if experts.is_stacked(module)}
        blocks = tuple(f"{self._paths[block]}." for block in self.blocks)

        def is_own_expert(key: str) -> bool:
            match = EXPERT_KEY.fullmatch(self._names.in_model(key))
            return match is not None and match["experts"] in mixtures and match["experts"].startswith(blocks)

        others = {key: tensor for key, tensor in self.tensors.items() if not is_own_expert(key)}
        for keys, parameters in self.meta.conversions(others):
            if all(name.startswith(blocks) and self.meta.loads_unchanged(name, name) for name in parameters):
                for key in keys:
                    del self.tensors[key]
                self.tensors |= parameters
            else:
                self.values |= parameters

    def _initialize_buffers(self) -> None:
        """As transformers does after a load. The parameters that must be stored stay on the meta device."""
        for module in self._paths:
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                module._buffers[name] = torch.zeros(buffer.shape, dtype=buffer.dtype, device=self.device)
        tied = {name for group in self.meta.ties for name in group}
        for name, parameter in list(self.model.named_parameters()):
            if self._names.may_be_missing(name) and name not in tied:  # such as Marian's table of sines
                path, _, attribute = name.rpartition(".")
                values = torch.zeros(parameter.shape, device=self.device)
                setattr(self.model.get_submodule(path), attribute, nn.Parameter(values, requires_grad=False))
        self.model.initialize_weights()

    def _split_experts(self) -> None:
        keys = {self._names.in_model(key): key for key in self.tensors}
        mixtures: list[Any] = [m for block in self.blocks for m in block.modules() if experts.is_stacked(m)]
        if mixtures:  # what could not be loaded is not written
            copy.copy(self._names).stop_stacking_experts(self.meta.title)
        tied = {name for group in self.meta.ties for name in group}
        for module in mixtures:
            path = self._paths[module]
            names = [f"{path}.{stack}" for stack in experts.stacked_names(module)]
            if names[0] in self.values:
                raise CheckpointError(f"qx cannot quantize {names[0]}, which transformers rearranges as it loads")
            if names[0] in tied:
                raise CheckpointError(f"qx cannot quantize {names[0]}, which {self.meta.title} ties to other experts")
            experts.split(module, self._names.expert_projections)
            for name, stack in zip(names, module.stacks, strict=True):
                if name in keys:
                    self._unstack(keys[name], module, stack)

    def _unstack(self, key: str, module: Any, stack: experts.Stack) -> None:
        stored = self.tensors.pop(key)
        if stored.shape != stack.shape:
            raise CheckpointError(f"{stored} has the wrong shape: the config asks for {list(stack.shape)}")
        parent, first = key.removesuffix(f".{stack.name}"), f"0.{stack.leaves[0]}.weight"
        if self._names.in_model(f"{parent}.{first}") != f"{self._paths[module]}.{first}":
            parent = self._paths[module]  # as no renaming would find single experts under the stored name
        for index in range(module.count):
            for leaf in stack.leaves:
                key, shape = f"{parent}.{index}.{leaf}.weight", module.get_parameter(f"0.{leaf}.weight").shape
                reader = partial(
                    _read_expert, stored, index, module.count, stack.transposed, module.rows_of(stack, leaf)
                )
                self.tensors[key] = DerivedTensor(key, stored.dtype, tuple(shape), reader)

    def _share_tied(self) -> None:
        for group in self.meta.ties:
            stored = [name for name in group if name in self.values]
            absent = [name for name in group if name not in self.values]
            if stored and absent:
                self.values |= dict.fromkeys(absent, self.values[stored[0]])
                self._keys.pop(stored[0], None)

    def _check_parameters(self) -> None:
        for name, parameter in self.model.named_parameters():
            if name not in self.values:
                if POOLER in name.split(".") or self._names.may_be_missing(name):
                    continue
                raise CheckpointError(f"the checkpoint has no tensor for {name} of {self.meta.title}")
            tensor = self.values[name]
            if tensor.shape != parameter.shape:
                raise CheckpointError(f"{tensor} has the wrong shape: the config asks for {list(parameter.shape)}")
            if "experts" in name and parameter.dim() == 3 and not is_multimodal(name):
                raise CheckpointError(f"qx cannot quantize the stacked experts of {self.meta.title} ({name})")


def _is_worth_packing(name: str, layer: nn.Module) -> bool:
    """Routers stay dense, and so does what only images or sound go through."""
    is_wide = isinstance(layer, nn.Linear | Conv1D) and min(layer.weight.shape) >= NARROWEST
    return is_wide and not is_router(name) and not is_multimodal(name)


def _read_expert(stack: StoredTensor, index: int, count: int, transposed: bool, outputs: slice, rows: slice) -> Tensor:
    share = stack.shape[0] // count  # more than one in a flat stack
    stored = stack.read(slice(index * share, (index + 1) * share)).flatten(0, -2)
    return (stored.T if transposed else stored)[outputs][rows].contiguous()
