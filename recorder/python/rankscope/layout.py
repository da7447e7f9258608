"""Where a rank's piece of a tensor lies in the whole. Nothing here imports PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn

PADDING = -1

Value = int | float | str
Facts = Mapping[str, Value]
Refusals = Mapping[str, Sequence[str]]  # The reasons against each back end.


class AxisRole(IntEnum):
    COLUMN = 0
    ROW = 1
    SAMPLE = 2
    POSITION = 3
    TOKEN = 4
    UNKEYED = 5


Role = IntEnum(
    "Role",
    "ACTIVATION ACTIVATION_GRADIENT PARAMETER PARAMETER_GRADIENT "
    "UPDATE OPTIMIZER_STATE DATA CHOICE LOCAL BUFFER",
    start=0,
)
Reduction = IntEnum("Reduction", "NONE BEFORE AFTER", start=0)
Phase = IntEnum("Phase", "NONE DATA FORWARD BACKWARD OPTIMIZER", start=0)
Section = IntEnum("Section", "CONFIG LAYOUT COORDINATES LIBRARIES HARDWARE", start=0)
OperationClass = IntEnum(
    "OperationClass",
    "UNSTATED OTHER ATTENTION SOFTMAX RELU SMOOTH_RELU GATE DROPOUT KEY_PROJECTION",
    start=0,
)


class Axis(NamedTuple):
    """One axis of a local piece, as RankscopeAxis. Its size and stride come from the tensor."""

    role: AxisRole = AxisRole.COLUMN
    extent: int = 0  # 0 means the local size.
    ranges: tuple[tuple[int, int], ...] = ()  # (start or PADDING, length)
    indices: Tensor | None = None  # Instead of ranges: a contiguous int64 CPU tensor.


class Placement(NamedTuple):
    """Hashable, so that the C structs for equal placements are built once."""

    axes: tuple[Axis, ...] = ()
    replicated_over: str = ""  # Declared group names, with commas.
    partial_over: str = ""
    scale: float = 1.0
    unknown: bool = False
    row_projections: bool = False
    infinity_allowed: bool = False


class Placed(NamedTuple):
    """A plain strided tensor, or a view of one, with one axis for each of the placement's."""

    tensor: Tensor
    placement: Placement
    role: Role | None = None  # Replaces the role that the hooks would give.
    name: str | None = None  # Replaces the name, as with `tokens`.

    def with_placement(self, **changes: Any) -> Placed:
        return self._replace(placement=self.placement._replace(**changes))


class ModuleCall(NamedTuple):
    """One call of a module."""

    module: nn.Module | None  # None for the script, and for a block of code in `rankscope.scope`.
    site: str
    parent: ModuleCall | None
