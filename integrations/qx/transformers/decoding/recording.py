"""One decoder layer on one step: recording it, checking the recording, and binding it to a later step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from quant_methods.kernels.cpu.replay.program import SCRATCH, Program, Queue
from quant_methods.kernels.cpu.replay.steps import NotRecordable
from quant_methods.kernels.cpu.replay.tracing import Trace
from quant_methods.kernels.cpu.watch import Watch
from qx.transformers.decoding import caches
from qx.transformers.decoding.arguments import flatten, pending

TOLERANCE = 0.04  # of what the layer adds to its input. A flipped rounding moves it by up to a third of this.
LENGTHS = ("get_seq_length", "get_mask_sizes")


class Mismatch(NotRecordable):
    """The recording gave another result. Another token may do better, if two experts were level."""


class Recording:
    program: Program
    result: Any  # pending tensors, arranged as the layer gives them

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens  # in each row
        # What fills the slots after the arguments: a state, or the keys and the values of a layer of the cache.
        self.sources: list[caches.StatePlace | int] = []
        # Gemma's layers leave their keys and values in an argument: its name, the key, and their slots.
        self.shared: list[tuple[str, Any, list[int]]] = []

    def bind(self, tensors: list[Any], cache: Any, kwargs: dict[str, Any]) -> bool:
        """If the token fits, leaves the cache and the arguments as the layer will have once the program has run."""
        appended = []
        for source in self.sources:
            if type(source) is not int:
                tensors.append(source.find(cache))  # type: ignore[union-attr]
                continue
            layer = cache.layers[source]
            if not caches.can_append(layer):
                return False
            tensors += caches.extended(layer.keys, self.tokens), caches.extended(layer.values, self.tokens)
            appended.append((layer, *tensors[-2:]))
        if not self.program.bind(tensors):
            return False
        for layer, keys, values in appended:
            caches.store(layer, keys, values, self.tokens)
        for name, key, slots in self.shared:
            kwargs[name][key] = tuple([tensors[slot] for slot in slots])
        return True


class Recorder:
    """Runs a layer's own code once, and makes a recording of it on the side."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], parameters: list[Tensor], cache: Any, tokens: int
    ) -> None:
        self.args, self.kwargs, self.cache, self.tokens = args, kwargs, cache, tokens
        self.arguments: list[Tensor] = []
        flatten((args, kwargs), self.arguments)
        self.mappings = {name: dict(value) for name, value in kwargs.items() if isinstance(value, Mapping)}
        self.states = dict(caches.states_of(cache))
        self.trace = Trace(self.arguments, parameters, self.states.values())
        self.appended: dict[int, int] = {}  # the cache's layer, by the slot of its keys
        self.result: Any = None

    def run(self, forward: Callable[..., Any]) -> Any:
        recurrent = [vars(layer) for layer in self.cache.layers if type(layer) in caches.RECURRENT]
        bookkeeping = Watch([value for each in recurrent for value in each.values() if isinstance(value, dict)])
        with self._watching_cache(), self.trace.watching():
            self.result = forward(*self.args, **self.kwargs)
        replaced = any(place.find(self.cache) is not state for place, state in self.states.items())
        if replaced or not bookkeeping.is_unchanged():
            self.trace.give_up("it replaces a state in the cache")
        return self.result

    @contextmanager
    def _watching_cache(self) -> Iterator[None]:
        stand_ins = {"update": self._update} | {name: self._refusing(getattr(self.cache, name)) for name in LENGTHS}
        vars(self.cache).update(stand_ins)
        try:
            yield
        finally:
            for name in stand_ins:
                del vars(self.cache)[name]

    def _refusing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.trace.give_up("it asks for the length of the cache")
            return method(*args, **kwargs)

        return call

    def _update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        with self.trace.paused():
            layers = self.cache.layers
            is_plain = layer_idx < len(layers) and caches.can_append(layers[layer_idx])
            all_keys, all_values = type(self.cache).update(self.cache, keys, values, layer_idx, *args, **kwargs)
            is_plain = is_plain and keys.shape[2] == values.shape[2] == self.tokens
            is_plain = is_plain and (keys.dtype, values.dtype) == (all_keys.dtype, all_values.dtype)
            if not is_plain or layer_idx in self.appended.values():
                self.trace.give_up("its cache cannot be appended to in place")
            else:
                self.appended[self.trace.append(all_keys, keys)] = layer_idx
                self.trace.append(all_values, values)
        return all_keys, all_values

    def finish(self, queue: Queue) -> Recording:
        """Raises NotRecordable. Either way the cache stays as the layer's own code left it."""
        results: list[Tensor] = []
        structure = flatten(self.result, results)
        is_flat = type(self.result) is tuple and all(item in (Tensor, None) for item in structure)  # type: ignore[attr-defined]
        if structure is not Tensor and not is_flat:
            raise NotRecordable("it gives more than tensors")
        recording = Recording(self.tokens)
        recording.program, outputs = self.trace.finish(results)
        places = {id(state): place for place, state in self.states.items()}
        for slot, tensor in enumerate(self.trace.inputs):
            if slot in self.appended:
                recording.sources.append(self.appended[slot])
            elif slot in self.trace.states_before:
                recording.sources.append(places[id(tensor)])
        recording.shared = list(self._shared())
        self._check(recording.program, queue, outputs, results)
        waiting = iter([pending(output, queue) for output in outputs])
        recording.result = tuple(item and next(waiting) for item in structure) if is_flat else next(waiting)  # type: ignore[attr-defined]
        return recording

    def _shared(self) -> Iterator[tuple[str, Any, list[int]]]:
        slots = {id(tensor): slot for slot, tensor in enumerate(self.trace.inputs)}
        for name, before in self.mappings.items():
            after = self.kwargs[name]
            if before.keys() - after.keys():
                raise NotRecordable(f"it takes something out of {name}")
            for key, value in after.items():
                if key in before and value is before[key]:
                    continue
                if type(value) is not tuple or not all(id(item) in self.trace.growing for item in value):
                    raise NotRecordable(f"it leaves something in {name}")
                yield name, key, [slots[id(item)] for item in value]

    def _check(self, program: Program, queue: Queue, outputs: list[Tensor], results: list[Tensor]) -> None:
        """Runs the program from the states as they were, on memory that is spoilt wherever it should write."""
        queue.make_room(program)
        tensors = list(self.trace.inputs)
        tensors[SCRATCH] = queue.scratch.fill_(0xFF)
        written = [tensors[slot + offset][:, :, -self.tokens :] for slot in self.appended for offset in (0, 1)]
        wanted = [position.clone() for position in written]
        for position in written:
            position.fill_(torch.nan)
        states = [(before, tensors[slot]) for slot, before in self.trace.states_before.items()]
        for slot, before in self.trace.states_before.items():
            tensors[slot] = before
        try:
            if not program.bind(tensors):
                raise NotRecordable("its inputs have gaps that the kernels do not take")
            queue.add(program, tensors)
            queue.run()
            pairs = [*zip(written, wanted, strict=True), *states]
            agrees = all(_is_close(found, right, right) for found, right in pairs)
        finally:
            for position, values in zip(written, wanted, strict=True):
                position.copy_(values)
        for found, right in zip(outputs, results, strict=True):
            is_residual = right.shape == self.arguments[0].shape
            agrees = agrees and _is_close(found, right, right - self.arguments[0] if is_residual else right)
        if not agrees:
            raise Mismatch("its recording gives another result")


def _is_close(found: Tensor, wanted: Tensor, change: Tensor) -> bool:
    if not wanted.is_floating_point():
        return torch.equal(found, wanted)
    error, size, step = (
        torch.linalg.vector_norm(each, dtype=torch.float32) for each in (found - wanted, wanted, change)
    )
    return bool(error <= TOLERANCE * step + torch.finfo(wanted.dtype).eps / 2 * size)
