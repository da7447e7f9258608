"""Kernels that let the recorder see a few operators, in every thread and from C++ callers too."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from .. import _process
from .collectives import OPERATORS, Operator
from .compiler import is_tracing, never_compiled

_Key = torch._C.DispatchKey
# Every call passes this key just before its device's kernel, and these operators have none there.
_BELOW = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
# Composite operators, and the methods of a session that are shown their arguments.
_OBSERVERS = {
    "scaled_dot_product_attention": "attention.on_sdpa",
    "cross_entropy_loss": "forward.checks.check_labels",
}
# A library takes its kernels back when it is freed.
_libraries: list[Any] = []


def _library(namespace: str) -> Any:
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def register() -> None:
    aten = _library("aten")
    for name, observer in _OBSERVERS.items():
        kernel = _observed(getattr(torch.ops.aten, name).default, attrgetter(observer))
        for key in ("AutogradCPU", "AutogradCUDA"):
            aten.impl(name, kernel, key)
    if not torch.distributed.is_available():
        return
    c10d = _library("c10d")
    for name, operator in OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            kernel = _collective(getattr(torch.ops.c10d, name).default, operator)
            c10d.impl(name, kernel, "BackendSelect", with_keyset=True)
    _library("_c10d_functional").impl(
        "wait_tensor", _wait_tensor, "BackendSelect", with_keyset=True
    )
    work = torch.distributed.Work
    work.unrecorded_wait, work.wait = work.wait, _wait


def _collective(overload: Any, operator: Operator) -> Callable[..., Any]:
    names = [argument.name for argument in overload._schema.arguments]

    def _rankscope_call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        session, begun = _process.session, None
        if session is not None:
            named = dict(zip(names, args, strict=False), **kwargs)
            begun = session.run(session.collectives.begin, operator, args, named)
        try:
            with torch._C.DisableTorchFunction():
                result = overload.redispatch(keys & _BELOW, *args, **kwargs)
        except Exception as error:
            if session is not None and begun is not None:
                session.run(session.collectives.failed, begun, error)
            raise
        if session is not None and begun is not None:
            session.run(session.collectives.issued, begun, result)
        return result

    return never_compiled(_rankscope_call, nor_its_callees=True)


def _wait(work: Any, *args: Any, **kwargs: Any) -> Any:
    session = _process.session
    try:
        result = work.unrecorded_wait(*args, **kwargs)
    except Exception as error:
        if session is not None:
            session.run(session.collectives.finish, id(work), error)
        raise
    if session is not None:
        session.run(session.collectives.finish, id(work))
    return result


def _wait_tensor(keys: Any, tensor: Any) -> Any:
    with torch._C.DisableTorchFunction():
        result = torch.ops._c10d_functional.wait_tensor.default.redispatch(keys & _BELOW, tensor)
    if (session := _process.session) is not None:
        session.run(session.collectives.delivered, tensor)
    return result


def _observed(overload: Any, observer_of: Callable[[Any], Any]) -> Callable[..., Any]:
    """Replacing the Python function instead would break the subclasses that look for it."""

    def _rankscope_call(*args: Any, **kwargs: Any) -> Any:
        if (session := _process.session) is not None and not is_tracing():
            session.run(observer_of(session), args, kwargs)
        with torch._C.DisableTorchFunction():
            return overload._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)

    return never_compiled(_rankscope_call, nor_its_callees=True)


for _kernel in (_wait, _wait_tensor):
    never_compiled(_kernel, nor_its_callees=True)
