"""Patches PyTorch, once. Each patch calls what it replaced once, whatever the recorder does.

No dispatch mode is used: one would cost time in every operator, and make some choose other code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook as after_optimizers
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_optimizers

from .. import _abi as abi
from .. import _process
from .._imports import when_imported
from . import kernels, lifetime
from .attention import overheard
from .backward import in_backward
from .compiler import is_tracing, never_compiled
from .models import owner_of
from .session import Session, compiler_callback
from .steps import parameters_of
from .values import message_of

# These run a model on unwritten memory to learn its shapes, or step an optimizer to make its state.
_DRY_RUNS = {
    "torch.distributed.pipelining.stage": (
        "PipelineStage._compute_outputs",
        "PipelineStage._compute_input_grads",
    ),
    "torch.distributed.checkpoint.state_dict": ("_init_optim_state",),
}


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    setattr(owner, name, functools.wraps(getattr(owner, name))(never_compiled(replacement)))


def install() -> None:
    never_compiled(Session.run)
    _patch_modules()
    _patch_backward()
    _patch_optimizers()
    _patch_clipping()
    _patch_loss_scaler()
    _patch_cuda_graphs()
    for module, names in _DRY_RUNS.items():
        when_imported(module, functools.partial(_patch_dry_runs, names))
    kernels.register()
    if torch.distributed.is_available():
        _patch_default_group()
    # Its home since TransformerEngine 2.2, and before.
    for name in ("attention.dot_product_attention.utils", "dot_product_attention.utils"):
        when_imported(f"transformer_engine.pytorch.{name}", _patch_transformer_engine)


def _patch_modules() -> None:
    call = torch.nn.Module.__call__

    def _rankscope_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or compiler_callback() is not None:
            return call(self, *args, **kwargs)
        if not _process.settled:
            lifetime.start()
        session = _process.session
        if session is None or is_tracing():
            return call(self, *args, **kwargs)
        frame = session.run(session.enter, self, args, kwargs)
        if frame is None:
            return call(self, *args, **kwargs)
        if frame.depth == 1:
            session.switch_operators(True)
        try:
            result = call(self, *args, **kwargs)
        except BaseException as error:
            session.run(session.forward.abandon, frame, error)
            raise
        session.run(session.forward.leave, frame, result)
        return result

    torch.nn.Module.__call__ = never_compiled(_rankscope_call)


def _patch_backward() -> None:
    backward = torch.autograd.backward

    def _rankscope_call(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        session = None if is_dynamo_compiling() else _process.session
        if session is None or session.context.stack or in_backward():
            return backward(tensors, *args, **kwargs)
        session.run(session.forward.passes.begin_backward, tensors)
        try:
            backward(tensors, *args, **kwargs)
        except BaseException as error:
            session.run(lambda cause: session.backward.end(abi.FAILED, message_of(cause)), error)
            raise
        session.run(session.backward.end)
        session.run(session.poll)
        return None

    _replace(torch.autograd, "backward", _rankscope_call)


def _patch_optimizers() -> None:
    def begin(session: Session, optimizer: Any, has_closure: bool) -> bool:
        # Compiled code may have hidden every module call.
        if not session.models.weights and (owner := owner_of(parameters_of(optimizer)[0])):
            session.forward.adopt(owner)
        outermost = session.steps.before_optimizer(optimizer)
        if outermost and not has_closure:
            session.steps.before_update(optimizer)
        return outermost

    def before(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return None
        if not _process.settled:
            never_compiled_start()
        session = _process.session
        if session is None:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        outermost = session.run(begin, session, optimizer, callable(closure))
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

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        session = None if is_dynamo_compiling() else _process.session
        if session is not None:
            session.run(session.steps.after_optimizer, optimizer)
            if session.operators is not None:
                session.switch_operators(False)

    never_compiled_start = never_compiled(lifetime.start, nor_its_callees=True)
    before_optimizers(never_compiled(before))
    after_optimizers(never_compiled(after))


def _patch_clipping() -> None:
    clip = torch.nn.utils.clip_grad_norm_

    def _rankscope_call(
        parameters: Any, max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
    ) -> Any:
        session = None if is_dynamo_compiling() else _process.session
        if session is None:
            return clip(parameters, max_norm, norm_type, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        session.run(session.weights.record_reduced, parameters)
        norm = clip(parameters, max_norm, norm_type, *args, **kwargs)
        session.run(session.weights.record_norm, norm, parameters, float(norm_type))
        return norm

    _replace(torch.nn.utils, "clip_grad_norm_", _rankscope_call)
    torch.nn.utils.clip_grad.clip_grad_norm_ = torch.nn.utils.clip_grad_norm_


def _patch_loss_scaler() -> None:
    scaler = torch.amp.GradScaler
    scale, step = scaler.scale, scaler.step

    def note_scale(session: Session, factor: Any) -> None:
        if factor is not None and factor.is_cpu:
            session.context.loss_scale = float(factor)
        elif factor is not None:
            session.context.device_loss_scale = factor
            session.left_out("the loss scale, which is on the device: gradients are still scaled")

    def recorded_scale(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        session = None if is_dynamo_compiling() else _process.session
        if session is not None and self._enabled:
            session.run(note_scale, session, self._scale)
        return scaled

    def recorded_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        session = None if is_dynamo_compiling() else _process.session
        if session is None or not self._enabled:
            return step(self, *args, **kwargs)
        updates = session.steps.updates
        result = step(self, *args, **kwargs)
        session.run(session.steps.after_scaled_step, updates)
        return result

    _replace(scaler, "scale", recorded_scale)
    _replace(scaler, "step", recorded_step)


def _patch_cuda_graphs() -> None:
    """A fingerprint launched during a capture would become part of the job's graph."""
    graph = torch.cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end

    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (session := _process.session) is not None:
            session.run(session.left_out, "the work inside CUDA graphs")
            session.context.paused = True
        return begin(self, *args, **kwargs)

    def capture_end(self: Any) -> Any:
        try:
            return end(self)
        finally:
            if _process.session is not None:
                _process.session.context.paused = False

    _replace(graph, "capture_begin", capture_begin)
    _replace(graph, "capture_end", capture_end)


def _paused(function: Callable[..., Any]) -> Callable[..., Any]:
    def _rankscope_call(*args: Any, **kwargs: Any) -> Any:
        session = _process.session
        if session is None or session.context.paused:
            return function(*args, **kwargs)
        session.context.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            session.context.paused = False

    return _rankscope_call


def _patch_dry_runs(names: tuple[str, ...], module: Any) -> None:
    for path in names:
        kind, _, name = path.rpartition(".")
        owner = getattr(module, kind, None) if kind else module
        if hasattr(owner, name):
            _replace(owner, name, _paused(getattr(owner, name)))


def _patch_default_group() -> None:
    """Others import `init_process_group` by name, but every call of it ends here."""
    c10d = torch.distributed.distributed_c10d
    update = c10d._update_default_pg

    def update_and_start(group: Any) -> None:
        update(group)
        lifetime.on_default_group()

    _replace(c10d, "_update_default_pg", update_and_start)


def _patch_transformer_engine(module: Any) -> None:
    choose = module.get_attention_backend

    def _rankscope_call(attention_params: Any = None) -> Any:
        session = None if is_dynamo_compiling() else _process.session
        if session is None:
            return choose(attention_params)
        with overheard("DotProductAttention") as lines:
            result = choose(attention_params)
        session.run(session.attention.on_transformer_engine, attention_params, lines)
        return result

    _replace(module, "get_attention_backend", _rankscope_call)
