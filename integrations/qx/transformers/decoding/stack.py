"""A model's stack of decoder layers: which calls are replayed, and when the queue runs."""

from __future__ import annotations

import inspect
import os
import threading
from collections import Counter
from collections.abc import Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.output_capturing import _active_collector

from quant_methods.kernels.cpu.layers import FEW_QUERIES
from quant_methods.kernels.cpu.replay.program import Queue
from quant_methods.kernels.cpu.replay.steps import NotRecordable
from qx.transformers.batches import collector_paused
from qx.transformers.decoding import caches
from qx.transformers.decoding.arguments import flatten, settled
from qx.transformers.decoding.experts import Experts
from qx.transformers.decoding.guards import CodeGuard, LayerGuard, asks_for_inner_outputs, logger
from qx.transformers.decoding.recording import Mismatch, Recorder, Recording
from qx.transformers.experts import SplitExperts
from qx.transformers.modules import Assignments
from qx.transformers.shortcuts.base import HALVES, Shortcut

IS_ENABLED = os.environ.get("QX_REPLAY", "1").lower() not in ("0", "false", "no", "off")
CACHE_NAMES = {"cache", "past_key_values", "cache_params"}
MOST_ROWS = 64  # with more, Python's share of a step is nothing
RARE = 3  # steps of several tokens, as speculation takes, are recorded once their length has come up more often
MOST_TRIES = 8  # to record a layer, for each prompt
MOST_RECORDINGS = 12  # of a layer, for different batch sizes, lengths and masks


class _Current(threading.local):
    replay: Replay | None = None


_current = _Current()


class LayerState:
    def __init__(self, layer: nn.Module, tries: int = 0) -> None:
        self.guard = LayerGuard(layer)
        self.recordings: dict[Hashable, Recording | None] = {}  # None where the layer cannot be recorded
        self.tries = tries
        self.last_step = -1


class Replay:
    """The recordings of one stack. Whatever they depend on is looked at again before each token."""

    def __init__(self, owner: nn.Module, layers: list[nn.Module]) -> None:
        self.layers = layers
        self.states = {layer: LayerState(layer) for layer in layers}
        self.code = CodeGuard(owner, [state.guard for state in self.states.values()])
        self.assignments = Assignments.count
        self.hook_count = -1
        self.has_hooks = False
        self.queue = Queue()
        self.cache: Any = None
        self.tokens = 1  # in each row of this step
        self.step = 0

    def refresh(self, owner: nn.Module, is_new_prompt: bool) -> None:
        checks_experts = is_new_prompt or self.assignments != Assignments.count
        self.assignments = Assignments.count
        changed = [
            layer
            for layer, state in self.states.items()
            if not state.guard.watch.is_unchanged() or (checks_experts and not state.guard.experts_watch.is_unchanged())
        ]
        if not self.code.watch.is_unchanged():
            changed = self.layers
        for layer in changed:
            self.states[layer] = LayerState(layer, self.states[layer].tries)
        if changed:
            self.code = CodeGuard(owner, [state.guard for state in self.states.values()])
        if is_new_prompt:
            for state in self.states.values():
                state.tries = 0
        # torch numbers every hook that is ever registered.
        if changed or self.hook_count != RemovableHandle.next_id or (self.has_hooks and is_new_prompt):
            self.hook_count = RemovableHandle.next_id
            self.has_hooks = any(state.guard.has_hooks() for state in self.states.values())

    def call(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self.states.get(layer)
        # A program is bound to one call at a time, and a model may go through a layer twice.
        if state is None or state.last_step == self.step or _active_collector.get():
            return self._run_own_code(layer, args, kwargs)
        state.last_step = self.step
        tensors = [self.queue.scratch]
        try:
            key = self.tokens, flatten(args, tensors), flatten(kwargs, tensors), tensors[1].shape, tensors[1].dtype
        except (NotRecordable, IndexError):
            return self._run_own_code(layer, args, kwargs)
        recording = state.recordings.get(key)
        if recording is not None and recording.bind(tensors, self.cache, kwargs):
            self.queue.add(recording.program, tensors)
            return settled(recording.result) if layer is self.layers[-1] else recording.result
        is_hopeless = recording is None and key in state.recordings
        if is_hopeless or state.tries >= MOST_TRIES or tensors[1].dtype not in HALVES or not tensors[1].is_cpu:
            return self._run_own_code(layer, args, kwargs)
        with collector_paused():
            return self._record(layer, state, key, args, kwargs)

    def _run_own_code(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.queue.run()
        return type(layer).forward(layer, *settled(args), **_settled_options(kwargs))

    def _record(
        self, layer: nn.Module, state: LayerState, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.queue.run()
        state.tries += 1
        if len(state.recordings) >= MOST_RECORDINGS:
            del state.recordings[next(iter(state.recordings))]
        recorder = Recorder(settled(args), _settled_options(kwargs), state.guard.tensors, self.cache, self.tokens)
        result = recorder.run(partial(type(layer).forward, layer))
        try:
            state.recordings[key] = recorder.finish(self.queue)
        except NotRecordable as error:
            logger.debug("layer %d is not replayed: %s", self.layers.index(layer), error)
            if not isinstance(error, Mismatch):
                state.recordings[key] = None
        return result


def _settled_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A dictionary among them stays the same object, as the layer may write to it."""
    return {name: value if isinstance(value, dict) else settled(value) for name, value in kwargs.items()}


class Layer(Shortcut):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        replay = None if is_compiling() else _current.replay
        if replay is None:
            return type(module).forward(module, *args, **kwargs)
        return replay.call(module, args, kwargs)


class Stack(Shortcut):
    """The `forward` of the module that goes through the layers."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.replay: Replay | None = None
        self.steps_seen: Counter[int] = Counter()  # by their tokens in a row
        self.lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self.module()
        # A second thread runs the model's own code meanwhile.
        if is_compiling() or not self.lock.acquire(blocking=False):
            return type(owner).forward(owner, *args, **kwargs)
        outer = _current.replay
        try:
            _current.replay = self._replay_for(owner, args, kwargs)
            return type(owner).forward(owner, *args, **kwargs)
        finally:
            replay, _current.replay = _current.replay, outer
            try:
                if replay is not None:
                    replay.cache = None
                    replay.queue.run()
            finally:
                self.lock.release()

    def _replay_for(self, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay | None:
        past = next((value for value in kwargs.values() if isinstance(value, Cache)), None)
        tokens = _count_tokens(args, kwargs) if IS_ENABLED and not owner.training and caches.has_past(past) else 0
        self.steps_seen[tokens] += 1
        is_step = tokens == 1 or (tokens > 1 and self.steps_seen[tokens] > RARE)
        layers = layers_of(owner)
        if self.replay is not None and self.replay.layers != layers:
            self.replay = None
        if self.replay is None and is_step and layers and getattr(owner, "dtype", None) in HALVES:
            with collector_paused():
                self.replay = Replay(owner, layers)
        if self.replay is None:
            return None
        self.replay.refresh(owner, is_new_prompt=not is_step)
        if not is_step or self.replay.has_hooks or self.replay.code.obstacle:
            return None
        self.replay.cache = past
        self.replay.tokens = tokens
        self.replay.step += 1
        return self.replay


def _count_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """In each row. 0 unless it is plain inference on a CPU, on a few tokens, that wants only the last hidden states."""
    x = args[0] if args else kwargs.get("input_ids")
    x = kwargs.get("inputs_embeds") if x is None else x
    if type(x) is not Tensor or not x.is_cpu or x.ndim < 2:
        return 0
    batch, tokens = x.shape[:2]
    if tokens > FEW_QUERIES or not 0 < batch * tokens <= MOST_ROWS or asks_for_inner_outputs(kwargs):
        return 0
    is_watched = _len_torch_dispatch_stack() or _len_torch_function_stack() or torch.jit.is_tracing()
    return 0 if is_watched or is_grad_enabled() or torch.is_autocast_enabled("cpu") else tokens


def layers_of(module: nn.Module) -> list[Any]:
    """A list with a user's wrapper in it does not count: that might keep a tensor which the next token overwrites."""
    lists = [child._modules.values() for child in module._modules.values() if type(child) is nn.ModuleList]
    stacks = [each for each in lists if all(isinstance(layer, GradientCheckpointingLayer) for layer in each)]
    return [layer for stack in stacks for layer in stack]


@cache
def _takes_a_cache(kind: Any) -> bool:
    return not CACHE_NAMES.isdisjoint(inspect.signature(kind.forward).parameters)


def add_replay(module: Any) -> None:
    """Called for each module of a model."""
    if type(module).forward is SplitExperts.forward:
        Experts(module).install()
    layers = layers_of(module)
    if layers and _takes_a_cache(module.__class__):
        Stack(module).install()
        for layer in layers:
            Layer(layer).install()
