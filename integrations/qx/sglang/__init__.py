"""The SGLang plugin: `sglang serve PATH --quantization qx`. `register` is an entry point that SGLang calls."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from qx import cpu_setup
from qx.seams import engine_seams
from qx.serving.support import NAME

__all__ = ["register"]

RESOLVE = "sglang.srt.server_args.ServerArgs.resolve_once"


@cache
def register() -> None:
    """SGLang runs this in every process, whether or not qx was asked for, so it only adds the flag's value."""
    with engine_seams("sglang"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType
        from sglang.srt.server_args import add_quantization_method_choices

        pkgutil.resolve_name(RESOLVE)  # the registry would only log that it is gone
        add_quantization_method_choices([NAME])
        HookRegistry.register(RESOLVE, _attach_if_asked, HookType.AROUND)
    if cpu_setup.is_switched_on():
        from qx.cpu_setup.sglang import install

        install()


def _attach_if_asked(resolve: Callable[[Any], None], arguments: Any) -> None:
    """Every process resolves its arguments before it builds anything."""
    if arguments.quantization == NAME:
        with engine_seams("sglang"):
            from qx.sglang.attach import attach, redirect

            attach()
            redirect(arguments)
    resolve(arguments)
