"""One process's recording, and the guard that keeps its errors from the job."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import placements
from .._imports import when_imported
from .._settings import Identity, Settings
from .._writer import Writer, encode
from ..layout import Phase, Piece, Role, Section, Value
from . import versions
from .attention import Attention
from .backward import Backward
from .collectives import Collectives
from .context import Context, Frame
from .forward import Forward
from .models import Models
from .operators import Operators
from .steps import Steps
from .values import Memory, message_of
from .weights import Weights

_Result = TypeVar("_Result")

set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
# Not None while torch.compile is watching for frames to compile.
compiler_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


class Session:
    """Also the `Host` of its layout."""

    def __init__(self, writer: Writer, settings: Settings, identity: Identity):
        self.active = True
        self.dead = False
        self.identity = identity
        self.rank, self.world_size = identity
        self.context = context = Context(writer, identity)
        self._described_cuda = False
        context.describe(Section.LIBRARIES, versions.libraries())
        layout = placements.create(self, settings.rules or None)
        memory = Memory()
        self.models = Models(layout)
        self.collectives = Collectives(context, layout, memory)
        self.weights = Weights(context, layout, self.models)
        self.backward = Backward(context, layout, self.run, self.collectives.poll)
        self.steps = Steps(context, layout, self.weights, self.backward)
        self.forward = Forward(context, layout, self.models, self.steps, self.backward, memory)
        self.attention = Attention(context)
        finer = settings.operator_steps or settings.operator_sites
        self.operators = Operators(context, settings, self.run) if finer else None
        self.collectives.before_transfer = self._before_transfer
        self.steps.on_end += [self.poll, self.describe_cuda]

    def run(self, action: Callable[..., _Result], *args: Any) -> _Result | None:
        """Runs the recorder's own code, unseen by autograd, the compiler and the job's modes."""
        if not self.active or self.context.paused:
            return None
        compiler = compiler_callback()
        if compiler is not None:
            set_eval_frame(None)
        self.context.grad_enabled = grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            with torch._C.DisableTorchFunction():
                if not torch._C._len_torch_dispatch_stack():
                    return action(*args)
                with _disable_current_modes():
                    return action(*args)
        except Exception as error:
            self.fail(error)
            return None
        finally:
            torch._C._set_grad_enabled(grad_enabled)
            if compiler is not None:
                set_eval_frame(compiler)

    def fail(self, error: Exception) -> None:
        """A lost record keeps the trace from being judged as complete."""
        self.active = False
        self.context.writer.count_lost()
        last = traceback.extract_tb(error.__traceback__)[-1]
        print(
            f"rankscope: rank {self.rank} stops recording, and the job goes on. "
            f"{message_of(error)} ({last.filename}:{last.lineno})",
            file=sys.stderr,
        )

    def switch_operators(self, computing: bool) -> None:
        """Outside `run`, which takes the modes off the stack."""
        try:
            if self.operators is not None:
                self.operators.switch(computing and self.active)
        except Exception as error:
            self.fail(error)

    def enter(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Frame | None:
        self.poll()
        return self.forward.enter(module, args, kwargs)

    def poll(self) -> None:
        self.collectives.poll()
        self.context.readbacks.poll()

    def describe_cuda(self) -> None:
        if not self._described_cuda and torch.cuda.is_initialized():
            self._described_cuda = True
            self.describe(Section.LIBRARIES, versions.cuda_libraries())
            self.describe(Section.HARDWARE, versions.cuda_device())

    def _before_transfer(self) -> None:
        """A later pipeline stage receives before it calls a module."""
        context = self.context
        if context.stack or self.backward.running:
            return
        context.end_ambient()
        if context.grad_enabled and self.steps.updated:
            self.steps.before_training()

    @property
    def step(self) -> int:
        return self.context.step

    @property
    def microbatch(self) -> int:
        return self.context.microbatch

    def describe(self, section: Section, attributes: Mapping[str, Value]) -> None:
        self.context.describe(section, attributes)

    def declare_group(self, name: str, ranks: Sequence[int]) -> None:
        self.context.declare_group(name, ranks)

    def metric(self, name: str, value: float) -> None:
        self.context.metric(name, value)

    def left_out(self, what: str) -> None:
        self.context.left_out(what)

    def record(self, piece: Piece, name: str, site: str, phase: Phase = Phase.NONE) -> int:
        context = self.context
        at = context.here()
        at.site = encode(site or "model")
        if phase != Phase.NONE:
            at.phase = phase
        if at.phase in (Phase.DATA, Phase.FORWARD):
            at.microbatch = context.microbatch
        if context.stack and context.stack[-1].evaluating:
            name = f"eval.{name}"
        context.number_repeat(at, name)
        return context.record(at, name, piece, Role.ACTIVATION)

    def when_imported(self, module: str, action: Callable[[Any], None]) -> None:
        when_imported(module, action)

    def gradients_reduced(self) -> None:
        self.run(self.weights.record_reduced)

    def end_step(self) -> None:
        self.run(self.steps.mark_updated)
