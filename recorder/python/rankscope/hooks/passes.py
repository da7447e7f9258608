"""What the script itself does: top-level calls, which make microbatches, and the loss."""

from typing import Any

import torch

from .. import _torch_private as private
from .._conventions import MetricNames, TensorNames
from ..layout import ModuleCall, OperationClass, Phase, Role
from .backward import Backward
from .context import Context
from .frame import Frame
from .steps import Steps
from .values import is_readable, plain, tensors_in, unplaced


class Passes:
    """The script's own code in a microbatch has a frame, at the site `loss`.

    That frame is the caller of the top-level modules.
    """

    def __init__(self, context: Context, steps: Steps, backward: Backward):
        self._context = context
        self._steps = steps
        self._backward = backward
        self._trains_in_training_mode = False
        self.forget_step()

    def forget_step(self) -> None:
        self._counts: dict[tuple[int, bool], int] = {}
        self._scripts: dict[tuple[int, int, bool], Frame] = {}
        self._loss: Any = 0.0
        self.latest: Frame | None = None  # That of the last pass that trains.

    def _is_evaluation(self, module: torch.nn.Module) -> bool:
        # Reentrant checkpointing runs its first pass without gradients, in an autograd function.
        checkpointed = (
            not private.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
        )
        if not (self._context.grad_enabled or checkpointed):
            return True
        return self._trains_in_training_mode and self._steps.updated and not module.training

    def begin(self, module: torch.nn.Module, stage: int) -> tuple[Frame, bool]:
        """The caller of a top-level call, and whether that call begins a microbatch."""
        self._backward.end()
        self._context.end_top_level()
        evaluating = self._is_evaluation(module)
        if evaluating:
            self._steps.before_inference()
        else:
            if self.latest is None or self._steps.updated:
                self._trains_in_training_mode = module.training
            self._steps.before_training()
        key = (id(module), evaluating)
        number = self._context.microbatch = self._counts[key] = self._counts.get(key, -1) + 1
        first = (number, stage, evaluating) not in self._scripts
        script = self.script(number, stage, evaluating)
        if not evaluating:
            self.latest = script
        return script, first

    def script(self, microbatch: int, stage: int = 0, evaluating: bool = False) -> Frame:
        key = (microbatch, stage, evaluating)
        if key not in self._scripts:
            self._scripts[key] = self._new_script(microbatch, stage, evaluating)
        return self._scripts[key]

    def _new_script(self, microbatch: int, stage: int, evaluating: bool) -> Frame:
        at = self._context.at(Phase.FORWARD, b"loss", microbatch)
        at.virtual_stage = stage
        script = Frame(ModuleCall(None, "loss", None), b"script", None, at, leaf=False)
        script.evaluating, script.operation_class = evaluating, OperationClass.SOFTMAX
        script.unplaced = evaluating and self._steps.is_training_job()
        return script

    def current(self) -> Frame:
        """For the API, which may be called before any module."""
        if self.latest is not None:
            return self.latest
        self._steps.ensure_open()
        script = self._new_script(0, 0, evaluating=False)
        script.unplaced = True
        return script

    def resume(self, script: Frame | None) -> None:
        context = self._context
        if script is not None and context.top_level is None:
            at = context.top_level = script.at
            at.scope = script.outer
            at.scope = context.writer.begin_operation(
                at, script.name, script.operation_class, script.reads()
            )

    def expect_backward(self) -> None:
        if self.latest is None or self._steps.updated:
            # The forward pass was compiled, or was taken for an evaluation.
            self._trains_in_training_mode = False
            self._steps.before_training()

    def begin_backward(self, losses: Any) -> bool:
        """False for a pass inside a module or inside another pass."""
        context = self._context
        given = [loss for _, loss in tensors_in(losses, "")]
        if context.stack or private.in_backward():
            self._backward.follow(given)
            return False
        self._backward.end()
        self.expect_backward()
        scalars = [loss for loss in given if loss.numel() == 1 and is_readable(plain(loss))]
        for loss in scalars:
            self._record_loss(loss)
        script = self.latest or self._new_script(context.microbatch, 0, evaluating=False)
        # An earlier pipeline stage has no loss. Its first gradient shows which microbatch this is.
        self._backward.start(script if scalars else None)
        self._backward.follow(given)
        return True

    def _record_loss(self, loss: torch.Tensor) -> None:
        context = self._context
        self.resume(self.latest)
        at = context.here()
        at.phase, at.site, at.microbatch = Phase.FORWARD, b"loss", context.microbatch
        if "id" not in context.memory.notes_on(loss, context.microbatch):
            context.number_repeat(at, name := TensorNames.OUTPUT)
            context.record(at, name, unplaced(loss), Role.LOCAL, loss_scaled=True)
        scale = 1.0 if context.loss_scale is None else context.loss_scale

        def add_loss() -> None:
            self._loss = self._loss + plain(loss).double().reshape(()) / scale
            context.read_metric(MetricNames.LOSS, self._loss)

        context.once_written(plain(loss), add_loss)
