"""What a framework tells the hooks, and what it may ask of them.

To add a framework, add one module to `frameworks/` that defines `FRAMEWORK = Framework(...)`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from ._settings import Settings
from .layout import Facts, ModuleCall, OperationClass, Placed, Placement, Refusals, Section
from .placements.batch import Batch, TokenShape


class Patch(NamedTuple):
    """Applied when the job imports `module`. If that fails, the trace states `omission`."""

    module: str
    names: Sequence[str]  # Dotted, within the module.
    # Runs in their place while recording, as `hook(host, original, *args, **kwargs)`. It calls the
    # original once, and does all else through `host.run`.
    hook: Callable[..., Any]
    omission: str


class StepCounter(NamedTuple):
    """A method that a framework calls before it trains, and after it has loaded a checkpoint."""

    module: str
    owner: str
    method: str
    steps_done: Callable[..., int]  # Given the method's arguments.


@dataclass
class Wrapping:
    """What a model's wrappers say about the layout, in ranks and parameter ids."""

    data: list[int] = field(default_factory=list)
    tensor: list[int] = field(default_factory=list)
    # Those whose gradients a wrapper averages over `data`.
    averaged: set[int] = field(default_factory=set)
    # Flattened, or exempted from the wrapper's care.
    opaque: set[int] = field(default_factory=set)
    # The mesh dimension of `tensor`, for each parameter that lies on one.
    tensor_dimension: dict[int, int] = field(default_factory=dict)
    unknown: bool = False  # A wrapper could not be read.


class Framework(NamedTuple):
    """Declaring one imports nothing of it: classes and modules are named by their dotted paths."""

    packages: tuple[str, ...] = ()  # The header gives their versions.
    # "Class.attribute" of modules that only wrap the one in that attribute, and add no site.
    wrappers: tuple[str, ...] = ()
    # Parts of the paths of code that moves buckets of gradients or weights.
    bucket_code: tuple[str, ...] = ()
    patches: tuple[Patch, ...] = ()
    step_counters: tuple[StepCounter, ...] = ()
    # By module, functions whose passes and steps are no training. A version may have only some.
    dry_runs: Mapping[str, Sequence[str]] = {}
    # Base classes of optimizers whose `step` unscales and clips, and then updates copies.
    optimizers: tuple[str, ...] = ()
    layouts: tuple[type[Layout], ...] = ()
    wrapping_finders: tuple[Callable[[Host, nn.Module, Wrapping], None], ...] = ()
    # Layers whose weight has the output features in its second axis.
    transposed_layers: tuple[str, ...] = ()
    # Prefixes of the Python modules whose embeddings are never cut by hand.
    whole_embeddings: tuple[str, ...] = ()
    # Where a mixture of experts keeps the number of experts for each token.
    top_k_attributes: tuple[str, ...] = ()
    # Given a stack of experts and the router's choices: the row that each choice has inside it.
    expert_row_finders: tuple[Callable[[nn.Module, Tensor], Tensor | None], ...] = ()
    # For module classes, and modules of functions, whose code does not show what they do.
    operation_classes: Mapping[str, OperationClass] = {}
    # The conventional name of each argument that `explain` checks.
    checked_arguments: Mapping[str, str] = {}
    # The trace's name for each `ProcessGroup.group_desc`.
    group_names: Mapping[str, str] = {}


class Host(Protocol):
    """The recording."""

    rank: int
    world_size: int
    microbatch: int  # Counts top-level forward passes within the step, from 0.
    settings: Settings
    frameworks: Framework  # All of them, joined.
    # Given a router's scores and the experts that they would choose: those that the job will use.
    dictate: Callable[[Tensor, Tensor], Tensor]

    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        """Calls `action` so that its errors stop the recording, and not the job."""

    def describe(self, section: Section, attributes: Facts) -> None: ...

    def declare_group(self, name: str, ranks: Sequence[int]) -> None: ...

    def omit(self, what: str, why: str = "") -> None: ...

    def record_forward(self, piece: Placed, name: str, site: str) -> None:
        """Records one more tensor in the current scope."""

    def record_backend(
        self, allowed: Sequence[str], chosen: str, refusals: Refusals, problem: Facts
    ) -> None:
        """Records which back end of attention was chosen, and why the others were not."""


# A parameter with its site and name: `layers.3.mlp.fc1` and `weight`.
NamedParameter = tuple[Tensor, str, str]
# Every module of a model with its site, and each parameter once.
Model = tuple[list[tuple[nn.Module, str]], list[NamedParameter]]


class Layout(Protocol):
    """Says where each tensor of a model lies in the whole. Its methods run inside `Host.run`."""

    # Of the layouts that fit a model, the highest gets it.
    precedence: ClassVar[int] = 0

    def __init__(self, host: Host, root: nn.Module | None): ...

    @staticmethod
    def fits(host: Host, root: nn.Module | None) -> bool:
        """None asks for a layout that takes whatever belongs to no model."""
        return True

    @staticmethod
    def describes_process() -> bool:
        """The job made its groups through this framework, so other layouts must not guess them."""
        return False

    def add_model(self, root: nn.Module) -> Model:
        """A wrapper such as DDP shares the site "" with the model. The trace calls it `model`."""

    def continues_model(self, root: nn.Module) -> bool:
        """It is a later virtual stage of a model that is known already, and needs no prefix."""
        return False

    def holds(self, parameter: Tensor) -> bool:
        return True

    def begin_microbatch(
        self, call: ModuleCall, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """A top-level forward pass begins. Called before its inputs are placed."""

    def activation(self, call: ModuleCall, name: str, tensor: Tensor) -> Placed | None:
        """Places `input`, `input1`, a keyword's name, `output`, `output1` or `output.logits`.

        Inputs are seen before the module's pre-hooks and outputs after its hooks. An input that is
        already recorded is not asked about. None leaves the tensor out.
        """

    def activation_gradient(
        self, call: ModuleCall, name: str, forward: Placement, gradient: Tensor
    ) -> Placed:
        """Places the gradient of a tensor that `activation` placed as `forward`.

        The hooks multiply the scale by that of a GradScaler.
        """

    def parameter(self, parameter: Tensor) -> list[Placed]:
        """A distributed optimizer's flat share of a matrix is several pieces."""

    def master(self, parameter: Tensor) -> tuple[Tensor, Tensor] | None:
        """The more precise copy that an optimizer updates, and the same elements of the weight."""
        return None

    def beside(self, parameter: Tensor, tensor: Tensor) -> Placed:
        """Places what an optimizer holds for a parameter: a master, a gradient or a moment."""

    def gradient(self, parameter: Tensor, gradient: Tensor | None) -> list[Placed]:
        """Places one backward pass's term, or, given None, finds the reduced gradient."""

    def is_router(self, module: nn.Module) -> bool:
        """It scores the experts for each token. A linear layer leaves the choice to its block."""

    def tokens_of(self, shape: Sequence[int]) -> tuple[Batch, TokenShape] | None:
        """The microbatch in progress, and where a router's scores of this shape have its tokens."""

    def batch(self) -> Batch | None:
        """The microbatch in progress, if its samples are known."""

    def vocabulary(self, module: nn.Module) -> int | None:
        """The real, whole vocabulary of an embedding; None for other modules."""

    def end_step(self) -> None: ...
