"""Every function of another library that qx wraps, when it does so, and why no hook will do.

Each wrapper passes a call that is not about a qx model straight on. Both sides are named by strings, so that nothing
is imported before its time. One more patch is in torch: with its first `WeightView`, view.py registers a guard on
`tensor.data = view`.
"""

from __future__ import annotations

import sys
from fnmatch import fnmatch
from functools import cache, partial
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NamedTuple

from qx.seams import ImportWatcher, SeamError, engine_seams, wrap


class Patch(NamedTuple):
    wrapper: str  # `module:function`, in this package
    reason: str
    targets: tuple[str, ...]  # `module:function` or `module:Class.method`, where the class may be a pattern


def _patch(wrapper: str, reason: str, *targets: str) -> Patch:
    return Patch(wrapper, reason, targets)


# When qx.transformers is imported. Python looks up `from_pretrained` before it builds the QxConfig that is passed.
ON_IMPORT = (
    _patch(
        "routing:model_from_pretrained",
        "It hands a GPTQ, AWQ or GGUF checkpoint to another library, or refuses it, before it asks any quantizer.",
        "transformers:PreTrainedModel.from_pretrained",
    ),
    _patch(
        "routing:auto_from_pretrained",
        "It reads the config without the QxConfig. Most auto classes hold their own copy of the method.",
        "transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained",
        "transformers.models.auto.modeling_auto:AutoModel*.from_pretrained",
    ),
    _patch(
        "routing:find_adapter_config_file",
        "An auto class would go on to the base of an adapter that qx has already resolved.",
        "transformers.models.auto.auto_factory:find_adapter_config_file",
    ),
    _patch(
        "routing:get_config_dict",
        "transformers reads a GGUF's config itself, and gets some architectures wrong.",
        "transformers:PreTrainedConfig.get_config_dict",
    ),
    _patch(
        "routing:generation_from_pretrained",
        "A trainer or a server asks for it by the model's name, which may be a GGUF file's.",
        "transformers:GenerationConfig.from_pretrained",
    ),
    _patch(
        "routing:tokenizer_from_pretrained",
        "`pipeline` and the trainers ask for the tokenizer by the model's name.",
        "transformers.models.auto.tokenization_auto:AutoTokenizer.from_pretrained",
    ),
    _patch(
        "routing:processor_from_pretrained",
        "The same holds for the processor.",
        "transformers.models.auto.processing_auto:AutoProcessor.from_pretrained",
    ),
    _patch(
        "routing:cached_files",
        "`pipeline` looks for optional files, and fails on a name that is neither a folder nor a repository.",
        "transformers.utils.hub:cached_files",
    ),
)

# By `qx.enable()`.
ON_ENABLE = (
    _patch(
        "routing:quantization_from_dict",
        "lm-eval builds the config class of the checkpoint's method, which may be unknown or need another library.",
        "transformers.quantizers.auto:AutoQuantizationConfig.from_dict",
    ),
)

# When qx first loads a model. A method that is bound to the model instead would keep it alive after `del model`.
ON_LOAD = (
    _patch(
        "modules:num_parameters",
        "It would count a packed module's bytes.",
        "transformers.modeling_utils:ModuleUtilsMixin.num_parameters",
    ),
    _patch(
        "overwriting:save_pretrained",
        "It deletes the old shards first, and qx still reads from them as it saves.",
        "transformers:PreTrainedModel.save_pretrained",
    ),
    _patch(
        "overwriting:dequantize",
        "It removes every sign that a later save must clear the folder's quantization config.",
        "transformers:PreTrainedModel.dequantize",
    ),
    _patch(
        "adapter_loading:model_load_adapter",
        "It takes no llama.cpp LoRA, and only warns of tensors that it drops.",
        "transformers.integrations.peft:PeftAdapterMixin.load_adapter",
    ),
    _patch(
        "adapter_loading:load_tensors",
        "`load_adapter` passes over DoRA's magnitudes and the whole weight of a packed module.",
        "transformers.modeling_utils:convert_and_load_state_dict_in_model",
    ),
    _patch(
        "adapters:conversion_mapping",
        "It would stack the adapters of experts that are modules of their own.",
        "transformers.integrations.peft:get_model_conversion_mapping",
    ),
)

# At the same time, if PEFT is installed.
PEFT = (
    _patch(
        "adapter_loading:peft_from_pretrained",
        "It takes no llama.cpp LoRA, and no name with a tag.",
        "peft:PeftModel.from_pretrained",
    ),
    _patch(
        "adapter_loading:peft_load_adapter",
        "The same, and it only warns of tensors that it drops.",
        "peft:PeftModel.load_adapter",
    ),
    _patch(
        "adapters:conversion_mapping",
        "It would stack the adapters of experts that are modules of their own.",
        "peft.utils.transformers_weight_conversion:get_model_conversion_mapping",
    ),
    _patch(
        "adapters:convert_config",
        "It targets stacked experts and routers as parameters, which a packed model lacks.",
        "peft.utils.transformers_weight_conversion:convert_peft_config_for_transformers",
    ),
    _patch(
        "adapters:convert_tensors",
        "An adapter that was made on stacked experts must be split.",
        "peft.utils.transformers_weight_conversion:convert_peft_adapter_state_dict_for_transformers",
    ),
    _patch(
        "adapters:embedding_to_save",
        "It would copy a packed embedding into the adapter, which only qx could then read.",
        "peft.utils.save_and_load:get_embedding_layer_name",
    ),
    _patch(
        "adapters:tensors_to_save",
        "It learns of added tokens from the base's config.json, and a GGUF file has none.",
        "peft:get_peft_model_state_dict",
        "peft.peft_model:get_peft_model_state_dict",
        "peft.utils:get_peft_model_state_dict",
        "peft.utils.save_and_load:get_peft_model_state_dict",
    ),
    _patch(
        "adapters:unpack_trained_copy",
        "`modules_to_save` trains a whole copy of a module, which must be dense.",
        "peft.utils.other:ModulesToSaveWrapper.update",
    ),
    _patch(
        "adapters:find_tied",
        "It looks for tied parameters called `weight`, and would train a packed embedding apart from its head.",
        "peft.utils.other:_get_module_names_tied_with_embedding",
        "peft.tuners.tuners_utils:_get_module_names_tied_with_embedding",
    ),
    _patch(
        "adapters:untie_before_merging",
        "The head's update would land in an embedding that is tied to it, and the other way round.",
        "peft.tuners.tuners_utils:BaseTuner._check_merge_allowed",
    ),
    _patch(
        "adapters:count_parameters",
        "It would count a packed module's bytes.",
        "peft:PeftModel.get_nb_trainable_parameters",
    ),
)

# When qx first loads a model with `tp_plan`.
TENSOR_PARALLEL = (
    _patch(
        "parallel:shard_param",
        "It would cut packed bytes as a matrix. transformers sizes the cache by these styles' names, so they stay.",
        "transformers.distributed.tensor_parallel:ColwiseParallel.shard_param",
        "transformers.distributed.tensor_parallel:RowwiseParallel.shard_param",
    ),
)

# On import, and whenever a QxConfig is made, if the program has imported PEFT.
AUTO_PEFT = (
    _patch(
        "routing:auto_peft_from_pretrained",
        "It reads the adapter's files unchecked, and passes the adapter's subfolder on to the base.",
        "peft.auto:_BaseAutoPeftModel.from_pretrained",
    ),
)

# Once the program has imported sentence-transformers, and has made a QxConfig or called `qx.enable()`.
SENTENCE_TRANSFORMERS = (
    _patch(
        "sentences:open_gguf",
        "It takes no file and no tag.",
        "sentence_transformers.base.model:BaseModel.__init__",
    ),
    _patch(
        "sentences:share_source",
        "It reads the config and the tokenizer without the model's arguments.",
        "sentence_transformers.base.modules:Transformer.__init__",
    ),
    _patch(
        "sentences:pool_as_the_file_says",
        "Without a modules.json it takes the mean, also for a model that was trained on its first token.",
        "sentence_transformers:SentenceTransformer._load_default_modules",
    ),
)


@cache
def install(patches: tuple[Patch, ...]) -> None:
    """Wrap all of their targets, once. If one is gone, none is wrapped."""
    library = patches[0].targets[0].replace(":", ".").partition(".")[0]
    with engine_seams(library):
        places = [(place, patch) for patch in patches for target in patch.targets for place in find_target(target)]
        wrappers = {patch: resolve_name(f"qx.transformers.{patch.wrapper}") for patch in patches}
    for (owner, name), patch in places:
        wrap(owner, name, wrappers[patch])


def find_target(target: str) -> list[tuple[Any, str]]:
    """The modules or classes that hold it, each with its name there."""
    module_name, _, path = target.partition(":")
    class_name, _, name = path.rpartition(".")
    module = import_module(module_name)
    if "*" in class_name:
        classes = [value for key, value in vars(module).items() if fnmatch(key, class_name)]
        return [(owner, name) for owner in classes if name in vars(owner)]
    owner = getattr(module, class_name) if class_name else module
    if not hasattr(owner, name):
        raise AttributeError(f"there is no {owner.__name__}.{name}")
    return [(owner, name)]


@cache
def install_for_models() -> None:
    """PEFT is imported here, as a program may import it only once it has a model."""
    install(ON_LOAD)
    try:
        tuner = import_module("peft.tuners.tuners_utils").BaseTuner
    except ImportError:  # then nothing can use it
        return
    try:
        install(PEFT)
    except SeamError as error:  # no reason to break PEFT for other models
        refuse = resolve_name("qx.transformers.adapters:refuse")
        wrap(tuner, "inject_adapter", partial(refuse, str(error)))


def install_for_auto_peft() -> None:
    if hasattr(sys.modules.get("peft"), "AutoPeftModel"):
        install(AUTO_PEFT)


def install_for_sentence_transformers() -> None:
    """Releases before 6 lack the method, and need the arguments in `config_kwargs` and `tokenizer_kwargs` too."""
    model_class = getattr(sys.modules.get("sentence_transformers"), "SentenceTransformer", None)
    if hasattr(model_class, "_load_default_modules"):
        install(SENTENCE_TRANSFORMERS)


# It watches only from the making of a QxConfig to the load that takes it. By that load it would be too late to patch.
sentence_watcher = ImportWatcher("sentence_transformers", install_for_sentence_transformers)
