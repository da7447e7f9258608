"""What all hooks share: the writer, the current place, and the recording of one tensor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _abi as abi
from .._abi import Where
from .._settings import Identity
from .._writer import Writer, attributes_of, describe_tensor, encode, where
from ..layout import Axis, AxisRole, Call, Phase, Piece, Placement, Reduction, Role, Section, Value
from .readbacks import Readbacks
from .values import device_of, is_readable, plain

DTYPES = {getattr(torch, name, None): code for code, name in enumerate(abi.DTYPES, 1)}
# Tells the reader that an operation's inputs are those that it may have read.
INFERRED = attributes_of({"inferred_inputs": 1})
_MOST_DESCRIPTIONS = 8192
# A call number holds the repetitions of one record above this bit.
_REPEAT_SHIFT = 16


def unplaced(tensor: Any) -> Piece:
    """A tensor that can be compared only with that of the same rank in the same layout."""
    local = plain(tensor)
    axes = (Axis(AxisRole.ROW),) * (local.ndim - 1) + (Axis(),) * min(local.ndim, 1)
    return Piece(local, Placement(axes, unknown=True), Role.LOCAL)


def outline_of(piece: Piece) -> tuple[Any, ...] | None:
    """Pieces with equal outlines have equal fingerprints, unless the memory was written to."""
    tensor, placement = piece.tensor, piece.placement
    if not is_readable(tensor):
        return None
    # Comparing index lists by value would cost more than it saves.
    axes = [
        axis if axis.indices is None else (*axis[:-1], id(axis.indices)) for axis in placement.axes
    ]
    return axes, placement.unknown, tensor.shape, tensor.stride(), tensor.data_ptr()


class Frame:
    """One call of a module, kept until its backward pass is over."""

    def __init__(self, call: Call, name: bytes, parent: Frame | None, at: Where, leaf: bool):
        self.call = call
        self.name = name
        self.parent = parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.at = at  # Its scope is the operation that is open.
        self.leaf = leaf
        self.outer = int(at.scope)
        self.region = 0
        self.operation = 0
        self.evaluating: bool = parent is not None and parent.evaluating
        # The layout is not asked: ranks need not divide an evaluation as they do a batch.
        self.aside: bool = parent is not None and parent.aside
        self.masked = False  # It was given intended infinities.
        self.reduction_length = 0
        # Ids of its inputs and weights, of what its children returned, and of gradients.
        self.given: list[int] = []
        self.returned: list[int] = []
        self.gradients: list[int] = []

    def reads(self) -> list[int]:
        return self.given + self.returned[-8:]


class Context:
    def __init__(self, writer: Writer, identity: Identity):
        self.writer = writer
        self.rank, self.world_size = identity
        # What precedes the first forward pass counts as step 0, so that all ranks agree on it.
        self.step = 0
        self.step_scope = 0
        self.microbatch = 0
        self.loss_scale = 1.0
        self.device_loss_scale: Any = None  # In its place, if only the device knows it.
        self.grad_enabled = True  # As the job had it when it reached the hook.
        self.stack: list[Frame] = []
        # The operation in progress outside any module: loss, backward pass or optimizer.
        self.ambient: Where | None = None
        self.last_id = 0
        self.thread = 0  # The one that calls the modules.
        self.paused = False  # While a CUDA graph is captured, or a library makes a dry run.
        self.readbacks = Readbacks()
        self._descriptions: dict[Any, abi.Tensor] = {}
        self._repeats: dict[Any, int] = {}
        self._groups: dict[str, tuple[int, ...]] = {}
        self._omissions: set[str] = set()

    def at(self, phase: Phase, site: bytes = b"", microbatch: int = -1) -> Where:
        return where(phase, self.step, site, self.step_scope, microbatch)

    def here(self) -> Where:
        """A copy of the current place."""
        current = self.stack[-1].at if self.stack else self.ambient
        return (
            self.at(Phase.NONE, b"script") if current is None else Where.from_buffer_copy(current)
        )

    def end_ambient(self, outcome: int = abi.DONE, message: str = "") -> None:
        at, self.ambient = self.ambient, None
        if at is not None:
            self.writer.end(at, at.scope, outcome, message)

    def number_repeat(self, at: Where, name: str) -> None:
        """Gives `at` another call number each time that it would name the same record."""
        key = (at.site, name, at.phase, at.microbatch, at.virtual_stage, at.call, at.recompute_pass)
        count = self._repeats[key] = self._repeats.get(key, -1) + 1
        at.call += count << _REPEAT_SHIFT

    def forget_step(self) -> None:
        self._repeats.clear()
        self.loss_scale, self.device_loss_scale = 1.0, None

    def record(
        self,
        at: Where,
        name: str,
        piece: Piece,
        role: Role,
        *,
        reduction: Reduction = Reduction.NONE,
        flags: int = 0,
        scale: float = 1.0,
    ) -> int:
        """The piece's own role and reduction win. Returns 0 if nothing was recorded."""
        tensor, placement = piece.tensor, piece.placement
        if not is_readable(tensor) or tensor.dtype not in DTYPES or tensor.ndim > abi.MAX_AXES:
            self.left_out("tensors that are sparse, nested, complex, or on neither CPU nor CUDA")
            return 0
        key = (placement, tensor.shape, tensor.stride(), tensor.dtype)
        described = self._descriptions.get(key)
        if described is None:
            if len(self._descriptions) == _MOST_DESCRIPTIONS:
                self._descriptions.clear()
            described = self._descriptions[key] = describe_tensor(*key[:3], DTYPES[tensor.dtype])
        described.name = encode(name)
        described.data = tensor.data_ptr()
        described.role = role if piece.role is None else piece.role
        described.reduction = reduction if piece.reduction is None else piece.reduction
        described.scale = placement.scale * scale
        described.device_kind, described.device_index, described.stream = device_of(tensor)
        described.flags = (
            flags
            | abi.PLACEMENT_UNKNOWN * placement.unknown
            | abi.ROW_PROJECTIONS * placement.row_projections
            | abi.INFINITY_ALLOWED * placement.infinity_allowed
        )
        self.last_id = self.writer.tensor(at, described)
        return self.last_id

    def describe(self, section: Section, attributes: Mapping[str, Value]) -> None:
        self.writer.describe(section, attributes)

    def declare_group(self, name: str, ranks: Sequence[int]) -> None:
        if self._groups.get(name) != tuple(ranks):
            self._groups[name] = tuple(ranks)
            self.writer.declare_group(name, ranks)

    def metric(self, name: str, value: float) -> None:
        self.writer.metric(self.at(Phase.NONE), name, value)

    def read_metric(self, name: str, scalar: Any) -> None:
        """It keeps its step, however late the device delivers it."""
        self.readbacks.read(
            scalar, functools.partial(self.writer.metric, self.at(Phase.NONE), name)
        )

    def left_out(self, what: str) -> None:
        if what in self._omissions:
            return
        self.describe(Section.HARDWARE, {f"left_out.{len(self._omissions)}": what})
        self._omissions.add(what)
        if self.rank == 0:
            print(f"rankscope: left out of the trace: {what}", file=sys.stderr)
