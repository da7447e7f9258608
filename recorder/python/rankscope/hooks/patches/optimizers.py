"""Sees optimizers' steps, gradient clipping and loss scaling."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ... import _process
from ... import _torch_private as private
from ..._conventions import MetricNames
from ...layout import Phase
from .. import lifetime
from ..models import owner_of
from ..optimizers import parameters_of
from ..session import Session
from .patcher import Patcher


def patch(patcher: Patcher) -> None:
    patcher.callback(register_optimizer_step_pre_hook(private.never_compiled(_before)).remove)
    patcher.callback(register_optimizer_step_post_hook(private.never_compiled(_after)).remove)
    patcher.wrap(torch.nn.utils, "clip_grad_norm_", _clip)
    patcher.replace(torch.nn.utils.clip_grad, "clip_grad_norm_", torch.nn.utils.clip_grad_norm_)
    patcher.wrap(torch.amp.GradScaler, "scale", _scale)
    patcher.wrap(torch.amp.GradScaler, "step", _scaled_step)


def _begin(session: Session, optimizer: Optimizer, has_closure: bool) -> bool:
    # Compiled code may have hidden every module call.
    if not session.models.weights and (owner := owner_of(parameters_of(optimizer)[0])):
        session.forward.adopt(owner)
    outermost = session.steps.before_optimizer(optimizer)
    session.instruments.before_update(optimizer)
    if outermost and not has_closure:
        session.steps.before_update(optimizer)
    elif not outermost:
        session.weights.record_received(
            optimizer, getattr(optimizer, "grad_scale", None) is not None
        )
    return outermost


def _before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return None
    lifetime.start()
    session = _process.session
    if session is None:
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    outermost = session.run(_begin, session, optimizer, callable(closure))
    if not (outermost and callable(closure)):
        return None

    def evaluate() -> Any:
        session.run(session.steps.before_closure)
        loss = closure()
        session.run(session.steps.before_update, optimizer)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": evaluate}
    return (args[0], evaluate, *args[2:]), kwargs


def _after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    session = None if is_dynamo_compiling() else _process.session
    if session is not None:
        session.run(session.steps.after_optimizer, optimizer)
        session.switch_operators(False)


def _clip(
    session: Session, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any
) -> Any:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    session.run(session.weights.record_reduced, parameters)
    norm = clip(parameters, *args, **kwargs)
    norm_type = args[1] if len(args) > 1 else kwargs.get("norm_type", 2)
    session.run(session.weights.record_norm, norm, parameters, float(norm_type))
    session.run(_note_limit, session, args[0] if args else kwargs["max_norm"])
    return norm


def _note_limit(session: Session, limit: Any) -> None:
    session.writer.metric(session.at(Phase.NONE), MetricNames.MAX_GRAD_NORM, float(limit))


def _note_scale(session: Session, scaler: torch.amp.GradScaler) -> None:
    if not scaler.is_enabled() or not session.supports(private.LOSS_SCALE):
        return
    session.forward.passes.expect_backward()
    first, session.loss_scale = session.loss_scale is None, private.scale_of(scaler)
    if first and session.loss_scale is not None:
        session.read_metric(MetricNames.LOSS_SCALE, session.loss_scale)


def _scale(session: Session, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    scaled = scale(scaler, outputs)
    session.run(_note_scale, session, scaler)
    return scaled


def _scaled_step(
    session: Session, step: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any
) -> Any:
    updates = session.steps.updates
    result = step(scaler, *args, **kwargs)
    if scaler.is_enabled():
        session.run(session.steps.after_scaled_step, updates)
    return result
