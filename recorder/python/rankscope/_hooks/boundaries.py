"""The tensors that enter and leave a module. Each is fingerprinted once."""

from __future__ import annotations

from typing import Any

import torch

from .. import _abi as abi
from .._abi import Where
from ..layout import Layout, Phase, Piece, Placement, Reduction, Role
from .backward import Backward, Watch
from .checks import Checks
from .context import Context, Frame, outline_of, unplaced
from .values import Memory, is_readable, plain


def _watch_in(notes: dict[Any, Any], tensor: Any) -> Watch | None:
    watch: Watch | None = notes.get(id(tensor))
    return watch if watch is not None and watch.tensor() is tensor else None


class Boundaries:
    def __init__(
        self, context: Context, layout: Layout, backward: Backward, memory: Memory, checks: Checks
    ):
        self._context = context
        self._layout = layout
        self._backward = backward
        self._memory = memory
        self._checks = checks

    def _place(self, frame: Frame, name: str, tensor: Any) -> tuple[str, Piece | None]:
        """The piece, and the name under which the layout was asked, if it was."""
        if frame.aside or not is_readable(plain(tensor)):
            return "", unplaced(tensor)
        return name, self._layout.activation(frame.call, name, tensor)

    def _notes_on(self, frame: Frame, tensor: Any) -> dict[Any, Any]:
        microbatch = frame.at.microbatch
        return self._memory.notes_on(tensor, ~microbatch if frame.evaluating else microbatch)

    def take_input(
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
        special = self._checks.name_for(frame, spelt, is_data)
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

    def give_output(
        self,
        frame: Frame,
        name: str,
        tensor: Any,
        placement: Placement | None = None,
        alone: bool = False,
    ) -> None:
        context = self._context
        notes = self._notes_on(frame, tensor)
        asked, piece = "", None
        if context.writer.wants_tensors(frame.at):
            if placement is not None:
                piece = Piece(plain(tensor), placement, Role.LOCAL if placement.unknown else None)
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
            watch.returned_by(frame, alone)
            if piece is not None:
                watch.names.append((frame, asked, name, piece._replace(tensor=None)))
