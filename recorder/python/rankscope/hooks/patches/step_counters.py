"""Numbers a resumed job's steps as its framework does."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ... import _process
from ..._imports import when_imported
from ..._interface import StepCounter
from ...frameworks import all_frameworks
from .. import lifetime
from .patcher import Patcher, omit


def patch(_: Patcher) -> None:
    for counter in all_frameworks().step_counters:
        when_imported(counter.module, functools.partial(_apply, counter))


def _apply(counter: StepCounter, module: ModuleType) -> None:
    owner = getattr(module, counter.owner, None)
    if not hasattr(owner, counter.method):
        omit("the step at which the job resumed", f"there is no {counter.owner}.{counter.method}")
        return
    with Patcher() as patcher:
        patcher.replace(owner, counter.method, _counting(counter, getattr(owner, counter.method)))


def _counting(counter: StepCounter, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _rankscope_call(*args: Any, **kwargs: Any) -> Any:
        lifetime.start()
        if (session := _process.session) is not None:
            session.run(lambda: session.steps.resume_at(counter.steps_done(*args, **kwargs)))
        return original(*args, **kwargs)

    return _rankscope_call
