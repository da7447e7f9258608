"""Keeps the recorder out of compiled and traced code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames = torch._C._dynamo.eval_frame
_MODES = torch._C._TorchDispatchModeKey


def never_compiled(function: _Function, nor_its_callees: bool = False) -> _Function:
    """torch.compile takes up any frame that starts below a graph break, unless it is marked."""
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = _frames._FrameAction
        callees = actions.SKIP if nor_its_callees else actions.DEFAULT
        strategy = _frames._FrameExecStrategy(actions.SKIP, callees)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        _frames.skip_code(function.__code__)
    return function


def is_tracing() -> bool:
    """Tensors are stand-ins, as under export, TorchScript's tracer, fx and torch.func."""
    return bool(
        torch._C._get_tracing_state() is not None
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_dispatch_mode(_MODES.FAKE) is not None
        or torch._C._get_dispatch_mode(_MODES.PROXY) is not None
    )
