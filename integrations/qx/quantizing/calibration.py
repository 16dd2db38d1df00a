"""Runs calibration rows through a model block by block, and gathers the Hessian of each layer's inputs.

A block's arguments come from the model's own `forward`, so masks, positions and whatever lies between blocks are its
own. That is run again for each block and batch, with the blocks before answering from their recorded results.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache, PreTrainedModel

from quant_methods.errors import CheckpointError
from quant_methods.quantize.hessian import Hessian
from qx.quantizing.skeleton import Layers, Skeleton, matrix

BATCH_TOKENS = 1024
TRIAL_TOKENS = 64

Arguments = dict[int | str, Any]  # by position or by keyword
# A block's output, and what it put into its dicts and lists, such as the keys and values that later blocks share.
Result = tuple[Any, Arguments]


class _Reached(Exception):
    pass


@dataclass
class Call:
    """A module's `forward` with the arguments for each batch. The first batch is one row."""

    forward: Callable[..., Any]
    batches: list[Arguments]

    def results(self) -> Iterator[Result]:
        return (_run(self.forward, arguments) for arguments in self.batches)

    def probe(self) -> list[Tensor]:
        """All that the block passes on for one row, the hidden states first."""
        return _floats(_run(self.forward, self.batches[0]))


def _apply(forward: Callable[..., Any], arguments: Arguments) -> Any:
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return forward(*(value for key, value in arguments.items() if key not in keywords), **keywords)


def _run(forward: Callable[..., Any], arguments: Arguments) -> Result:
    """Leaves the arguments as they were."""
    own = {key: _copied(value) for key, value in arguments.items()}
    output = _apply(forward, own)
    changes: Arguments = {}
    for key, value in own.items():
        if isinstance(value, MutableMapping):
            changes[key] = {name: entry for name, entry in value.items() if arguments[key].get(name) is not entry}
        elif isinstance(value, list) and list(map(id, value)) != list(map(id, arguments[key])):
            changes[key] = value
    return output, changes


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, Cache):  # which some models make unasked
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, MutableMapping | list) else value


def _answer(result: Result, arguments: Arguments) -> Any:
    """Do as the block did."""
    output, changes = result
    for key, change in changes.items():
        if isinstance(change, list):
            arguments[key][:] = change
        else:
            arguments[key].update(change)
    return output


def _floats(tree: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Mapping):  # of a class that torch does not look into
            found += _floats(dict(leaf))
        elif isinstance(leaf, Tensor) and leaf.is_floating_point():
            found.append(leaf)
    return found


def _mapped(result: Result, function: Callable[[Tensor], Tensor]) -> Result:
    return tree_map_only(Tensor, lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, result)


class Walk:
    """`visits` has the blocks, and then the head, in the order in which the model runs them on text.

    `results` has those of each finished visit, for each batch. The ones that no later block reads are only shapes.
    """

    def __init__(self, skeleton: Skeleton, rows: Tensor) -> None:
        self._skeleton, self._rows = skeleton, rows.to(skeleton.device)
        self._forwards = {module: module.forward for module in (*skeleton.blocks, *filter(None, [skeleton.head]))}
        self._on_visit: Callable[[nn.Module, Arguments], Any]
        self.visits: list[nn.Module] = []
        self.results: list[list[Result]] = []
        self._last_readers: list[int] = []

    @contextmanager
    def started(self) -> Iterator[None]:
        """Holds what lies outside the blocks. Of a tower, that is only what text runs through."""
        skeleton = self._skeleton
        inner = {module for root in self._forwards for module in root.modules()}
        towers = {module for module in skeleton.model.modules() if skeleton.is_in_tower(module)} - inner
        for part in (module for module in skeleton.model.modules() if isinstance(module, PreTrainedModel)):
            # A model's `device` is that of its first parameter.
            towers.discard(next((module for module in part.modules() if list(module.parameters(recurse=False))), part))
        with ExitStack() as stack:

            def fill(module: nn.Module, _: Any) -> None:
                if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
                    stack.enter_context(skeleton.filled(module, skip=lambda other: other is not module))

            stack.enter_context(skeleton.filled(skeleton.model, skip=(inner | towers).__contains__))
            for module in towers:
                stack.callback(module.register_forward_pre_hook(fill).remove)
            for module in self._forwards:
                module.forward = partial(self._intercept, module)
                stack.callback(delattr, module, "forward")
            try:
                self._try_out(self._rows[:1, :TRIAL_TOKENS])
            except (CheckpointError, OSError, MemoryError):
                raise
            except Exception as error:  # of any kind, from the model's own code
                name = type(skeleton.model).__name__
                raise CheckpointError(
                    f"{name} does not run on text alone, so only the method rtn applies: {error}"
                ) from error
            yield

    def call(self, position: int) -> Call:
        step = max(1, BATCH_TOKENS // self._rows.shape[1])
        batches = [self._rows[:1], *(self._rows[start : start + step] for start in range(1, len(self._rows), step))]
        arguments = []
        for index, batch in enumerate(batches):
            earlier = [results[index] for results in self.results]
            arguments.append(self._replay(batch, earlier, position)[-1])
            for results, last_reader in zip(self.results, self._last_readers, strict=False):
                if last_reader == position:
                    results[index] = _mapped(results[index], lambda tensor: tensor.to("meta"))
        return Call(self._forwards[self.visits[position]], arguments)

    def run(self, ids: Tensor, around: Callable[[nn.Module, Callable[[], Any]], Any]) -> None:
        """Runs the whole model, with `around(module, its call)` in place of each block and of the head."""

        def visit(module: nn.Module, arguments: Arguments) -> Any:
            return around(module, partial(_apply, self._forwards[module], arguments))

        self._run_model(ids.to(self._rows.device), visit)

    def _try_out(self, ids: Tensor) -> None:
        """Finds the order of the blocks, and the last that a NaN in each one's result would reach."""
        results: list[Result] = []

        def run(module: nn.Module, arguments: Arguments) -> Any:
            self.visits.append(module)
            if module is self._skeleton.head:
                raise _Reached
            with self._skeleton.filled(module):
                results.append(_run(self._forwards[module], arguments))
            return _answer(_mapped(results[-1], Tensor.clone), arguments)

        self._run_model(ids, run)
        for position, result in enumerate(results):
            spoiled = [
                *results[:position],
                _mapped(result, lambda tensor: tensor * torch.nan),
                *results[position + 1 :],
            ]
            calls = self._replay(ids, spoiled, len(self.visits) - 1)
            readers = (index for index, call in enumerate(calls) if any(t.isnan().any() for t in _floats(call)))
            self._last_readers.append(max(position + 1, *readers, 0))

    def _replay(self, ids: Tensor, results: list[Result], last: int) -> list[Arguments]:
        """The arguments of the visits up to `last`."""
        calls: list[Arguments] = []

        def restored(tensor: Tensor) -> Tensor:
            return torch.empty_like(tensor, device=ids.device) if tensor.is_meta else tensor.clone()

        def answer(module: nn.Module, arguments: Arguments) -> Any:
            if module is not self.visits[len(calls)]:
                raise _Reached
            calls.append(
                {key: value if isinstance(value, Tensor) else _copied(value) for key, value in arguments.items()}
            )
            if len(calls) > last:
                raise _Reached
            return _answer(_mapped(results[len(calls) - 1], restored), arguments)

        if self.visits:
            self._run_model(ids, answer)
        if len(calls) <= last:
            name = type(self._skeleton.model).__name__
            raise CheckpointError(
                f"the order of the blocks of {name} depends on the text, so only the method rtn applies"
            )
        return calls

    def _intercept(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_visit(module, dict([*enumerate(args), *kwargs.items()]))

    def _run_model(self, ids: Tensor, on_visit: Callable[[nn.Module, Arguments], Any]) -> None:
        model, self._on_visit = self._skeleton.model, on_visit
        inputs = {"input_ids": ids, "use_cache": False}
        if model.config.is_encoder_decoder:  # which repeats its input
            start = getattr(model.config, "decoder_start_token_id", None) or 0
            inputs["decoder_input_ids"] = nn.functional.pad(ids[:, :-1], (1, 0), value=start)
        with suppress(_Reached):
            model(**inputs)


@contextmanager
def watching(modules: Mapping[Any, nn.Module], watch: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """Calls `watch(key, first input, output)` after each call of one of the modules."""

    def hook(key: Any, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        watch(key, args[0] if args else None, output)

    with ExitStack() as hooks:
        for key, module in modules.items():
            hooks.callback(module.register_forward_hook(partial(hook, key)).remove)
        yield


def gather_hessians(layers: Layers, call: Call, kind: type[Hessian] = Hessian) -> dict[str, Hessian]:
    """Layers that read the same tensor share one. A layer that no token reached has none."""
    hessians: dict[str, Hessian] = {}
    last_input, last_name = None, ""

    def watch(name: str, x: Tensor, output: Tensor) -> None:
        nonlocal last_input, last_name
        if not x.numel():
            return
        if name not in hessians:
            hessians[name] = hessians[last_name] if x is last_input else kind(matrix(layers[name]).shape[1], x.device)
        if x is not last_input or hessians[name] is not hessians[last_name]:
            hessians[name].add(x)
        last_input, last_name = x, name

    with watching(layers, watch):
        for _ in call.results():
            pass
    for name, hessian in hessians.items():
        if not hessian.mean_magnitudes().square().isfinite().all():
            raise CheckpointError(f"the inputs of {name} are not finite on the calibration text")
    return {name: hessian for name, hessian in hessians.items() if hessian.mean_magnitudes().any()}


def input_hessian(call: Call) -> Hessian:
    """Of a layer that need not run."""
    inputs = [_floats(arguments)[0] for arguments in call.batches]
    hessian = Hessian(inputs[0].shape[-1], inputs[0].device)
    for x in inputs:
        hessian.add(x)
    return hessian
