"""What the hooks ask about a job's parallel layout. `rankscope.placements` gives the answers.

Nothing here imports PyTorch. Tensors, modules and process groups are typed `Any`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

PADDING = -1

Value = int | float | str


class AxisRole(IntEnum):
    COLUMN = 0
    ROW = 1
    SAMPLE = 2
    POSITION = 3
    TOKEN = 4
    UNKEYED = 5


class Role(IntEnum):
    ACTIVATION = 0
    ACTIVATION_GRADIENT = 1
    PARAMETER = 2
    PARAMETER_GRADIENT = 3
    UPDATE = 4
    OPTIMIZER_STATE = 5
    DATA = 6
    CHOICE = 7
    LOCAL = 8


class Reduction(IntEnum):
    NONE = 0
    BEFORE = 1
    AFTER = 2


class Phase(IntEnum):
    NONE = 0
    DATA = 1
    FORWARD = 2
    BACKWARD = 3
    OPTIMIZER = 4


class Section(IntEnum):
    CONFIG = 0
    LAYOUT = 1
    COORDINATES = 2
    LIBRARIES = 3
    HARDWARE = 4


class Axis(NamedTuple):
    """One axis of a local piece, as RankscopeAxis. Its size and stride come from the tensor."""

    role: AxisRole = AxisRole.COLUMN
    extent: int = 0  # 0 means the local size.
    ranges: tuple[tuple[int, int], ...] = ()  # (start or PADDING, length)
    indices: Any = None  # Instead of ranges: a contiguous int64 CPU tensor.


class Placement(NamedTuple):
    """Hashable, so that the C structs for equal placements are built once."""

    axes: tuple[Axis, ...] = ()
    replicated_over: str = ""  # Declared group names, with commas.
    partial_over: str = ""
    scale: float = 1.0
    unknown: bool = False
    row_projections: bool = False
    infinity_allowed: bool = False


class Piece(NamedTuple):
    """A plain strided tensor, or a view of one, with one axis for each of the placement's."""

    tensor: Any
    placement: Placement
    role: Role | None = None  # Replaces the role that the hooks would give.
    name: str | None = None  # Replaces the name, as in `tokens` or `input:received`.
    reduction: Reduction | None = None


class Call(NamedTuple):
    """One call of a module."""

    module: Any
    site: str
    parent: Call | None


class Host(Protocol):
    """What a layout may ask of the recording."""

    rank: int
    world_size: int

    @property
    def step(self) -> int: ...

    @property
    def microbatch(self) -> int:
        """Counts top-level forward passes within the step, from 0."""

    def describe(self, section: Section, attributes: Mapping[str, Value]) -> None: ...

    def declare_group(self, name: str, ranks: Sequence[int]) -> None:
        """Declaring a name again with the same ranks costs nothing."""

    def record(self, piece: Piece, name: str, site: str, phase: Phase = Phase.NONE) -> int:
        """Records one more tensor in the current scope, and returns its id."""

    def metric(self, name: str, value: float) -> None: ...

    def left_out(self, what: str) -> None:
        """Says once, in the header and on standard error, what the trace lacks."""

    def when_imported(self, module: str, action: Callable[[Any], None]) -> None:
        """Calls `action(module)` now, or as soon as the job has imported it."""

    def gradients_reduced(self) -> None:
        """Records every reduced gradient now, instead of just before the optimizer's step."""

    def end_step(self) -> None:
        """Records the parameters and ends the step. An optimizer's step does this by itself."""


class Layout(Protocol):
    """Made by `rankscope.placements.create(host, rules_path)` at the first module call.

    An exception from any method stops the recording, never the job. Tensor operations inside these
    methods are not recorded, and run under `no_grad`.
    """

    def add_model(self, root: Any) -> Iterable[tuple[Any, str]]:
        """Names an unknown module that was called at top level, and all modules inside it.

        A wrapper such as DDP shares the site "" with the model. The hooks record a site once when
        calls of that name nest, show "" as `model`, and tell further models apart by a prefix.
        """

    def continues_model(self, root: Any) -> bool:
        """It is a later virtual stage of a model that is known already, and needs no prefix."""

    def inside_step(self) -> bool:
        """An optimizer's step is running whose beginning and end the layout reports itself."""

    def parameters(self, root: Any) -> Iterable[tuple[Any, str, str]]:
        """Each parameter once, with its site and name: `layers.3.mlp.fc1` and `weight`."""

    def begin_microbatch(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """A top-level forward pass begins. Called before its inputs are placed."""

    def activation(self, call: Call, name: str, tensor: Any) -> Piece | None:
        """Places `input`, `input1`, a keyword's name, `output`, `output1` or `output.logits`.

        Inputs are seen before the module's pre-hooks and outputs after its hooks. An input that is
        already recorded is not asked about. None leaves the tensor out.
        """

    def activation_gradient(
        self, call: Call, name: str, forward: Placement, gradient: Any
    ) -> Piece | None:
        """Places the gradient of a tensor that `activation` placed as `forward`.

        The hooks multiply the scale by that of a GradScaler.
        """

    def parameter(self, parameter: Any) -> Piece | list[Piece] | None:
        """A distributed optimizer's flat share of a matrix is several pieces."""

    def gradient(self, parameter: Any, gradient: Any | None) -> Piece | list[Piece] | None:
        """Places one backward pass's term, or, given None, finds the reduced gradient."""

    def group_name(self, group: Any) -> str | None:
        """The name that all members give a process group. None lets the hooks make one up."""

    def vocabulary(self, module: Any) -> int | None:
        """The real, whole vocabulary of an embedding; None for other modules."""

    def end_step(self) -> None: ...
