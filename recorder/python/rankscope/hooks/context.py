"""What all hooks share: the current place, the recording of one tensor, and the guard."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .. import _abi as abi
from .. import _torch_private as private
from .._abi import Outcome, Where, encode
from .._conventions import SCRIPT_SITE, TensorNames
from .._refusal import refuse_if_changed
from .._settings import Identity, Settings
from .._writer import Writer, describe_backend, describe_tensor, where
from ..frameworks import all_frameworks
from ..layout import Facts, Phase, Placed, Reduction, Refusals, Role, Section
from . import devices
from .frame import Frame
from .in_flight import InFlight
from .layouts import Layouts
from .partials import Partials
from .readbacks import Readbacks
from .values import Memory, is_readable, message_of

_Result = TypeVar("_Result")

DTYPES = {getattr(torch, name, None): code for code, name in enumerate(abi.DTYPES, 1)}
_MOST_DESCRIPTIONS = 8192
# A call number holds the repetitions of one record above this bit.
_REPEAT_SHIFT = 16


class Context:
    """Also the frameworks' `Host`."""

    def __init__(self, writer: Writer, settings: Settings, identity: Identity):
        self.active = True
        self.writer = writer
        self.settings = settings
        self.frameworks = all_frameworks()
        self.rank, self.world_size = identity
        # What precedes the first forward pass counts as step 0, so that all ranks agree on it.
        self.step = 0
        self.step_scope = 0
        self.microbatch = 0
        self.loss_scale: Any = None  # The step's, as a tensor, if it has one.
        self.grad_enabled = True  # As the job had it when it reached the hook.
        self.stack: list[Frame] = []
        # The operation in progress outside any module: loss, backward pass or optimizer.
        self.top_level: Where | None = None
        self._last = (0, 0)  # The id of the latest tensor, and its thread.
        self.thread = 0  # The one that calls the modules.
        # How often a hook has run, and in which thread last.
        self.runs = self.last_thread = 0
        self.paused = False  # While a CUDA graph is captured, or a library makes a dry run.
        self.polling = threading.Lock()  # The monitor is asking the devices.
        self.dictate: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = lambda _, own: own
        self.readbacks = Readbacks()
        self.in_flight = InFlight(writer)
        self.memory = Memory()
        self.layouts = Layouts(self)
        self._descriptions: dict[Any, abi.Tensor] = {}
        self._repeats: dict[Any, int] = {}
        self._groups: dict[str, tuple[int, ...]] = {}
        self.partials = Partials(self.rank, self._groups.get)
        self._omissions: set[str] = set()
        self._batched: list[torch.Tensor] | None = None
        self._unwritten: list[tuple[torch.Tensor, Callable[[], None]]] = []

    def run(self, action: Callable[..., _Result], *args: Any) -> _Result | None:
        """The guard: runs the recorder's code unseen by autograd, the compiler and the job's modes.

        An error stops the recording and never reaches the job, unless it is the job's own.
        """
        if not self.active or self.paused:
            return None
        self.runs += 1
        self.last_thread = threading.get_ident()
        try:
            compiler = private.compiler_callback()
            self.grad_enabled = grad_enabled = torch.is_grad_enabled()
            with private.without_torch_function():
                if compiler is not None:
                    private.set_eval_frame(None)
                try:
                    private.set_grad_enabled(False)
                    self.writer.own_kernels(True)
                    if not private.dispatch_mode_count():
                        return action(*args)
                    with private.without_dispatch_modes():
                        return action(*args)
                finally:
                    self.writer.own_kernels(False)
                    private.set_grad_enabled(grad_enabled)
                    if compiler is not None:
                        private.set_eval_frame(compiler)
        except Exception as error:
            if devices.is_error_of_job(error):
                raise
            self.fail(error)
            return None

    def is_eager(self, or_compiled: bool = False) -> bool:
        """The job computes on real tensors. Asked before `run`, which hides the tracers' modes."""
        try:
            watched = not or_compiled and private.compiler_callback() is not None
            return self.active and not watched and not private.is_tracing()
        except Exception as error:
            self.fail(error)
            return False

    def fail(self, error: Exception) -> None:
        """A lost record keeps the trace from being judged as complete."""
        if not self.active:
            return
        self.active = False
        last = traceback.extract_tb(error.__traceback__)[-1]
        why = f"{message_of(error)} ({last.filename}:{last.lineno})"
        self.writer.count_lost()
        self.writer.omit(f"everything after a point in step {self.step}", why)
        refuse_if_changed(self.settings, why)
        said = f"rankscope: rank {self.rank} stops recording, and the job goes on. {why}"
        print(said, file=sys.stderr)

    def at(self, phase: Phase, site: bytes = b"", microbatch: int = -1) -> Where:
        return where(phase, self.step, site, self.step_scope, microbatch)

    def here(self) -> Where:
        """A copy of the current place."""
        current = self.stack[-1].at if self.stack else self.top_level
        if current is None:
            return self.at(Phase.NONE, SCRIPT_SITE)
        return Where.from_buffer_copy(current)

    def end_top_level(self, outcome: int = Outcome.DONE, message: str = "") -> None:
        at, self.top_level = self.top_level, None
        if at is not None:
            self.writer.end(at, at.scope, outcome, message)

    def begin_operation(self, frame: Frame, inputs: Sequence[int]) -> None:
        """The frame's forward code goes on, from these records."""
        self.end_operation(frame)
        frame.at.scope = frame.region or frame.outer
        frame.at.scope = frame.operation = self.writer.begin_operation(
            frame.at, frame.name, frame.operation_class, inputs, frame.reduction_length
        )

    def end_operation(self, frame: Frame, outcome: int = Outcome.DONE, message: str = "") -> None:
        if frame.operation:
            self.writer.end(frame.at, frame.operation, outcome, message)
            frame.operation = 0

    def number_repeat(self, at: Where, name: str) -> None:
        """Gives `at` another call number each time that it would name the same record."""
        key = (at.site, name, at.phase, at.microbatch, at.virtual_stage, at.call, at.recompute_pass)
        count = self._repeats[key] = self._repeats.get(key, -1) + 1
        at.call += count << _REPEAT_SHIFT

    def forget_step(self) -> None:
        self._repeats.clear()
        self.partials.clear()
        self.loss_scale = None

    def record(
        self,
        at: Where,
        name: str,
        piece: Placed,
        role: Role,
        *,
        reduction: Reduction = Reduction.NONE,
        flags: int = 0,
        loss_scaled: bool = False,
    ) -> int:
        """The piece's own role wins. Returns 0 if nothing was recorded."""
        tensor, placement = piece.tensor, piece.placement
        if not is_readable(tensor) or tensor.dtype not in DTYPES or tensor.ndim > abi.MAX_AXES:
            self.omit("tensors that are sparse, nested, complex, or on neither CPU nor CUDA")
            return 0
        # Other threads run while the library reads a description.
        key = (placement, tensor.shape, tensor.stride(), tensor.dtype, threading.get_ident())
        described = self._descriptions.get(key)
        if described is None:
            if len(self._descriptions) == _MOST_DESCRIPTIONS:
                self._descriptions.clear()
            described = self._descriptions[key] = describe_tensor(*key[:3], DTYPES[tensor.dtype])
        described.name = encode(name)
        described.data = tensor.data_ptr()
        described.role = role if piece.role is None else piece.role
        described.reduction = reduction
        described.scale = placement.scale
        described.device_kind, described.device_index, described.stream = devices.stream_of(tensor)
        described.flags = (
            flags
            | abi.TENSOR_PLACEMENT_UNKNOWN * placement.unknown
            | abi.TENSOR_ROW_PROJECTIONS * placement.row_projections
            | abi.TENSOR_INFINITY_ALLOWED * placement.infinity_allowed
            | abi.TENSOR_LOSS_SCALED * (loss_scaled and self.loss_scale is not None)
        )
        if self._batched is not None and not devices.on_host(tensor):
            self._batched.append(tensor)
        if self.in_flight.is_unwritten(tensor):
            return self._record_unwritten(Where.from_buffer_copy(at), described, piece)
        made = self.writer.tensor(at, described)
        self._last = (made, threading.get_ident())
        return made

    @contextlib.contextmanager
    def in_one_batch(self) -> Iterator[None]:
        """A GPU reads the tensors only at the end, and a piece may be a copy that nobody holds."""
        self.writer.begin_batch()
        self._batched = []
        try:
            yield
        finally:
            self.writer.end_batch()
            self._batched = None

    def is_last(self, made: int) -> bool:
        """The library remembers each thread's last fingerprint."""
        return made != 0 and self._last == (made, threading.get_ident())

    def _record_unwritten(self, at: Where, shared: abi.Tensor, piece: Placed) -> int:
        described = abi.Tensor.from_buffer_copy(shared)
        described.flags &= ~abi.TENSOR_SAME_AS_LAST
        described.flags |= abi.TENSOR_UNWRITTEN
        site, name = at.site, shared.name
        at.site, described.name = site, name  # A copy of a struct does not own its strings.
        made = self.writer.tensor(at, described)

        def read(_owners: object = (shared, piece)) -> None:
            described.flags &= ~abi.TENSOR_UNWRITTEN
            described.stream = devices.stream_of(piece.tensor)[2]
            self.writer.tensor_written(at, made, described)
            self._last = (0, 0)

        self._last = (0, 0)
        self.once_written(piece.tensor, read)
        return made

    def once_written(self, tensor: torch.Tensor, read: Callable[[], None]) -> None:
        """Reads it now, or once the job has waited for it. An earlier wait would change the job."""
        if self.in_flight.is_unwritten(tensor):
            self._unwritten.append((tensor, read))
        else:
            read()

    def read_written(self) -> None:
        waiting, self._unwritten = self._unwritten, []
        for tensor, read in waiting:
            self.once_written(tensor, read)

    def record_forward(self, piece: Placed, name: str, site: str) -> None:
        at = self.here()
        at.phase, at.site, at.microbatch = Phase.FORWARD, encode(site or "model"), self.microbatch
        if self.stack and self.stack[-1].evaluating:
            name = TensorNames.EVALUATION + name
        self.number_repeat(at, name)
        self.record(at, name, piece, Role.ACTIVATION)

    def record_backend(
        self, allowed: Sequence[str], chosen: str, refusals: Refusals, problem: Facts
    ) -> None:
        self.writer.decision(self.here(), describe_backend(allowed, chosen, refusals, problem))

    def describe(self, section: Section, attributes: Facts) -> None:
        self.writer.describe(section, attributes)

    def declare_group(self, name: str, ranks: Sequence[int]) -> None:
        if self._groups.get(name) != tuple(ranks):
            self._groups[name] = tuple(ranks)
            self.writer.declare_group(name, ranks)

    def has_peers(self, group: str) -> bool:
        return len(self._groups.get(group, ())) > 1

    def read_metric(self, name: str, scalar: torch.Tensor) -> None:
        """It keeps its step, however late the device delivers it."""
        at = self.at(Phase.NONE)
        self.readbacks.read(scalar, functools.partial(self.writer.metric, at, name))

    def omit(self, what: str, why: str = "") -> None:
        """Says once, in the header and on standard error, what the trace lacks."""
        if what not in self._omissions:
            self._omissions.add(what)
            self.writer.omit(what, why)
            if self.rank == 0:
                line = f"{what} ({why})" if why else what
                print(f"rankscope: left out of the trace: {line}", file=sys.stderr)

    def supports(self, feature: str) -> bool:
        """This PyTorch has the private names for a feature. If not, the trace says so."""
        if feature in private.missing:
            self.omit(feature, private.missing[feature])
        return feature not in private.missing


private.never_compiled(Context.run)
private.never_compiled(Context.is_eager, nor_its_callees=True)
private.never_compiled(Context.fail, nor_its_callees=True)
