"""Finds where steps begin and end in a loop that does not say."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._abi import ScopeKind, encode
from .._conventions import ConfigKeys, MetricNames
from .._torch_private import may_have_compiled
from .._writer import where
from ..layout import OperationClass, Phase, Section
from .backward import Backward
from .context import Context
from .models import has_optimizer
from .optimizers import parameters_of
from .vitals import Vitals
from .weights import Weights

# A job that never trains has no steps of its own, and the reader holds one step at a time.
_PASSES_IN_AN_INFERENCE_STEP = 64


class Steps:
    """A step stays open after its update, until the next one begins.

    So several optimizers share a step, and so do the logging and evaluation that follow them.
    """

    def __init__(self, context: Context, weights: Weights, backward: Backward, vitals: Vitals):
        self._context = context
        self._weights = weights
        self._backward = backward
        self._vitals = vitals
        self._open = False
        self._explicit = False
        self._first: int | None = None  # The lowest number that a step has had.
        self._has_optimizer: bool | None = None
        self._stepping: Any = None
        self._inferences = 0
        self.in_framework_step = False  # In the step of one of `Framework.optimizers`.
        self.trains = False
        self.updated = False
        self.updates = 0
        self.on_weights: list[Callable[[], None]] = []  # Before a step's weights are recorded.
        self.on_end: list[Callable[[], None]] = []

    def is_training_job(self) -> bool:
        if self._has_optimizer is None:
            self._has_optimizer = has_optimizer()
        return self.trains or self._has_optimizer

    def before_training(self) -> None:
        """Something happens that belongs to a step's forward or backward passes."""
        self.is_training_job()
        if not self.trains and self._inferences:
            self._context.layouts.end_step()
        first, self.trains = not self.trains, True
        by_hand = (
            not self._has_optimizer
            and self._backward.passes > 0
            and self._weights.were_updated_or_reset()
        )
        if (self.updated or by_hand) and not self._explicit and self._stepping is None:
            self._begin(self._context.step + 1)
        elif not self._open:
            self._begin(self._context.step)
        elif first and not self._has_optimizer:
            self._weights.watch_for_updates()

    def before_inference(self) -> None:
        if not self.is_training_job():
            self._inferences += 1
        if self._inferences > _PASSES_IN_AN_INFERENCE_STEP and not (self._explicit or self.trains):
            self._inferences = 1
            self._begin(self._context.step + 1)
        self.ensure_open()

    def ensure_open(self) -> None:
        if not self._open:
            self._begin(self._context.step)

    def begin_explicitly(self, number: int | None) -> None:
        context = self._context
        if number is None:
            number = context.step + (self._explicit or self.updated)
        self._explicit = True
        if number != context.step or not self._open:
            self._begin(number)

    def resume_at(self, number: int) -> None:
        """A framework has loaded a checkpoint. All that came before is the job's start-up."""
        context = self._context
        if self.trains or self._explicit or number <= context.step:
            return
        self.end()
        context.step = self._first = number
        context.describe(Section.CONFIG, {ConfigKeys.FIRST_STEP: number})

    def _begin(self, number: int) -> None:
        context = self._context
        self.end()
        # The job's start-up has counted as step 0. This tells the reader that it was none.
        if number > 0 if self._first is None else number < self._first:
            context.describe(Section.CONFIG, {ConfigKeys.FIRST_STEP: number})
        self._first = number if self._first is None else min(number, self._first)
        context.step = number
        context.step_scope = context.writer.begin(context.at(Phase.NONE), b"step", ScopeKind.STEP)
        self._open = True
        self._vitals.begin_step()
        self.adopt_weights()

    def adopt_weights(self) -> None:
        if self._open:
            for action in self.on_weights:
                action()
            self._weights.record_initial(numbered=self._explicit)
            self._vitals.record_new_buffers()
            if not self._has_optimizer and self.trains:
                self._weights.watch_for_updates()

    def end(self) -> None:
        context = self._context
        if may_have_compiled():
            context.omit("the modules inside code that torch.compile compiled")
        if not self._open:
            return
        if self.updated or (
            self._backward.passes and (not self._has_optimizer or self._weights.were_written())
        ):
            self._weights.record_rest()
        context.end_top_level()
        self._backward.end_step()
        self._weights.end_step()
        self._context.layouts.end_step()
        for action in self.on_end:
            action()
        self._vitals.end_step()
        context.writer.end(context.at(Phase.NONE), context.step_scope)
        context.forget_step()
        context.step_scope = 0
        self._open = self.updated = False

    def mark_updated(self, among: list[Any] | None = None) -> None:
        self._weights.record_updated(among)
        self.updated = True
        self.updates += 1

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> bool:
        """False for an optimizer inside another."""
        if self._stepping is not None or self.in_framework_step:
            return False
        self._has_optimizer = self.trains = True
        self.ensure_open()
        self._stepping = optimizer
        return True

    def before_closure(self) -> None:
        """The passes that a closure runs belong to the step of the optimizer that calls it."""
        stepping, self._stepping = self._stepping, None
        self.before_training()
        self._stepping = stepping

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        context = self._context
        context.end_top_level()
        # A fused optimizer is given the gradients while they are still scaled.
        scaled = getattr(optimizer, "grad_scale", None) is not None
        self._weights.record_reduced(parameters_of(optimizer), scaled)
        self._weights.record_received(optimizer, scaled)
        overflow = getattr(optimizer, "found_inf", None)
        if isinstance(overflow, torch.Tensor):
            context.readbacks.read(overflow.any(), functools.partial(self._note_skip, context.step))
        at = context.top_level = context.at(Phase.OPTIMIZER, b"optimizer")
        name = encode(type(optimizer).__name__)
        at.scope = context.writer.begin_operation(at, name, OperationClass.OTHER, None)

    def _note_skip(self, step: int, skipped: bool) -> None:
        if skipped:
            self._context.writer.metric(where(Phase.NONE, step), MetricNames.SKIPPED, 1)

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is self._stepping:
            self._stepping = None
            self._context.end_top_level()
            self.mark_updated(parameters_of(optimizer))

    def after_scaled_step(self, updates_before: int) -> None:
        if self.updates == updates_before:
            self._note_skip(self._context.step, True)
            self.updated = True
