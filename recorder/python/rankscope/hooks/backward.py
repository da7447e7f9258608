"""The backward pass, followed through hooks on the tensors at module boundaries."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .._abi import TENSOR_SAME_AS_LAST, Outcome, Where
from ..layout import Phase, Placed, Placement, Reduction, Role
from .context import Context
from .frame import Frame
from .models import Weight
from .values import is_readable, memory_key, message_of, plain, unplaced


def _fresh_base_of(tensor: torch.Tensor) -> Any:
    """The unwatched tensor that this one merely reshapes, as a Linear's result does."""
    base = private.base_of(tensor) if type(tensor) is torch.Tensor else None
    if base is None or base.grad_fn is None or private.hooks_of(base) or tensor.is_nested:
        return None
    same = base.numel() == tensor.numel() and base.dtype == tensor.dtype
    return base if same and base.is_contiguous() and tensor.is_contiguous() else None


class _Hook:
    """Returns None, which leaves the gradient as it is."""

    __torch_unserializable__ = True

    def __init__(self, action: Callable[[Any], object]):
        self._action = action

    def __call__(self, gradient: torch.Tensor) -> None:
        if gradient is not None:
            self._action(gradient)


class Watch:
    """A tensor whose gradient is awaited. That gradient comes out of its consumer's code."""

    def __init__(self, tensor: torch.Tensor, producer: Frame, consumer: Frame):
        self.tensor = weakref.ref(tensor)
        self.producer = producer
        self.consumer = consumer
        self.handle: Any = None
        # At each boundary: the call, the layout's name, the recorded name, the placement.
        self.names: list[tuple[Frame, str, str, Placement]] = []
        # The calls that were given it. The first are the last to add to its gradient.
        self.readers: list[Frame] = []
        self.fired = False
        self._taken = False
        self._shared = False

    def returned_by(self, frame: Frame, alone: bool) -> None:
        """A call may return what it was given, as dropout does at p = 0.

        If that is all that it returns, it adds nothing to the gradient.
        """
        if frame.parent is None or (self._taken and frame is not self.consumer):
            return
        self.consumer = frame.parent
        self._shared |= self._taken and not alone

    def taken_by(self, frame: Frame) -> None:
        if len(self.readers) < 8:
            self.readers.append(frame)
        if not self._taken or (frame.parent is self.consumer and not self._shared):
            self.consumer, self._taken = frame, True
            return
        # The gradient sums several modules' terms, so it is credited to their common caller.
        self._shared = True
        other = self.consumer
        while frame is not other and frame.parent is not None and other.parent is not None:
            if frame.depth > other.depth:
                frame = frame.parent
            else:
                other = other.parent
        self.consumer = frame if frame.depth < other.depth else other


class Backward:
    def __init__(self, context: Context, poll: Callable[[], None]):
        self._context = context
        self._run = context.run
        self._poll = poll
        self._leaves: list[Watch] = []
        self._at: Where | None = None
        self._inputs: list[int] = []
        self._region = 0
        self.running = False
        self.frame: Frame | None = None
        self.passes = 0

    def watch(self, tensor: torch.Tensor, producer: Frame, consumer: Frame) -> Watch:
        watch = Watch(tensor, producer, consumer)
        hook = _Hook(functools.partial(self._run, self._on_gradient, watch))
        handle = tensor.register_hook(hook)
        # A leaf may outlive the pass, and would collect a hook in each.
        if tensor.is_leaf:
            watch.handle = handle
            self._leaves.append(watch)
        elif (base := _fresh_base_of(tensor)) is not None:
            action = functools.partial(self._run, self._on_base_gradient, watch, tensor.shape)
            base.register_hook(_Hook(action))
        return watch

    def watch_weight(self, weight: Weight, parameter: torch.Tensor) -> None:
        if parameter is None or not parameter.requires_grad or not parameter.is_leaf:
            return
        if any(hooked() is parameter for hooked in weight.hooked):
            return
        if torch.nn.parameter.is_lazy(parameter):
            return
        reference = weakref.ref(parameter)
        weight.hooked = [*(hooked for hooked in weight.hooked if hooked() is not None), reference]
        action = functools.partial(self._run, self._on_term, weight, reference)
        parameter.register_hook(_Hook(action))

    def start(self, script: Frame | None) -> None:
        context = self._context
        self.running = True
        self.passes += 1
        self._end_operation()
        self._region = context.writer.begin(context.at(Phase.BACKWARD), b"backward")
        if script is not None:
            self._enter(script)

    def _begin(self) -> None:
        """For a pass that was started without `backward`, as Megatron's pipeline does."""
        if not self.running:
            self.start(None)
            private.after_backward(functools.partial(self._run, self.end))

    def end(self, error: BaseException | None = None) -> None:
        if self.running:
            self.running = False
            outcome = Outcome.DONE if error is None else Outcome.FAILED
            self._end_operation(outcome, "" if error is None else message_of(error))
            self._context.writer.end(self._context.at(Phase.BACKWARD), self._region, outcome)

    def _end_operation(self, outcome: int = Outcome.DONE, message: str = "") -> None:
        self._context.end_top_level(outcome, message)
        self._at, self.frame = None, None

    def _place(self, frame: Frame) -> Where:
        at = Where.from_buffer_copy(frame.at)
        at.phase, at.step, at.recompute_pass = Phase.BACKWARD, self._context.step, 0
        at.scope = self._region if self._at is None else self._at.scope
        return at

    def _enter(self, frame: Frame, readers: Sequence[Frame] = ()) -> None:
        """Makes the frame's backward code the operation in progress."""
        # A residual connection adds the caller's gradients to those of the frame.
        around = [] if frame.parent is None else frame.parent.gradients
        inputs = [*frame.gradients[:2], *frame.gradients[2:][-8:], *around[:1], *around[1:][-4:]]
        inputs += [made for reader in readers for made in reader.gradients[-2:]]
        inputs = list(dict.fromkeys(inputs + frame.reads()))
        if frame is self.frame and inputs == self._inputs:
            return
        self._end_operation()
        at = self._place(frame)
        at.scope = self._context.writer.begin_operation(
            at, frame.name, frame.operation_class, inputs, frame.reduction_length
        )
        self._at = self._context.top_level = at
        self.frame, self._inputs = frame, inputs

    def _on_base_gradient(self, watch: Watch, shape: Sequence[int], gradient: torch.Tensor) -> None:
        """A view that is changed in place drops out of the graph, and its hook with it."""
        if not watch.fired:
            self._on_gradient(watch, gradient.reshape(shape))
        watch.fired = False

    def _on_gradient(self, watch: Watch, gradient: torch.Tensor) -> None:
        context = self._context
        watch.fired = True
        self._begin()
        self._poll()
        context.microbatch = watch.producer.at.microbatch
        if watch.handle is not None:
            watch.handle.remove()
        self._enter(watch.consumer, watch.readers)
        previous = None
        for frame, asked, name, placement in reversed(watch.names):
            piece = self._piece_of(frame, asked, placement, gradient)
            if piece is None:
                continue
            at = self._place(frame)
            name = f"grad_{name}"
            context.number_repeat(at, name)
            key = memory_key(piece) if len(watch.names) > 1 else None
            known = key is not None and previous == key
            made = context.record(
                at,
                piece.name or name,
                piece,
                Role.ACTIVATION_GRADIENT,
                flags=TENSOR_SAME_AS_LAST * known,
                scale=context.loss_scale,
            )
            previous = key if made else None
            for user in {frame, frame.parent, watch.producer, watch.consumer.parent}:
                if user is not None and (user is not watch.consumer or not user.leaf):
                    user.gradients.append(made)
        self._enter(watch.producer)

    def _piece_of(
        self, frame: Frame, asked: str, placement: Placement, gradient: Any
    ) -> Placed | None:
        if not is_readable(plain(gradient)):
            return None
        if asked:
            layout = self._context.layouts.of_module(frame.call.module)
            return layout.activation_gradient(frame.call, asked, placement, gradient)
        return unplaced(gradient) if placement.unknown else Placed(plain(gradient), placement)

    def _on_term(self, weight: Weight, reference: weakref.ref[Any], gradient: torch.Tensor) -> None:
        context = self._context
        self._begin()
        at = context.at(Phase.BACKWARD, weight.site, context.microbatch)
        if not context.writer.wants_tensors(at):
            return
        if not is_readable(plain(gradient)):
            context.omit("sparse gradients")
            return
        name = f"{weight.name}.grad"
        context.number_repeat(at, name)
        users = weight.users.get(context.microbatch, [])[-8:]
        inputs = [made for user in users for made in (*user.gradients[:2], *user.reads())]
        if not any(user is self.frame for user in users):
            inputs += self._inputs
        at.scope = self._region if self._at is None else self._at.scope
        at.scope = context.writer.begin_operation(
            at, b"weight gradient", weight.operation_class, inputs
        )
        role, scale = Role.PARAMETER_GRADIENT, context.loss_scale
        parameter: Any = reference()
        for piece in context.layouts.of_parameter(parameter).gradient(parameter, gradient):
            made = context.record(at, name, piece, role, reduction=Reduction.BEFORE, scale=scale)
            weight.terms.append(made)
        context.writer.end(at, at.scope)
        if type(gradient) is torch.Tensor and parameter.grad is None:
            weight.only_term = (gradient.data_ptr(), private.version_of(gradient))
        else:
            weight.only_term = None

    def end_step(self) -> None:
        self.end()
        for watch in self._leaves:
            watch.handle.remove()
        self._leaves.clear()
        self.passes = 0
