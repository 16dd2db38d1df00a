"""The few places where PEFT needs to know that a model is packed. Ordinary LoRA on a linear layer needs none."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.integrations import peft as transformers_peft

from quant_methods.checkpoint.documents import write_json
from quant_methods.checkpoint.gguf.adapter import read_gguf_adapter
from quant_methods.checkpoint.handover import ADAPTER_CONFIG, fetch_adapter
from quant_methods.errors import CheckpointError
from qx.seams import SeamError, after_import, engine_seams, wrap
from qx.transformers import expert_adapters, overwriting, parallel, text_adapters
from qx.transformers.experts import SplitExperts
from qx.transformers.modules import PackedModule, mark_untied, refuse_if_offloaded, uncounted_parameters
from qx.transformers.sources import FILE_OPTIONS, file_options


def install() -> None:
    wrap(transformers_peft, "get_model_conversion_mapping", _conversions)
    wrap(transformers_peft.PeftAdapterMixin, "load_adapter", _load_adapter)
    wrap(transformers_peft.PeftAdapterMixin, "load_adapter", _refuse_unplaced)
    wrap(transformers_peft.PeftAdapterMixin, "load_adapter", partial(_open_adapter, 0, "peft_model_id"))
    overwriting.install()
    after_import("peft", _wrap_peft)


def _wrap_peft(peft: ModuleType) -> None:
    tuner = peft.tuners.tuners_utils.BaseTuner
    try:
        with engine_seams("peft"):
            conversion = import_module("peft.utils.transformers_weight_conversion")
            wrap(conversion, "get_model_conversion_mapping", _conversions)
            wrap(conversion, "convert_peft_config_for_transformers", _convert_config)
            wrap(conversion, "convert_peft_adapter_state_dict_for_transformers", _convert_tensors)
            wrap(peft.utils.save_and_load, "get_embedding_layer_name", _embedding_to_save)
            for module in peft, peft.peft_model, peft.utils, peft.utils.save_and_load:  # each has its own name for it
                wrap(module, "get_peft_model_state_dict", _tensors_to_save)
            wrap(peft.utils.other.ModulesToSaveWrapper, "update", _unpack_trained_copy)
            for module in peft.utils.other, peft.tuners.tuners_utils:
                wrap(module, "_get_module_names_tied_with_embedding", _find_tied)
            wrap(tuner, "_check_merge_allowed", _untie_before_merging)
            wrap(peft.PeftModel, "get_nb_trainable_parameters", _count_parameters)
            wrap(peft.PeftModel, "from_pretrained", partial(_open_adapter, 1, "model_id"))
            wrap(peft.PeftModel, "load_adapter", _refuse_unplaced)
            wrap(peft.PeftModel, "load_adapter", partial(_open_adapter, 0, "model_id"))
    except SeamError as error:  # no reason to break PEFT for other models
        wrap(tuner, "inject_adapter", partial(_refuse, str(error)))


def _refuse(reason: str, original: Callable[..., Any], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if _is_qx(model):
        raise SeamError(reason)
    return original(tuner, model, *args, **kwargs)


def _open_adapter(
    position: int, keyword: str, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hand a loader its adapter, which is the argument at `position` or `keyword`, as a checked local PEFT folder."""
    path = args[position] if len(args) > position else kwargs.get(keyword)
    model: Any = owner if position == 0 else args[0] if args else kwargs.get("model")
    # With a config or tensors from the caller, the folder need not be a whole adapter.
    is_partial = any(kwargs.get(key) is not None for key in ("config", "peft_config", "adapter_state_dict"))
    is_partial = is_partial or any(hasattr(argument, "peft_type") for argument in args[position + 1 :])
    if path is None or not _is_qx(model) or (is_partial and not str(path).lower().endswith(".gguf")):
        return original(owner, *args, **kwargs)
    inner = kwargs.get("adapter_kwargs") or {}
    local = fetch_adapter(path, **file_options(kwargs) | file_options(inner))
    kwargs = {key: value for key, value in kwargs.items() if key not in FILE_OPTIONS}
    if inner:
        kwargs["adapter_kwargs"] = {key: value for key, value in inner.items() if key not in FILE_OPTIONS}
    with _as_peft_folder(local, model) as folder:
        if keyword in kwargs:
            return original(owner, *args, **kwargs | {keyword: folder})
        return original(owner, *args[:position], folder, *args[position + 1 :], **kwargs)


@contextmanager
def _as_peft_folder(path: Path, model: Any) -> Iterator[str]:
    """`path` is such a folder already, or a llama.cpp LoRA file."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if path.is_dir():
        with TemporaryDirectory() as folder:
            yield folder if text_adapters.write_for_image_model(path, base, Path(folder)) else str(path)
        return
    config, tensors = read_gguf_adapter(path, base.config.to_dict(), dict(base.named_modules()))
    with TemporaryDirectory() as folder:
        write_json(Path(folder, ADAPTER_CONFIG), config | {"base_model_name_or_path": model.name_or_path})
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, f"{folder}/adapter_model.safetensors")
        yield folder


def _refuse_unplaced(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The loaders only warn of tensors that match no module, and the model then runs without them."""
    if not _is_qx(model) or kwargs.get("strict_adapter_check") == "ignore":
        return original(model, *args, **kwargs)
    earlier = set(getattr(model, "peft_config", ()))
    report = original(model, *args, **kwargs)
    modules = {name.removeprefix(text_adapters.PEFT_PREFIX) for name, _ in model.named_modules(remove_duplicate=False)}
    keys = [key.removeprefix(text_adapters.PEFT_PREFIX) for key in getattr(report, "unexpected_keys", ())]
    unplaced = [key for key in keys if key.rpartition(".")[0] not in modules]
    if not unplaced:
        return report
    for name in set(model.peft_config) - earlier:
        model.delete_adapter(name)
    raise CheckpointError(
        f"the adapter has {min(unplaced)}, for which {type(_base_model(model)).__name__} has no place"
    )


def _is_qx(model: nn.Module) -> bool:
    return getattr(model, "quantization_method", None) == "qx"


def _has_split_experts(model: nn.Module) -> bool:
    return _is_qx(model) and any(isinstance(module, SplitExperts) for module in model.modules())


def _conversions(original: Callable[..., list[Any]], model: nn.Module, *args: Any, **kwargs: Any) -> list[Any]:
    """With the converters that stack experts, their adapters would be stacked too, and then dropped as unexpected."""
    conversions = original(model, *args, **kwargs)
    if not _has_split_experts(model):
        return conversions
    return [item for item in conversions if not (isinstance(item, WeightConverter) and "*" in item.source_patterns[0])]


def _convert_config(original: Callable[..., None], peft_config: Any, model: nn.Module, conversions: Any) -> None:
    original(peft_config, model, conversions)
    if not _is_qx(model):
        return
    parallel.refuse_if_sharded(model, "adapters")
    if getattr(peft_config, "target_parameters", None):
        expert_adapters.retarget(peft_config, model)
        for name, module in model.named_modules():  # PEFT can wrap only a real parameter; it does so for routers
            targeted = any(f".{name}.weight".endswith(f".{target}") for target in peft_config.target_parameters)
            if targeted and isinstance(module, PackedModule):
                module.unpack()


def _convert_tensors(
    original: Callable[..., Any], model: Any, peft_config: Any, adapter_state_dict: Any, adapter_name: str = "default"
) -> Any:
    if _has_split_experts(model):
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        adapter_state_dict = expert_adapters.unstack(adapter_state_dict, base)
    return original(model, peft_config, adapter_state_dict, adapter_name)


def _load_adapter(
    original: Callable[..., Any], model: Any, peft_model_id: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if _has_split_experts(model):
        from peft import load_peft_weights

        tensors = kwargs.get("adapter_state_dict")
        if tensors is None and peft_model_id is not None:
            given = kwargs | (kwargs.get("adapter_kwargs") or {})
            tensors = load_peft_weights(str(peft_model_id), device="cpu", **file_options(given))
        kwargs["adapter_state_dict"] = tensors and expert_adapters.unstack(tensors, model)
    return original(model, peft_model_id, *args, **kwargs)


def _tensors_to_save(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """PEFT learns of added tokens from the base's config.json, and a GGUF file has none."""
    base = _base_model(model)
    if _is_qx(base) and len(args) < 4 and kwargs.get("save_embedding_layers", "auto") == "auto" and _is_resized(base):
        kwargs["save_embedding_layers"] = True
    return original(model, *args, **kwargs)


def _base_model(model: nn.Module) -> Any:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def _is_resized(model: Any) -> bool:
    """Whether the embedding or the head has another number of tokens than its checkpoint."""
    try:
        origins, ends = model.hf_quantizer.origins, (model.get_input_embeddings(), model.get_output_embeddings())
    except NotImplementedError:  # it takes no tokens
        return False
    for name, module in model.named_modules():
        pieces = module in ends and (origins.packed.get(name) or origins.dense.get(f"{name}.weight"))
        stored = sum(piece.stop - piece.start for piece in pieces or ())
        if stored and stored != module.weight.shape[0]:
            return True
    return False


def _embedding_to_save(original: Callable[..., Any], model: nn.Module, layer: nn.Module, *args: Any) -> Any:
    """PEFT saves a targeted embedding in case it was resized. A packed one was not, and only qx could read it."""
    return None if isinstance(getattr(layer, "base_layer", layer), PackedModule) else original(model, layer, *args)


def _unpack_trained_copy(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """`modules_to_save` trains a whole copy of a module, which must then be dense."""
    original(wrapper, *args, **kwargs)
    for module in wrapper.modules_to_save.modules():
        if isinstance(module, PackedModule):
            module.unpack()


def _find_tied(original: Callable[..., list[str]], model: Any) -> list[str]:
    """PEFT looks for tied parameters called `weight`, and would train a packed embedding apart from its head."""
    base = _base_model(model)
    if not (_is_qx(base) and isinstance(keys := base._tied_weights_keys, dict)):
        return original(model)
    base._tied_weights_keys = keys | {
        target.replace(".weight", ".packed"): source.replace(".weight", ".packed") for target, source in keys.items()
    }
    try:
        return original(model)
    finally:
        base._tied_weights_keys = keys


def _untie_before_merging(original: Callable[..., None], tuner: Any) -> None:
    """A delta for the head would otherwise land in a dense embedding that is tied to it, and the other way round."""
    original(tuner)
    model = tuner.model
    if not _is_qx(model):
        return
    refuse_if_offloaded(model, "merging")
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head is None or (embedding, head) == layers or head.weight.data_ptr() != embedding.weight.data_ptr():
        return
    if isinstance(head, PackedModule):
        head.tied_to = embedding.tied_to = ()
        head.packed = nn.Parameter(head.packed.data, requires_grad=False)  # the same bytes, and no longer one weight
    else:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    mark_untied(model)
    model.all_tied_weights_keys = {}


def _count_parameters(original: Callable[..., tuple[int, int]], model: nn.Module) -> tuple[int, int]:
    trainable, total = original(model)
    return trainable, total + uncounted_parameters(model)
