"""Module calls: their scopes, inputs and outputs.

A module with children is a region. Its own code runs in a series of operations, one before and one
after each child, so that a tensor is always recorded inside the operation that made it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _abi as abi
from .._abi import Where
from .._writer import encode
from ..layout import Call, Layout, Phase, Piece, Placement, Reduction, Role
from .backward import Backward, Watch, in_backward
from .checks import Checks, checked_name
from .context import INFERRED, Context, Frame, outline_of, unplaced
from .models import Known, Models
from .steps import Steps
from .values import Memory, is_readable, message_of, numbered, outputs_in, plain, tensors_in

# Recomputations that cannot be paired with their first pass are numbered from here.
_UNPAIRED = 1 << 15


def _arguments(
    known: Known, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, str, str, Any]]:
    """For each tensor: its name for the layout, in the trace and in the source."""
    for index, value in enumerate(args):
        names = known.argument_names[index : index + 1]
        for name, tensor in tensors_in(value, numbered("input", index)):
            yield name, name, names[0] if names and "." not in name else name, tensor
    for key, value in kwargs.items():
        for name, tensor in tensors_in(value, key):
            yield name, f"input.{name}", name, tensor


class Forward:
    def __init__(
        self,
        context: Context,
        layout: Layout,
        models: Models,
        steps: Steps,
        backward: Backward,
        memory: Memory,
    ):
        self._context = context
        self._layout = layout
        self._models = models
        self._steps = steps
        self._backward = backward
        self._memory = memory
        self.checks = Checks(context, layout)
        self._thread = 0
        self._trained_in_training_mode = False
        self._forget_step()
        steps.on_end.append(self._forget_step)

    def _forget_step(self) -> None:
        self._passes: dict[tuple[bytes, bool], int] = {}
        self._calls: dict[tuple[int, bytes, bool], int] = {}
        self._frames: dict[tuple[int, bytes], list[Frame]] = {}
        # The script's own code in each microbatch, which is the caller of its top-level modules.
        self._scripts: dict[tuple[int, bool], Frame] = {}
        self._script: Frame | None = None
        self._loss = 0.0
        self._memory.clear()
        self.checks.forget_step()

    def enter(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Frame | None:
        """None if this call is not recorded."""
        context = self._context
        stack = context.stack
        recomputing = in_backward()
        if stack and self._thread != threading.get_ident():
            return None
        known = self._models.known.get(id(module)) or self._adopt(module)
        if stack and known is not None and known.label == stack[-1].at.site:
            if module is not stack[-1].call.module:  # It is inside a wrapper.
                self._use_weights(module, known, stack[-1])
                return None
        self._thread = threading.get_ident()
        first = False
        if stack or recomputing:
            parent = stack[-1] if stack else self._caller_in_first_pass(known)
        elif known is not None:
            parent, first = self._begin_pass(module, known)
        else:
            # A loss is worth recording, and the transforms of a dataset are not.
            given = tensors_in([args, kwargs], "")
            parent = self._script if any(tensor.requires_grad for _, tensor in given) else None
        if parent is None:
            return None
        if known is None:
            site = parent.call.site if parent.parent is not None else ""
            known = Known(module, ".".join(filter(None, (site, type(module).__name__))))
        frame = self._new_frame(module, known, parent, recomputing)
        if first and not self._is_aside(frame):
            self._layout.begin_microbatch(frame.call, args, kwargs)
        for names in _arguments(known, args, kwargs):
            self._take_input(frame, *names, is_data=first)
        self._use_weights(module, known, frame)
        self._open(frame)
        self.checks.check_ids(frame, [*args, *kwargs.values()])
        return frame

    def _adopt(self, module: Any) -> Known | None:
        if next(module.parameters(), None) is None:
            return None
        self.adopt(module)
        return self._models.known.get(id(module))

    def adopt(self, module: Any) -> None:
        for weight in self._models.adopt(module):
            self._backward.watch_weight(weight, weight.current())
        self._steps.adopt_weights()

    def _begin_pass(self, module: Any, known: Known) -> tuple[Frame, bool]:
        """The script's frame for a top-level call, and whether that begins a microbatch."""
        context = self._context
        self._backward.end()
        context.end_ambient()
        # Reentrant checkpointing runs its first pass without gradients, in an autograd function.
        checkpointed = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        evaluating = not (context.grad_enabled or checkpointed) or (
            self._trained_in_training_mode and self._steps.updated and not module.training
        )
        if evaluating:
            self._steps.before_inference()
        else:
            if self._script is None or self._steps.updated:
                self._trained_in_training_mode = module.training
            self._steps.before_training()
        key = (known.label + b"%d" % id(module), evaluating)
        number = self._passes[key] = self._passes.get(key, -1) + 1
        context.microbatch = number
        first = (number, evaluating) not in self._scripts
        if first:
            at = context.at(Phase.FORWARD, b"loss", number)
            script = self._scripts[number, evaluating] = Frame(
                Call(None, "loss", None), b"script", None, at, leaf=False
            )
            script.evaluating = evaluating
        script = self._scripts[number, evaluating]
        if not evaluating:
            self._script = script
        return script, first

    def _caller_in_first_pass(self, known: Known | None) -> Frame | None:
        microbatch = self._context.microbatch
        firsts = self._frames.get((microbatch, known.label), []) if known else []
        return firsts[0].parent if firsts else self._scripts.get((microbatch, False))

    def _is_aside(self, frame: Frame) -> bool:
        """An evaluation in a training job, which ranks need not divide as they do a batch."""
        return frame.evaluating and self._steps.is_training_job()

    def _new_frame(self, module: Any, known: Known, parent: Frame, recomputing: bool) -> Frame:
        context = self._context
        at = context.at(Phase.FORWARD, known.label, parent.at.microbatch)
        around = context.stack[-1].at if context.stack else context.ambient
        if around is not None:
            at.scope = around.scope
        call = Call(module, known.site, parent.call if parent.parent is not None else None)
        frame = Frame(call, known.kind, parent, at, known.leaf)
        key = (at.microbatch, known.label, parent.evaluating or recomputing)
        at.call = self._calls[key] = self._calls.get(key, -1) + 1
        if recomputing:
            at.recompute_pass = 1
            if at.call > 0 or len(self._frames.get(key[:2], [])) > 1:
                at.call += _UNPAIRED
        elif not frame.evaluating:
            self._frames.setdefault(key[:2], []).append(frame)
        return frame

    def _use_weights(self, module: Any, known: Known, frame: Frame) -> None:
        for attribute, weight in known.weights.items():
            parameter = module._parameters.get(attribute)
            frame.given.append(weight.id)
            if parameter is not None and not frame.evaluating:
                self._backward.watch_weight(weight, parameter)
                weight.users.setdefault(frame.at.microbatch, []).append(frame)

    def _open(self, frame: Frame) -> None:
        context = self._context
        frame.outer = context.step_scope
        if context.stack:
            caller = context.stack[-1]
            self._end_operation(caller)
            frame.outer = caller.region or caller.outer
        elif not frame.at.recompute_pass:
            context.end_ambient()
        elif context.ambient is not None:
            frame.outer = context.ambient.scope
        context.stack.append(frame)
        if not frame.leaf:
            frame.at.scope = frame.outer
            frame.region = context.writer.begin(frame.at, abi.REGION, frame.name)
        self._begin_operation(frame)

    def _begin_operation(self, frame: Frame) -> None:
        frame.at.scope = frame.region or frame.outer
        frame.at.scope = frame.operation = self._context.writer.begin(
            frame.at, abi.OPERATION, frame.name, frame.reads(), INFERRED, frame.reduction_length
        )

    def _end_operation(self, frame: Frame, outcome: int = abi.DONE, message: str = "") -> None:
        self._context.writer.end(frame.at, frame.operation, outcome, message)
        frame.operation = 0

    def _place(self, frame: Frame, name: str, tensor: Any) -> tuple[str, Piece | None]:
        """The piece, and the name under which the layout was asked, if it was."""
        if self._is_aside(frame) or not is_readable(plain(tensor)):
            return "", unplaced(tensor)
        return name, self._layout.activation(frame.call, name, tensor)

    def _notes_on(self, frame: Frame, tensor: Any) -> dict[Any, Any]:
        microbatch = frame.at.microbatch
        return self._memory.notes_on(tensor, ~microbatch if frame.evaluating else microbatch)

    def _take_input(
        self, frame: Frame, asked: str, name: str, spelt: str, tensor: Any, is_data: bool
    ) -> None:
        context = self._context
        if isinstance(tensor, torch.nn.Parameter):
            return
        if frame.leaf and tensor.ndim and not frame.reduction_length and not tensor.is_nested:
            frame.reduction_length = tensor.shape[-1]
        notes = self._notes_on(frame, tensor)
        watch = _watch_in(notes, tensor)
        if watch is not None:
            watch.taken_by(frame)
        special = self.checks.name_for(frame, spelt, is_data)
        if "id" in notes and notes.get("special") == special:
            frame.given.append(notes["id"])
            frame.masked |= notes["masked"]
            return
        is_data = is_data and not tensor.requires_grad
        at = Where.from_buffer_copy(frame.at)
        if is_data:
            at.phase, at.site = Phase.DATA, b"batch"
        piece = None
        if context.writer.wants_tensors(at):
            if special is not None and special.startswith("cu_seqlens"):
                piece = unplaced(tensor)
            else:
                asked, piece = self._place(frame, asked, tensor)
            if piece is None:
                return
            name = special or piece.name or name
            flags = abi.MAYBE_MASKED if not is_data or frame.given else 0
            if flags and not tensor.is_cpu and not tensor.requires_grad:
                flags = abi.INFINITY_ALLOWED
            role = Role.DATA if is_data else Role.ACTIVATION
            frame.given.append(self._record(frame, at, name, piece, role, flags, notes))
            frame.masked |= notes["masked"]
            notes["special"] = special
        if watch is None and self._expects_gradient(frame, tensor) and frame.parent is not None:
            watch = notes[id(tensor)] = self._backward.watch(tensor, frame.parent, frame)
            watch.taken_by(frame)
            if piece is not None:
                watch.names.append((frame, asked, name, piece._replace(tensor=None)))

    def _expects_gradient(self, frame: Frame, tensor: Any) -> bool:
        context = self._context
        wanted = context.grad_enabled and context.step_scope != 0 and not frame.evaluating
        return bool(wanted and tensor.requires_grad)

    def _record(
        self,
        frame: Frame,
        at: Where,
        name: str,
        piece: Piece,
        role: Role,
        flags: int,
        notes: dict[Any, Any],
    ) -> int:
        context = self._context
        name = f"eval.{name}" if frame.evaluating else name
        made = notes["id"] = context.record(at, name, piece, role, flags=flags)
        notes["masked"] = bool(made and context.writer.saw.value & abi.SAW_ALLOWED_INFINITY)
        return made

    def _give_output(
        self, frame: Frame, name: str, tensor: Any, placement: Placement | None = None
    ) -> None:
        context = self._context
        notes = self._notes_on(frame, tensor)
        asked, piece = "", None
        if context.writer.wants_tensors(frame.at):
            if placement is not None:
                piece = Piece(plain(tensor), placement)
            else:
                asked, piece = self._place(frame, name, tensor)
            if piece is None:
                return
            name = piece.name or name
            # A leaf that makes -Inf out of finite values is at fault, unless that is its job.
            masks = frame.masked or not frame.leaf or b"mask" in frame.name.lower()
            masks = masks or (context.grad_enabled and not tensor.requires_grad)
            flags = abi.MAYBE_MASKED * masks
            outline = notes.get("outline")
            notes["outline"] = outline_of(piece)
            if notes.get("id") == context.last_id != 0 and outline == notes["outline"]:
                flags |= abi.SAME_AS_LAST
            made = self._record(frame, frame.at, name, piece, Role.ACTIVATION, flags, notes)
            # The caller reduces a partial sum out of sight, which is no use of it.
            if frame.parent is not None and piece.reduction != Reduction.BEFORE:
                frame.parent.returned.append(made)
        if self._expects_gradient(frame, tensor) and not isinstance(tensor, torch.nn.Parameter):
            watch = _watch_in(notes, tensor)
            if watch is None:
                watch = notes[id(tensor)] = self._backward.watch(tensor, frame, frame)
            watch.returned_by(frame)
            if piece is not None:
                watch.names.append((frame, asked, name, piece._replace(tensor=None)))

    def leave(self, frame: Frame, result: Any) -> None:
        for name, tensor in outputs_in(result):
            self._give_output(frame, name, tensor)
        self._close(frame, abi.DONE, "")

    def abandon(self, frame: Frame, error: BaseException) -> None:
        # Checkpointing leaves a recomputation this way once it has what it needs.
        if type(error).__name__ == "_StopRecomputationError":
            self._close(frame, abi.DONE, "")
        else:
            self._close(frame, abi.FAILED, message_of(error))

    def _close(self, frame: Frame, outcome: int, message: str) -> None:
        context = self._context
        self._end_operation(frame, outcome, message)
        context.writer.end(frame.at, frame.region, outcome)
        context.stack.remove(frame)
        if context.stack:
            # While an exception passes, the innermost operation stays the last that began.
            if outcome == abi.DONE:
                self._begin_operation(context.stack[-1])
        elif outcome == abi.DONE and not frame.at.recompute_pass and not frame.evaluating:
            self._resume_script(frame.parent)

    def _resume_script(self, script: Frame | None) -> None:
        if script is not None and self._context.ambient is None:
            self._begin_operation(script)
            self._context.ambient = script.at

    def record_loss(self, losses: Any) -> None:
        """Called with what a backward pass starts from."""
        context = self._context
        if in_backward() or context.stack:
            return
        self._backward.end()
        if self._script is None or self._steps.updated:
            self._steps.before_training()
        self._resume_script(self._script)
        for _, loss in tensors_in(losses, ""):
            if loss.numel() != 1 or not is_readable(plain(loss)):
                continue
            at = context.here()
            at.phase, at.site, at.microbatch = Phase.FORWARD, b"loss", context.microbatch
            if "id" not in self._memory.notes_on(loss, context.microbatch):
                context.number_repeat(at, "output")
                context.record(at, "output", unplaced(loss), Role.LOCAL, scale=context.loss_scale)
            if loss.is_cpu:
                self._loss += float(plain(loss)) / context.loss_scale
                context.metric("loss", self._loss)

    def enter_scope(self, name: str) -> Frame | None:
        context = self._context
        parent = context.stack[-1] if context.stack else self._script_for_the_api()
        site = parent.call.site if context.stack else ""
        known = Known(torch.nn.Identity(), ".".join(filter(None, (site, name))))
        known.kind, known.leaf = encode(name), False
        frame = self._new_frame(None, known, parent, in_backward())
        frame.given = parent.reads()
        self._open(frame)
        return frame

    def _script_for_the_api(self) -> Frame:
        if self._script is None or self._steps.updated:
            self._steps.before_inference()
        at = self._context.at(Phase.FORWARD, b"loss", 0)
        return self._script or Frame(Call(None, "loss", None), b"script", None, at, leaf=False)

    def record_given(self, name: str, tensor: Any, placement: Placement | None) -> None:
        context = self._context
        if not isinstance(tensor, torch.Tensor):
            context.left_out(f"{name}, which was given to rankscope.tensor and is no tensor")
            return
        frame = context.stack[-1] if context.stack else self._script_for_the_api()
        if placement is None and (checked_name(name) or "").startswith("cu_") or not self._scripts:
            placement = placement or unplaced(tensor).placement
        own = Frame(frame.call, frame.name, frame, Where.from_buffer_copy(frame.at), leaf=False)
        if not context.stack:
            own.at.scope = context.here().scope
        own.given = frame.reads()
        context.number_repeat(own.at, name)
        self._give_output(own, name, tensor, placement)


def _watch_in(notes: dict[Any, Any], tensor: Any) -> Watch | None:
    watch: Watch | None = notes.get(id(tensor))
    return watch if watch is not None and watch.tensor() is tensor else None
