"""One process's recording: the hooks, wired together."""

import contextlib
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .._abi import DeathKind
from .._settings import Identity, Settings
from .._writer import Writer
from ..layout import Section
from . import versions
from .attention import Attention
from .backward import Backward
from .collectives import Collectives
from .context import Context
from .dropout import Dropout
from .forward import Forward
from .frame import Frame
from .instruments.panel import Instruments
from .models import Models
from .monitor import Monitor
from .operators import Operators
from .sample_losses import SampleLosses
from .steps import Steps
from .values import message_of, stack_of
from .vitals import Vitals
from .weights import Weights

# How gloo, NCCL and the store report that another rank has gone.
_PEER_FAILURES = ("closed by peer", "reset by peer", "remote process exited", "ncclremoteerror")


def _kind_of(error: BaseException) -> DeathKind:
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return DeathKind.OUT_OF_MEMORY
    peer = isinstance(error, RuntimeError) and any(mark in text for mark in _PEER_FAILURES)
    return DeathKind.PEER_FAILURE if peer else DeathKind.EXCEPTION


class Session(Context):
    def __init__(
        self, writer: Writer, settings: Settings, identity: Identity, on_model: Callable[[], None]
    ):
        super().__init__(writer, settings, identity)
        self.dead = False
        self._described_cuda = False
        self.describe(Section.LIBRARIES, versions.libraries(self.frameworks.packages))
        optional = {private.OPERATORS} | ({private.REDUCE_OPS} if self.world_size == 1 else set())
        for feature in sorted(private.missing.keys() - optional):
            self.omit(feature, private.missing[feature])
        self.models = Models(self, on_model)
        self.collectives = Collectives(self, self._before_transfer)
        self.weights = Weights(self, self.models)
        self.backward = Backward(self, self.in_flight.poll)
        self.steps = Steps(self, self.weights, self.backward, Vitals(self, self.models))
        self.forward = Forward(self, self.models, self.steps, self.backward)
        self.sample_losses = SampleLosses(self)
        self.dropout = Dropout(self)
        self.attention = Attention(self, self.dropout.note)
        wanted = settings.operator_steps or settings.operator_sites
        self._operators = Operators(self) if wanted and self.supports(private.OPERATORS) else None
        self.steps.on_end += [self.poll, self.describe_cuda, self.dropout.end_step]
        self.instruments = Instruments(self, self.models, self.steps, self.forward.passes)
        self._monitor = Monitor(self)

    def switch_operators(self, computing: bool) -> None:
        """Outside `run`, which takes the modes off the stack."""
        try:
            if self._operators is not None:
                self._operators.switch(computing and self.active)
        except Exception as error:
            self.fail(error)

    def enter(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Frame | None:
        self.poll()
        frame = self.forward.enter(module, args, kwargs)
        if frame is not None and self.dropout.watching and not frame.evaluating:
            self.dropout.enter(frame)
        return frame

    def leave(self, frame: Frame, result: Any) -> None:
        if self.dropout.watching:
            self.dropout.leave(frame)
        self.forward.leave(frame, result)

    def poll(self) -> None:
        self.in_flight.poll()
        self.read_written()
        self.readbacks.poll()

    def describe_cuda(self) -> None:
        if not self._described_cuda and torch.cuda.is_initialized():
            self._described_cuda = True
            self.describe(Section.LIBRARIES, versions.cuda_libraries())
            self.describe(Section.HARDWARE, versions.cuda_device())

    def _before_transfer(self) -> None:
        """A later pipeline stage receives before it calls a module."""
        if self.stack or self.backward.running:
            return
        self.end_top_level()
        if self.grad_enabled and self.steps.updated:
            self.steps.before_training()

    def _run_last(self, *actions: Callable[[], None]) -> None:
        """The job is past hearing of its device's error."""
        for action in actions:
            with contextlib.suppress(RuntimeError):
                self.run(action)

    def record_death(self, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            # torch.multiprocessing.spawn catches a worker's exception, and then exits.
            if not error.code or error.__context__ is None:
                return
            error = error.__context__
        if self.dead:
            return
        self.dead = True
        self._run_last(self.poll, self.describe_cuda)
        stack = stack_of(reversed(list(traceback.walk_tb(error.__traceback__))))
        if isinstance(error, KeyboardInterrupt):
            self.writer.death(
                self.here(), DeathKind.SIGNAL, "KeyboardInterrupt", stack, signal.SIGINT
            )
        else:
            self.writer.death(self.here(), _kind_of(error), message_of(error), stack)

    def finish(self, complete: bool) -> None:
        self.switch_operators(False)
        self._run_last(self.describe_cuda)
        if complete and not self.dead:
            self._run_last(self.steps.end)
        self._run_last(self.poll, self.readbacks.finish)
        self.instruments.finish()
        self._monitor.stop()
        self.in_flight.clear()
        self.active = False
        # The trace may close only after CUDA's own exit handlers.
        self.writer.finish_devices()


private.never_compiled(Session.switch_operators, nor_its_callees=True)
