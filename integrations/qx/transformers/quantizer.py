"""The hooks through which transformers builds, saves and dequantizes a qx model."""

from __future__ import annotations

import logging
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from quant_methods.checkpoint import Checkpoint
from quant_methods.kernels import ops
from qx.transformers import parallel, patches
from qx.transformers.batches import BatchConverter, collector_paused
from qx.transformers.config import QxConfig
from qx.transformers.dtypes import restore_order
from qx.transformers.experts import SplitExperts, refuse_if_adapted
from qx.transformers.modules import DenseLinear, PackedModule, refuse_if_offloaded
from qx.transformers.placement import Placement
from qx.transformers.saving import Origins, source_tensors

# Under transformers' logger, whose handler and verbosity it shares. Its own level lets the one line through.
logger = logging.getLogger("transformers.qx")
logger.setLevel(logging.INFO)


class NotRoutedError(RuntimeError):
    """transformers found qx named in a config, on a load that qx has not taken over."""


@dataclass
class Load:
    checkpoint: Checkpoint
    name: str
    key_mapping: dict[str, str] | None
    is_parallel: bool
    ignore_mismatched_sizes: bool = False
    state_dict: dict[str, Any] = field(default_factory=dict)  # transformers holds it, and reads it once it is filled


current_load: ContextVar[Load | None] = ContextVar("current_load", default=None)


def _shortcuts() -> ModuleType | None:
    """None without the C++ extension, which that module imports."""
    return None if ops.backend_name("cpu") == "reference" else import_module("qx.transformers.acceleration")


@register_quantizer("qx")
class QxQuantizer(HfQuantizer):
    quantization_config: QxConfig
    origins: Origins
    _orders: dict[str, list[str]]
    _placement: Placement

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model may reach a process as a pickle, without a load."""
        patches.install_for_models()
        vars(self).update(state)

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        load = current_load.get()
        if load is None:
            raise NotRoutedError("pass quantization_config=QxConfig() to from_pretrained")
        if hasattr(self, "_placement") and not load.is_parallel:  # asked again, once an automatic map is made
            self._placement.set_experts_aside(kwargs["device_map"])

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        load = current_load.get()
        assert load is not None
        model.name_or_path = model.config.name_or_path = load.name
        # The model is being built under `torch.device("meta")`, which slows each call. Readers need real tensors.
        with torch._C.DisableTorchFunction(), collector_paused():
            self._placement = Placement(
                model, load.checkpoint, self.quantization_config, load.key_mapping, load.ignore_mismatched_sizes
            )
        load.state_dict.update(self._placement.state_dict)
        self._placement.state_dict = load.state_dict
        self.origins, self.quantization_config.source = self._placement.origins, self._placement.quantization
        if load.is_parallel:
            parallel.adapt_plan(model)
        else:
            self._placement.set_experts_aside(kwargs["device_map"])

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        return self._placement.converters  # the names are the model's already

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._orders, aside = self._placement.finish(), self._placement.aside
        del self._placement
        self.origins.converters = [item for item in model._weight_conversions if not isinstance(item, BatchConverter)]
        model._weight_conversions = []
        if not self.origins.packed:
            del model.config.quantization_config
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = DenseLinear
        shortcuts = None if self.quantization_config.exact else _shortcuts()
        if shortcuts:
            shortcuts.add_shortcuts(model)
        footprint = model.get_memory_footprint()
        aside.put_back()
        if logger.parent is not None and logger.parent.isEnabledFor(logging.WARNING):
            logger.info(self.describe(model, footprint + aside.nbytes))
        return model

    def describe(self, model: Any, footprint: int | None = None) -> str:
        """The format, bits a weight, memory and kernels."""
        weights: Counter[str] = Counter()
        stored = {piece.source for pieces in self.origins.packed.values() for piece in pieces}
        for weight in stored:
            weights[weight.format] += weight.shape[0] * weight.shape[1]
        formats = " + ".join(name for name, _ in weights.most_common()) or "no quantized weights"
        if weights:
            formats += f", {8 * sum(w.layout.nbytes for w in stored) / weights.total():.2f} bits a weight"
        device = next((p.device for p in model.parameters() if not p.is_meta), "cpu")
        kernels = ops.backend_name(device) + (" exact" if self.quantization_config.exact else "")
        footprint = model.get_memory_footprint() if footprint is None else footprint
        return f"qx: {formats}, {footprint / 1e6:,.1f} MB, {kernels} kernels"

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        tensors, any_packed = source_tensors(model, self.origins)
        if not any_packed:
            vars(model.config).pop("quantization_config", None)
        return tensors, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        parallel.refuse_if_sharded(model, "dequantizing")
        refuse_if_offloaded(model, "dequantizing")
        refuse_if_adapted(model)
        shortcuts = _shortcuts()
        if shortcuts:
            shortcuts.remove_shortcuts(model)
        dtype = None if dtype == model.dtype else dtype  # each module then keeps its own
        dense: dict[int, nn.Parameter] = {}
        holders = [(module, id(module.packed)) for module in model.modules() if isinstance(module, PackedModule)]
        for module, packed in holders:
            if packed not in dense:
                dense[packed] = nn.Parameter(module.dequantize(dtype))
            module.unpack(dense[packed])
        for module in list(model.modules()):
            if isinstance(module, SplitExperts):
                module.restack()
            elif type(module) is DenseLinear:
                module.__class__ = nn.Linear  # type: ignore[assignment]
            if isinstance(getattr(module, "config", None), PreTrainedConfig):
                vars(module.config).pop("_is_quantized", None)
        restore_order(model, self._orders)
        vars(model).pop("_weight_conversions", None)  # transformers then saves under the architecture's usual names
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        if dtype is not None:
            for parameter in model.parameters():  # `to` would also narrow buffers, such as the rotary frequencies
                parameter.data = parameter.data.to(dtype)
            model.config.dtype = dtype
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return super().dequantize(model, dtype or model.dtype)  # the config's dtype misses a later cast

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
