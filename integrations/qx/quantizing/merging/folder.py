"""A GPTQ, AWQ or EXL3 checkpoint in which only the adapted modules are new."""

from __future__ import annotations

import copy
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.documents import read_json
from quant_methods.checkpoint.handover import check_side_documents
from quant_methods.checkpoint.settings import SIDE_FILES
from quant_methods.checkpoint.tensors import ITEM_SIZES, StoredTensor, transposed
from quant_methods.checkpoint.writing.side_files import copy_side_files
from quant_methods.checkpoint.writing.writer import CheckpointWriter
from quant_methods.dense import views
from quant_methods.dense.dequantizing import write_tensors
from quant_methods.errors import CheckpointError
from quant_methods.families.names import FUSED, common_name
from quant_methods.families.storage import is_conv1d
from quant_methods.formats import find_weights
from quant_methods.inspection.architecture import model_dtype, true_shape
from quant_methods.quantize.hessian import Hessian
from quant_methods.quantize.merging.packed import check_mergeable, merge_packed
from quant_methods.quantize.merging.survival import Survival, merge_floats
from quant_methods.quantize.merging.widening import Widener, bits_of
from qx.exporting import save_side_files
from qx.quantizing.gguf.layout import LINEAR
from qx.quantizing.merging.changes import Change, Load, Target, Tensors, differs, moments
from qx.quantizing.skeleton import Skeleton
from qx.quantizing.source import Source

ADVICE = {
    "awq": "AWQ has only 4 bits: `qx convert --format gptq` the base, and merge into that with `--wider 8`",
    **dict.fromkeys(("gptq", "exl3"), "`--wider 8` gives the adapted layers 8 bits"),
}


class FolderTarget(Target):
    """Changes go by the keys of the dense weights that they would be in the base."""

    def __init__(self, source: Source, base: Skeleton, out: Path, wider: int | None, writing: dict[str, Any]) -> None:
        check_side_documents(source.location)  # they are copied last
        self._source, self._out, self._writing = source, out, writing
        self._weights = {f"{name}.weight": weight for name, weight in find_weights(source.stored).items()}
        self._keys = {common_name(key): key for key in (*source.stored.tensors, *self._weights)}
        self._pairs: dict[str, tuple[StoredTensor, StoredTensor | None]] = {}  # merged, and as it was
        self.advice = ADVICE[source.stored.quantization["quant_method"]]

        skeleton = source.skeleton
        readers: dict[str, nn.Module | None] = {}
        layers = (layer for layer in skeleton.model.modules() if isinstance(layer, LINEAR))
        layer_of: dict[str, nn.Module] = {skeleton.key(layer): layer for layer in layers if skeleton.may_change(layer)}
        for key, merged in skeleton.tensors.items():
            before = base.tensors.get(key)
            if before is None or differs(merged, before, key):
                found = dict(self._as_stored(key, merged, before))
                self._pairs |= found
                readers |= dict.fromkeys(found, layer_of.get(key))

        packed = [self._weights[key] for key in self._pairs if key in self._weights]
        self._widener = Widener(source.stored, packed, wider)
        for weight in packed:
            if weight.name not in self._widener.schemes:
                check_mergeable(weight, self.advice)
        self.changes = [
            Change(key, math.prod(merged.shape), self._bits(key), [readers[key] if key in self._weights else None])
            for key, (merged, _) in self._pairs.items()
        ]

    def _as_stored(
        self, key: str, merged: StoredTensor, before: StoredTensor | None
    ) -> Iterator[tuple[str, tuple[StoredTensor, StoredTensor | None]]]:
        module, _, kind = key.rpartition(".")
        parent, _, leaf = module.rpartition(".")
        parts = [self._keys.get(common_name(f"{parent}.{part}.{kind}"), "") for part in FUSED.get(leaf, ())]
        stored = key if key in self._weights or key in self._source.stored.tensors else self._keys.get(common_name(key))
        if before is None:  # a head that is no longer tied
            yield key, (merged, None)
        elif stored in self._weights and merged.shape != before.shape:
            raise CheckpointError(f"the adapter resizes {key}, which is packed. `--bits` quantizes the model afresh")
        elif stored in self._weights and is_conv1d(module, self._source.stored.config):
            yield stored, (transposed(merged), transposed(before))
        elif stored:
            yield stored, (merged, before)
        elif parts and all(part in self._weights for part in parts):  # EXL3 stores a fused layer in parts
            start = 0
            for part in parts:
                rows = true_shape(self._weights[part], self._source.stored.config)[0]
                yield part, (views.narrowed(merged, start, rows), views.narrowed(before, start, rows))
                start += rows
        else:
            raise CheckpointError(
                f"the adapter changes {key}, which the base stores in another form. `--bits` quantizes the model afresh"
            )

    def _bits(self, key: str) -> float:
        if key not in self._weights:
            return 8 * ITEM_SIZES[self._dtype(key)]
        weight = self._weights[key]
        return self._widener.schemes[weight.name].bits if weight.name in self._widener.schemes else bits_of(weight)

    def _dtype(self, key: str) -> str:
        stored = self._source.stored
        return stored.tensors[key].dtype if key in stored.tensors else model_dtype(stored.config)

    def _writer(self, out: Path, job: Mapping[str, Any], **options: Any) -> CheckpointWriter:
        nbytes = sum(tensor.nbytes for tensor in self._source.stored.tensors.values())
        return CheckpointWriter(out, sources=self._source.files(), job=job, nbytes=nbytes, **options)

    @contextmanager
    def staged(self, job: Mapping[str, Any]) -> Iterator[Path]:
        with self._writer(self._out, job, **self._writing) as self._final:
            self._trial = self._final.work_folder / "whole"
            yield self._final.work_folder

    def merge(self, change: Change, seen: Sequence[Hessian | None]) -> tuple[Tensors, Survival]:
        key, (merged, before) = change.name, self._pairs[change.name]
        if before is None or before.shape != merged.shape:
            return {key: views.converted(merged, self._dtype(key), computed=True).read()}, Survival()
        base = before.read().float()
        update = merged.read().float() - base
        if key not in self._weights:
            held = self._source.stored.tensors[key].read()
            if held.dim() == 1:  # EXL3 pads a bias
                update = nn.functional.pad(update, (0, len(held) - len(update)))
            values, survival = merge_floats(held, update, held.dtype, key)
            return {key: values}, survival
        weight = self._weights[key]
        if weight.name in self._widener.schemes:
            return self._widener.merge(weight, base, update, seen[0])
        return merge_packed(weight, base, update, *moments(seen[0]))

    def assemble(self, load: Load) -> Path:
        source = self._source
        replaced = {name for key in self._pairs if key in self._weights for name in self._weights[key].tensors}
        kept = {key: t for key, t in source.stored.tensors.items() if key not in replaced and key not in self._pairs}
        with self._writer(self._trial, {}, force=True) as writer:
            for change in self.changes:
                writer.add({key: tensor for key, tensor in load(change.name).items() if key not in writer})
            write_tensors(kept, writer, lambda done, total: None)
            save_side_files(writer, source.stored, source.location, None, source.lora)
            copy_side_files(source.location, writer.side_folder, tuple(SIDE_FILES))
            config = self._config()
            self._widener.describe(config, writer)
            writer.commit(config)
        return self._trial

    def _config(self) -> dict[str, Any]:
        """The base's own, with what an adapted embedding or head changes."""
        config, merged = copy.deepcopy(self._source.stored.config), self._source.dense.config
        for section, new in (config, merged), (config.get("text_config") or {}, merged.get("text_config") or {}):
            section |= {key: new[key] for key in ("tie_word_embeddings", "vocab_size") if key in new}
        return config

    def publish(self) -> None:
        writer = self._final
        if not writer.is_finished:
            write_tensors(open_checkpoint(self._trial).tensors, writer, lambda done, total: None)
            shards = shutil.ignore_patterns("*.safetensors", "*.safetensors.index.json", "config.json")
            shutil.copytree(self._trial, writer.side_folder, ignore=shards, dirs_exist_ok=True)
            writer.commit(read_json(self._trial / "config.json"))
