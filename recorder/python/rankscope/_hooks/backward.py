"""The backward pass, followed through hooks on the tensors at module boundaries."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _abi as abi
from .._abi import Where
from ..layout import Layout, Phase, Piece, Placement, Reduction, Role
from .context import INFERRED, Context, Frame, outline_of, unplaced
from .models import Weight
from .values import is_readable, plain
from .weights import pieces_of

Run = Callable[..., Any]


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _fresh_base_of(tensor: Any) -> Any:
    """The unwatched tensor that this one merely reshapes, as a Linear's result does."""
    base = tensor._base if type(tensor) is torch.Tensor else None
    if base is None or base.grad_fn is None or base._backward_hooks or tensor.is_nested:
        return None
    same = base.numel() == tensor.numel() and base.dtype == tensor.dtype
    return base if same and base.is_contiguous() and tensor.is_contiguous() else None


class _Hook:
    """Returns None, which leaves the gradient as it is."""

    __torch_unserializable__ = True

    def __init__(self, action: Callable[[Any], object]):
        self._action = action

    def __call__(self, gradient: Any) -> None:
        if gradient is not None:
            self._action(gradient)


class Watch:
    """A tensor whose gradient is awaited. That gradient comes out of its consumer's code."""

    def __init__(self, tensor: Any, maker: Frame, consumer: Frame):
        self.tensor = weakref.ref(tensor)
        self.maker = maker
        self.consumer = consumer
        self.handle: Any = None
        # Each boundary that it crossed: the call, the layout's name, the recorded name, the piece.
        self.names: list[tuple[Frame, str, str, Piece]] = []
        # The calls that were given it. The first are the last to add to its gradient.
        self.takers: list[Frame] = []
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
        if len(self.takers) < 8:
            self.takers.append(frame)
        if not self._taken or (frame.parent is self.consumer and not self._shared):
            self.consumer, self._taken = frame, True
            return
        # The gradient is a sum over several modules, so only their common caller is certain.
        self._shared = True
        other = self.consumer
        while frame is not other and frame.parent is not None and other.parent is not None:
            if frame.depth > other.depth:
                frame = frame.parent
            else:
                other = other.parent
        self.consumer = frame if frame.depth < other.depth else other


class Backward:
    def __init__(self, context: Context, layout: Layout, run: Run, poll: Callable[[], None]):
        self._context = context
        self._layout = layout
        self._run = run
        self._poll = poll
        self._leaves: list[Watch] = []
        self._at: Where | None = None
        self._inputs: list[int] = []
        self._region = 0
        self.running = False
        self.frame: Frame | None = None
        self.passes = 0

    def watch(self, tensor: Any, maker: Frame, consumer: Frame) -> Watch:
        watch = Watch(tensor, maker, consumer)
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

    def watch_weight(self, weight: Weight, parameter: Any) -> None:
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
        self._region = context.writer.begin(context.at(Phase.BACKWARD), abi.REGION, b"backward")
        if script is not None:
            self._enter(script)

    def _begin(self) -> None:
        """For a pass that was started without `backward`, as Megatron's pipeline does."""
        if not self.running:
            self.start(None)
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(self._run, self.end))

    def end(self, outcome: int = abi.DONE, message: str = "") -> None:
        if self.running:
            self.running = False
            self._end_operation(outcome, message)
            self._context.writer.end(self._context.at(Phase.BACKWARD), self._region, outcome)

    def _end_operation(self, outcome: int = abi.DONE, message: str = "") -> None:
        self._context.end_ambient(outcome, message)
        self._at, self.frame = None, None

    def _place(self, frame: Frame) -> Where:
        at = Where.from_buffer_copy(frame.at)
        at.phase, at.step, at.recompute_pass = Phase.BACKWARD, self._context.step, 0
        at.scope = self._region if self._at is None else self._at.scope
        return at

    def _enter(self, frame: Frame, takers: Sequence[Frame] = ()) -> None:
        """Makes the frame's backward code the operation in progress."""
        # A residual connection adds the caller's gradients to those of the frame.
        around = [] if frame.parent is None else frame.parent.gradients
        inputs = [*frame.gradients[:2], *frame.gradients[2:][-8:], *around[:1], *around[1:][-4:]]
        inputs += [made for taker in takers for made in taker.gradients[-2:]]
        inputs = list(dict.fromkeys(inputs + frame.reads()))
        if frame is self.frame and inputs == self._inputs:
            return
        self._end_operation()
        at = self._place(frame)
        at.scope = self._context.writer.begin(
            at, abi.OPERATION, frame.name, inputs, INFERRED, frame.reduction_length
        )
        self._at = self._context.ambient = at
        self.frame, self._inputs = frame, inputs

    def _on_base_gradient(self, watch: Watch, shape: Sequence[int], gradient: Any) -> None:
        """A view that is changed in place drops out of the graph, and its hook with it."""
        if not watch.fired:
            self._on_gradient(watch, gradient.reshape(shape))
        watch.fired = False

    def _on_gradient(self, watch: Watch, gradient: Any) -> None:
        context = self._context
        watch.fired = True
        self._begin()
        self._poll()
        context.microbatch = watch.maker.at.microbatch
        if watch.handle is not None:
            watch.handle.remove()
        self._enter(watch.consumer, watch.takers)
        previous = None
        for frame, asked, name, forward in reversed(watch.names):
            piece = self._piece_of(frame, asked, forward, gradient)
            if piece is None:
                continue
            at = self._place(frame)
            name = f"grad_{name}"
            context.number_repeat(at, name)
            outline = outline_of(piece) if len(watch.names) > 1 else None
            known = outline is not None and previous == outline
            made = context.record(
                at,
                piece.name or name,
                piece,
                Role.ACTIVATION_GRADIENT,
                flags=abi.SAME_AS_LAST * known,
                scale=context.loss_scale,
            )
            previous = outline if made else None
            for reader in {frame, frame.parent, watch.maker, watch.consumer.parent}:
                if reader is not None and (reader is not watch.consumer or not reader.leaf):
                    reader.gradients.append(made)
        self._enter(watch.maker)

    def _piece_of(self, frame: Frame, asked: str, forward: Piece, gradient: Any) -> Piece | None:
        if not is_readable(plain(gradient)):
            return None
        if asked:
            return self._layout.activation_gradient(frame.call, asked, forward.placement, gradient)
        placement: Placement = forward.placement
        return unplaced(gradient) if placement.unknown else Piece(plain(gradient), placement)

    def _on_term(self, weight: Weight, reference: weakref.ref[Any], gradient: Any) -> None:
        context = self._context
        self._begin()
        at = context.at(Phase.BACKWARD, weight.site, context.microbatch)
        if not context.writer.wants_tensors(at):
            return
        if not is_readable(plain(gradient)):
            context.left_out("sparse gradients")
            return
        name = f"{weight.name}.grad"
        context.number_repeat(at, name)
        users = weight.users.get(context.microbatch, [])[-8:]
        inputs = [made for user in users for made in (*user.gradients[:2], *user.reads())]
        if not any(user is self.frame for user in users):
            inputs += self._inputs
        at.scope = self._region if self._at is None else self._at.scope
        at.scope = context.writer.begin(at, abi.OPERATION, b"weight gradient", inputs, INFERRED)
        role, scale = Role.PARAMETER_GRADIENT, context.loss_scale
        for piece in pieces_of(self._layout.gradient(reference(), gradient)):
            made = context.record(at, name, piece, role, reduction=Reduction.BEFORE, scale=scale)
            weight.terms.append(made)
        context.writer.end(at, at.scope)
        if type(gradient) is torch.Tensor and reference().grad is None:  # type: ignore[union-attr]
            weight.only_term = (gradient.data_ptr(), gradient._version)
        else:
            weight.only_term = None

    def end_step(self) -> None:
        self.end()
        for watch in self._leaves:
            watch.handle.remove()
        self._leaves.clear()
        self.passes = 0
