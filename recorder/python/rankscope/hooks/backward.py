"""The backward pass, followed through hooks on the tensors at module boundaries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .._abi import TENSOR_SAME_AS_LAST, Outcome, Where
from .._conventions import TensorNames
from ..layout import Phase, Placed, Reduction, Role
from .context import Context
from .frame import Frame
from .graph import Graph, Walked
from .models import Weight
from .references import Reference, reference_to
from .values import is_readable, memory_key, message_of, plain, unplaced
from .watch import Boundary, Term, Use, Watch


def _fresh_base_of(tensor: torch.Tensor) -> Any:
    """The unwatched tensor that this one merely reshapes, as a Linear's result does."""
    base = private.base_of(tensor) if type(tensor) is torch.Tensor else None
    if base is None or base.grad_fn is None or private.hooks_of(base) or tensor.is_nested:
        return None
    same = base.numel() == tensor.numel() and base.dtype == tensor.dtype
    return base if same and base.is_contiguous() and tensor.is_contiguous() else None


def _shape_of(tensor: torch.Tensor) -> Any:
    return None if tensor.is_nested else tensor.shape


class _Hook:
    """Returns None, which leaves the gradient as it is."""

    __torch_unserializable__ = True

    def __init__(self, action: Callable[[Any], object]):
        self._action = action

    def __call__(self, gradient: torch.Tensor) -> None:
        if gradient is not None:
            self._action(gradient)


class _EdgeHook:
    """Shows one of a node's results, and leaves them as they are."""

    def __init__(self, action: Callable[[Any], object], index: int):
        self._action = action
        self._index = index

    def __call__(self, results: Sequence[Any], _: Sequence[Any]) -> None:
        self._action(results[self._index])


class Backward:
    def __init__(self, context: Context, poll: Callable[[], None]):
        self._context = context
        self._run = context.run
        self._poll = poll
        self.graph = Graph()
        self._has_records = False  # Without any, there is no need to know what is made from what.
        self._edge_hooks: list[Any] = []
        # Terms that have pieces, and no record yet.
        self._open: dict[Term, None] = {}
        self._latest: tuple[Any, int] = (None, 0)  # A term's memory key and id.
        self._at: Where | None = None
        self._inputs: list[int] = []
        self._region = 0
        self.running = False
        self.frame: Frame | None = None
        self.passes = 0

    def watch(self, tensor: torch.Tensor, producer: Frame) -> Watch:
        watch = Watch(producer, _shape_of(tensor))
        handle = tensor.register_hook(_Hook(functools.partial(self._run, self._on_gradient, watch)))
        self.graph.attach(watch, tensor)
        if watch.leaf:
            watch.handle = handle
        elif (base := _fresh_base_of(tensor)) is not None:
            base.register_hook(_Hook(functools.partial(self._run, self._on_base_gradient, watch)))
            self.graph.attach_to_base(watch, base)
        return watch

    def name(self, watch: Watch, boundary: Boundary) -> None:
        watch.names.append(boundary)
        self._has_records = True

    def watch_weight(self, weight: Weight, parameter: torch.Tensor) -> None:
        if parameter is None or not parameter.requires_grad or not parameter.is_leaf:
            return
        if any(hooked() is parameter for hooked in weight.hooked):
            return
        if torch.nn.parameter.is_lazy(parameter):
            return
        reference = reference_to(parameter)
        weight.hooked = [*(hooked for hooked in weight.hooked if hooked() is not None), reference]
        action = functools.partial(self._run, self._on_weight_gradient, weight, reference)
        handle = parameter.register_hook(_Hook(action))
        reference.on_swap.append(functools.partial(private.remove_hook, handle))

    def start(self, script: Frame | None) -> None:
        context = self._context
        self.running = True
        self.passes += 1
        self._end_operation()
        self._region = context.writer.begin(context.at(Phase.BACKWARD), b"backward")
        if script is not None:
            self._enter(script, script.reads())

    def follow(self, roots: Sequence[torch.Tensor]) -> None:
        """A pass is about to start from these, perhaps inside another."""
        if self.running and self._has_records:
            self._hook_edges(self.graph.walk_from_roots(roots))

    def _hook_edges(self, walked: Walked) -> None:
        """Only a node's own hook sees its results before the engine adds them to others."""
        for watch in walked.watches:
            watch.find_terms(recorded=bool(watch.names) or watch in walked.relayed)
        for (node, index), (use, watch) in walked.edges.items():
            if use.terms and node is not None:
                action = functools.partial(self._run, self._on_edge, use, watch)
                self._edge_hooks.append(node.register_hook(_EdgeHook(action, index)))

    def _begin(self) -> None:
        """For a pass that was started without `backward`, as Megatron's pipeline does."""
        if not self.running:
            self.start(None)
            private.after_backward(functools.partial(self._run, self.end))

    def end(self, error: BaseException | None = None) -> None:
        if self.running:
            self.running = False
            self._record_terms(self._open if error is None else ())
            self._open.clear()
            self._context.partials.clear()
            for handle in self._edge_hooks:
                handle.remove()
            self._edge_hooks.clear()
            self.graph.next_pass()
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

    def _enter(self, frame: Frame, inputs: list[int]) -> None:
        """Makes the frame's backward code the operation in progress."""
        inputs = list(dict.fromkeys(filter(None, inputs)))
        if frame is self.frame and inputs == self._inputs:
            return
        self._end_operation()
        at = self._place(frame)
        at.scope = self._context.writer.begin_operation(
            at, frame.name, frame.operation_class, inputs, frame.reduction_length
        )
        self._at = self._context.top_level = at
        self.frame, self._inputs = frame, inputs

    def _on_base_gradient(self, watch: Watch, gradient: torch.Tensor) -> None:
        """A view that is changed in place drops out of the graph, and its hook with it."""
        if not watch.fired:
            self._on_gradient(watch, gradient.reshape(watch.shape))
        watch.fired = False

    def _on_gradient(self, watch: Watch, gradient: torch.Tensor) -> None:
        context = self._context
        watch.fired = True
        self._begin()
        self._poll()
        context.microbatch = watch.producer.at.microbatch
        if self._has_records and watch.walk != self.graph.number:
            self._hook_edges(self.graph.walk_from(watch))
        if watch.leaf:
            self.graph.detach(watch)
        if self._open:
            self._record_terms(t for t in self._open if not t.awaited or t in watch.terms)
        watch.made = None
        if watch.names:
            self._enter(watch.maker(), watch.inputs() if watch.uses else watch.maker().reads())
            watch.made = self._record_sum(watch, gradient) or None
        self._enter(watch.producer, watch.records() + watch.producer.reads())

    def _record_sum(self, watch: Watch, gradient: torch.Tensor) -> list[int]:
        """Returns the records that differ. Of equal ones, the innermost call's stands for all."""
        records: list[int] = []
        previous = None
        for boundary in reversed(watch.names):
            piece = self._piece_of(boundary, gradient)
            if piece is None:
                continue
            key = memory_key(piece) if len(watch.names) > 1 else None
            known = key is not None and previous == key
            made = self._record(boundary.frame, f"grad_{boundary.name}", piece, known)
            previous = key if made else None
            if made:
                records[len(records) - known :] = [made]
        return records

    def _record(self, frame: Frame, name: str, piece: Placed, same_as_last: bool) -> int:
        context, at = self._context, self._place(frame)
        context.number_repeat(at, name)
        name, role = piece.name or name, Role.ACTIVATION_GRADIENT
        side = Reduction.NONE
        if self.frame is not None and (term := context.partials.take(piece)) is not None:
            made = context.record(
                at, name, term, role, reduction=Reduction.BEFORE, loss_scaled=True
            )
            self._enter(self.frame, [made])
            at.scope, same_as_last, side = self._place(frame).scope, False, Reduction.AFTER
        flags = TENSOR_SAME_AS_LAST * same_as_last
        return context.record(at, name, piece, role, reduction=side, flags=flags, loss_scaled=True)

    def _piece_of(self, boundary: Boundary, gradient: Any) -> Placed | None:
        frame, asked, _, placement = boundary
        if not is_readable(plain(gradient)):
            return None
        if asked:
            layout = self._context.layouts.of_module(frame.call.module)
            return layout.activation_gradient(frame.call, asked, placement, gradient)
        return unplaced(gradient) if placement.unknown else Placed(plain(gradient), placement)

    def _on_edge(self, use: Use, watch: Watch, gradient: Any) -> None:
        # After a change in place, the edge leads to the view's base.
        if type(gradient) is torch.Tensor and watch.shape not in (None, _shape_of(gradient)):
            gradient = gradient.reshape(watch.shape)
        for term in use.terms:
            term.awaited -= 1
            if gradient is not None:
                term.pieces.append(self._piece_of(term.boundary, gradient))
                self._open[term] = None
                self._add_up(term)
        self._record_terms(term for term in use.terms if not term.awaited)

    def _add_up(self, term: Term) -> None:
        """Into memory of its own. A piece that a collective is still writing has to wait."""
        while len(term.pieces) > 1:
            first, second = term.pieces[:2]
            if first is None or second is None or first.placement != second.placement:
                term.pieces[:2] = [None]
            elif any(self._context.in_flight.is_unwritten(p.tensor) for p in (first, second)):
                return
            else:
                term.pieces[:2] = [first._replace(tensor=first.tensor + second.tensor)]

    def _record_terms(self, terms: Iterable[Term]) -> None:
        for term in sorted(terms, key=lambda term: -term.boundary.frame.depth):
            self._add_up(term)
            if len(term.pieces) != 1:
                continue
            del self._open[term]
            if (piece := term.pieces.pop()) is None:
                continue
            frame, name = term.boundary.frame, term.boundary.name.removeprefix(TensorNames.INPUT)
            self._enter(frame, term.inputs())
            # A call that only passes its input on to a child has that child's term.
            key, (last_key, last) = memory_key(piece), self._latest
            known = self._inputs == [last] and key == last_key and self._context.is_last(last)
            term.made = self._record(frame, TensorNames.OWN_GRAD_INPUT + name, piece, known)
            self._latest = key, term.made

    def _on_weight_gradient(
        self, weight: Weight, reference: Reference, gradient: torch.Tensor
    ) -> None:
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
        parameter: Any = reference()
        uses = self.graph.weights.pop(id(parameter), [])
        inputs = [made for use in uses for made in use.inputs()] or self._inputs
        at.scope = self._region if self._at is None else self._at.scope
        at.scope = context.writer.begin_operation(
            at, b"weight gradient", weight.operation_class, list(dict.fromkeys(inputs))
        )
        role = Role.PARAMETER_GRADIENT
        for piece in context.layouts.of_parameter(parameter).gradient(parameter, gradient):
            made = context.record(
                at, name, piece, role, reduction=Reduction.BEFORE, loss_scaled=True
            )
            weight.terms.append(made)
        context.writer.end(at, at.scope)
        if type(gradient) is torch.Tensor and parameter.grad is None:
            weight.only_term = (gradient.data_ptr(), private.version_of(gradient))
        else:
            weight.only_term = None

    def end_step(self) -> None:
        self.end()
        self.graph.forget_leaves()
        self._has_records = False
        self.passes = 0
