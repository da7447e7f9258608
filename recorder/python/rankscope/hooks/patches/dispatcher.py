"""Sees collectives and a few other operators in the dispatcher: in every thread, also from C++."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from ... import _process
from ... import _torch_private as private
from .. import lifetime
from ..collectives import SIGNATURES, Signature
from ..in_flight import Call
from ..session import Session
from . import dropout
from .patcher import Patcher

# Every call passes this key just before its device's kernel, and these operators have none there.
_BELOW = private.dispatch_keys_after(torch.DispatchKey.BackendSelect)
# Composite operators, and the methods of a session that are shown their arguments.
_OBSERVERS = {
    "scaled_dot_product_attention": "attention.on_sdpa",
    "cross_entropy_loss": "forward.checks.check_labels",
    "nll_loss_nd": "sample_losses.on_nll_loss",
}
# A library takes its kernels back when it is freed.
_libraries: list[torch.library.Library] = []


def patch(patcher: Patcher) -> None:
    def register(namespace: str, name: str, key: str, make: Callable[..., Any], *args: Any) -> None:
        kernel = make(attrgetter(f"{namespace}.{name}.default")(torch.ops), *args)
        _libraries.append(library := torch.library.Library(namespace, "IMPL"))
        patcher.callback(private.unregister_kernels, library)
        library.impl(name, private.never_compiled(kernel, True), key, with_keyset=True)

    for name, observer in _OBSERVERS.items():
        for device in ("CPU", "CUDA"):
            register("aten", name, f"Autograd{device}", _observed, device, attrgetter(observer))
    if not dist.is_available():
        return
    for name, signature in SIGNATURES.items():
        if hasattr(torch.ops.c10d, name):
            register("c10d", name, "BackendSelect", _collective, signature)
    register(private.FUNCTIONAL_COLLECTIVES, "wait_tensor", "BackendSelect", _wait_tensor)
    patcher.wrap(dist.Work, "wait", _wait)
    patcher.wrap(dist.ProcessGroup, private.START_COALESCING, _start_coalescing)
    patcher.wrap(dist.ProcessGroup, private.END_COALESCING, _end_coalescing)
    set_default_group = getattr(dist.distributed_c10d, private.SET_DEFAULT_GROUP)

    def set_and_start(group: object) -> None:
        """Others import `init_process_group` by name, but every call of it ends here."""
        set_default_group(group)
        lifetime.on_default_group()

    patcher.replace(dist.distributed_c10d, private.SET_DEFAULT_GROUP, set_and_start)


def _collective(overload: Any, signature: Signature) -> Callable[..., Any]:
    names = [argument.name for argument in private.schema_of(overload).arguments]

    def _rankscope_call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        session, begun = _process.session, None
        if session is not None:
            named = dict(zip(names, args, strict=False), **kwargs)
            begun = session.run(session.collectives.begin, signature, args, named)
        if session is None or begun is None:
            return overload.redispatch(keys & _BELOW, *args, **kwargs)
        try:
            result = overload.redispatch(keys & _BELOW, *args, **kwargs)
        except Exception as error:
            session.run(session.collectives.failed, begun, error)
            raise
        session.run(session.collectives.issued, begun, result)
        return result

    return _rankscope_call


def _start_coalescing(
    session: Session, start: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any
) -> None:
    start(group, *args, **kwargs)
    session.run(session.collectives.begin_batch, group)


def _end_coalescing(
    session: Session, end: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        work = end(group, *args, **kwargs)
    except Exception as error:
        session.run(session.collectives.end_batch, group, None, error)
        raise
    session.run(session.collectives.end_batch, group, work)
    return work


@private.never_compiled
def _wait_for(session: Session, calls: Sequence[Call], wait: Callable[[], Any]) -> Any:
    for call in calls:
        call.awaited = True
    try:
        result = wait()
    except Exception as error:
        session.run(session.in_flight.waited, calls, error)
        raise
    session.run(session.in_flight.waited, calls)
    return result


def _wait(
    session: Session, wait: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any
) -> Any:
    calls = session.in_flight.with_work(work)
    return _wait_for(session, calls, functools.partial(wait, work, *args, **kwargs))


def _wait_tensor(overload: Any) -> Callable[..., Any]:
    def _rankscope_call(keys: Any, tensor: torch.Tensor) -> Any:
        wait = functools.partial(overload.redispatch, keys & _BELOW, tensor)
        if (session := _process.session) is None:
            return wait()
        result = _wait_for(session, session.run(session.in_flight.writing, tensor) or (), wait)
        session.run(session.read_written)
        return result

    return _rankscope_call


def _observed(overload: Any, device: str, observer_of: Callable[[Any], Any]) -> Callable[..., Any]:
    """Replacing the Python function instead would break the subclasses that look for it."""
    # The composite kernel that this one displaces also serves the device's own key.
    composite = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
    names = [argument.name for argument in private.schema_of(overload).arguments]
    rate = names.index("dropout_p") if "dropout_p" in names else len(names)

    def _rankscope_call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > rate and dropout.is_asked_for():
            args = (*args[:rate], 0.0, *args[rate + 1 :])
        if (session := _process.session) is not None and session.is_eager(or_compiled=True):
            session.run(observer_of(session), args, kwargs)
        return overload.redispatch(composite, *args, **kwargs)

    return _rankscope_call
