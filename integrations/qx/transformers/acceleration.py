"""Gives a loaded model its shortcuts and its replayed decoding, and takes them away again."""

from __future__ import annotations

from typing import Any

from qx.transformers.decoding.stack import add_replay
from qx.transformers.shortcuts import attention, blocks, functions
from qx.transformers.shortcuts.base import HALVES, Shortcut, Verdicts


def add_shortcuts(model: Any) -> None:
    verdicts: Verdicts = {}
    is_half = model.dtype in HALVES
    for module in model.modules():
        shortcut = blocks.attach(module, verdicts)
        if shortcut is not None and is_half:
            shortcut.verdict(module)  # a compiled model could not run the trial later
        attention.attach(module)
        functions.attach(module)
        add_replay(module)


def remove_shortcuts(model: Any) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), Shortcut):
            del module.forward
        attention.detach(module)
        functions.detach(module)
