"""Every collective, seen where all callers meet: at the dispatcher's `c10d` operators.

DDP's C++ reducer, FSDP, functional collectives and compiled code all pass through them.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _abi as abi
from .._abi import Kind, Where
from .._secrets import without_secrets
from .._writer import array, encode, make
from ..layout import Layout, Phase, Role
from .backward import in_backward
from .context import DTYPES, Context, unplaced
from .values import Memory, device_of, is_readable, message_of, tensors_in


class Operator(NamedTuple):
    """The positions of the arguments that are sent and received."""

    kind: Kind
    sent: int | None
    received: int | None


OPERATORS = {
    "allreduce_": Operator(Kind.ALL_REDUCE, 0, 0),
    "allreduce_coalesced_": Operator(Kind.ALL_REDUCE, 0, 0),
    "allgather_": Operator(Kind.ALL_GATHER, 1, 0),
    "_allgather_base_": Operator(Kind.ALL_GATHER, 1, 0),
    "allgather_coalesced_": Operator(Kind.ALL_GATHER, 1, 0),
    "allgather_into_tensor_coalesced_": Operator(Kind.ALL_GATHER, 1, 0),
    "reduce_scatter_": Operator(Kind.REDUCE_SCATTER, 1, 0),
    "_reduce_scatter_base_": Operator(Kind.REDUCE_SCATTER, 1, 0),
    "reduce_scatter_tensor_coalesced_": Operator(Kind.REDUCE_SCATTER, 1, 0),
    "alltoall_": Operator(Kind.ALL_TO_ALL, 1, 0),
    "alltoall_base_": Operator(Kind.ALL_TO_ALL, 1, 0),
    "broadcast_": Operator(Kind.BROADCAST, 0, 0),
    "reduce_": Operator(Kind.REDUCE, 0, 0),
    "gather_": Operator(Kind.GATHER, 1, 0),
    "scatter_": Operator(Kind.SCATTER, 1, 0),
    "barrier": Operator(Kind.BARRIER, None, None),
    "monitored_barrier_": Operator(Kind.BARRIER, None, None),
    "send": Operator(Kind.SEND, 0, None),
    "recv_": Operator(Kind.RECEIVE, None, 0),
    "recv_any_source_": Operator(Kind.OTHER, None, 0),
}
# From c10d's numbers for sum, average, product, min and max.
_REDUCE_OPS = {0: 1, 1: 4, 2: 5, 3: 3, 4: 2}
_OTHER_REDUCE_OP = 6
# Code that moves buckets of gradients or weights, which are recorded one by one elsewhere.
_BUCKET_CODE = ("/nn/parallel/", "/ddp_comm_hooks/", "/distributed/fsdp/", "/core/distributed/")
# Our own frames, and those that the finer mode's dispatch adds.
_PLUMBING = ("/rankscope/_hooks/", "/torch/_ops.py", "/torch/_compile.py", "/_dynamo/eval_frame.py")
_POLL_SECONDS = 0.1


class Pending(NamedTuple):
    at: Where
    id: int
    enqueued: bool
    # Asks without waiting. Raises the error that ended the call, if there was one.
    is_done: Callable[[], bool]
    storages: frozenset[int]
    work: Any


def outcome_of(error: BaseException) -> int:
    text = str(error).lower()
    return abi.TIMED_OUT if "timed out" in text or "timeout" in text else abi.FAILED


def _moves_buckets() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and any(part in frame.f_code.co_filename for part in _PLUMBING):
        frame = frame.f_back
    # DDP's reducer is called by the autograd engine, with no Python in between.
    if frame is None or frame.f_code.co_name == "_engine_run_backward":
        return True
    for _ in range(5):
        if frame is None:
            break
        if any(part in frame.f_code.co_filename for part in _BUCKET_CODE):
            return True
        if "/torch/" not in frame.f_code.co_filename:
            break
        frame = frame.f_back
    return False


def _flat(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in _flat(item)]


def _splits(tensors: list[Any], rows: Sequence[int] | None, members: int) -> Any:
    """In elements. `rows` is None for a list of tensors, and empty for equal parts."""
    if rows is None:
        return array(ctypes.c_uint64, [tensor.numel() for tensor in tensors])
    total = tensors[0].numel()
    width = total // max(sum(rows), 1)
    return array(ctypes.c_uint64, [n * width for n in rows] or [total // members] * members)


def _watcher_of(work: Any) -> Callable[[], bool]:
    """DDP waits for the future, which is done a moment before the work says so."""
    try:
        future = work.get_future()
    except RuntimeError:
        return lambda: bool(work.is_completed())

    def is_done() -> bool:
        if not future.done():
            return False
        future.wait()
        return True

    return is_done


class Collectives:
    def __init__(self, context: Context, layout: Layout, memory: Memory):
        self._context = context
        self._layout = layout
        self._memory = memory
        self._groups: dict[str, tuple[bytes, list[int]]] = {}
        self._sequences: dict[tuple[bytes, int, int], int] = {}
        self._pending: dict[int, Pending] = {}
        self._poller: threading.Thread | None = None
        self._stopping = threading.Event()
        self.before_transfer: Callable[[], None] = lambda: None

    def forget_groups(self) -> None:
        self._groups.clear()

    def _name(self, group: Any) -> tuple[bytes, list[int]]:
        key = group.group_name
        if key not in self._groups:
            ranks = dist.get_process_group_ranks(group)
            name = self._layout.group_name(group)
            if name is None and group is dist.group.WORLD:
                name = "world"
            elif name is None:
                name = group.group_desc if group.group_desc != "undefined" else f"group{key[:8]}"
            if any(encode(name) == taken for taken, _ in self._groups.values()):
                name = f"{name}#{key[:8]}"
            self._context.declare_group(name, ranks)
            self._groups[key] = (encode(name), ranks)
        return self._groups[key]

    def _place(self, kind: Kind, buckets: bool) -> Where:
        """The reader takes calls from different places for different calls, so be sparing."""
        context = self._context
        at = context.here()
        if context.thread not in (0, threading.get_ident()) and not in_backward() and not buckets:
            return context.at(Phase.NONE, b"script")
        if context.stack and not (buckets and context.stack[-1].depth == 1):
            if context.stack[-1].evaluating:
                at.microbatch = -1
        elif buckets and at.phase != Phase.OPTIMIZER:
            reduces = kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER)
            at.phase = Phase.BACKWARD if reduces else Phase.NONE
            at.site, at.microbatch = b"gradients" if reduces else b"weights", -1
        elif at.phase == Phase.FORWARD or at.site == b"loss":
            at.phase, at.site, at.microbatch = Phase.NONE, b"script", -1
        return at

    def begin(self, operator: Operator, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Returns what `issued` or `failed` needs."""
        context, kind = self._context, operator.kind
        sent, received = ([] if at is None else _flat(args[at]) for at in operator[1:])
        sample = [*sent, *received, *_flat(args[0])][0]
        if sample.is_meta:
            return None
        if kind == Kind.OTHER:
            context.left_out("which rank a receive from any source heard")
            return None
        group = dist.ProcessGroup.unbox(named["process_group"])
        name, ranks = self._name(group)
        other = next((named[key] for key in ("dst", "src", "root_rank") if key in named), None)
        peer = -1 if other is None else ranks[other]
        paired = kind in (Kind.SEND, Kind.RECEIVE)
        if paired and sample.is_floating_point():
            self.before_transfer()
        key = (name, kind, peer) if paired else (name, 0, 0)
        sequence = self._sequences[key] = self._sequences.get(key, -1) + 1
        buckets = _moves_buckets()
        call = make(
            abi.Collective,
            kind=kind,
            group=name,
            sequence=sequence,
            peer=peer,
            dtype=0 if kind == Kind.BARRIER else DTYPES.get(sample.dtype, 0),
            send_count=sum(tensor.numel() for tensor in sent),
            receive_count=sum(tensor.numel() for tensor in received),
        )
        call.device_kind, call.device_index, call.stream = device_of(sample)
        if "reduce_op" in named:
            call.reduce_op = _REDUCE_OPS.get(named["reduce_op"].op(), _OTHER_REDUCE_OP)
        if kind == Kind.ALL_TO_ALL:
            sends = _splits(sent, named.get("input_split_sizes"), len(ranks))
            receives = _splits(received, named.get("output_split_sizes"), len(ranks))
            call.send_splits, call.receive_splits = sends, receives
            call.split_count = min(len(sends), len(receives))
        has_data = kind not in (Kind.BROADCAST, Kind.SCATTER) or peer == context.rank
        inputs = [self._payload(tensor) for tensor in sent[:8] if has_data and not buckets]
        call.inputs, call.input_count = array(ctypes.c_uint64, inputs), len(inputs)
        for tensor in received:
            self._memory.forget(tensor)
        at = self._place(kind, buckets)
        waits = not named.get("async_op", True) and not sample.is_cuda
        return at, context.writer.begin_collective(at, call), waits, paired, sample, received

    def _payload(self, tensor: Any) -> int:
        """Without this, a NaN that no module has returned would first be seen on every member."""
        context = self._context
        at = context.here()
        computing = at.phase in (Phase.FORWARD, Phase.BACKWARD)
        if not computing or not tensor.is_floating_point() or not is_readable(tensor):
            return 0
        if known := self._memory.notes_on(tensor, at.microbatch).get("id"):
            return int(known)
        if not context.writer.wants_tensors(at):
            return 0
        context.number_repeat(at, "payload")
        return context.record(
            at, "payload", unplaced(tensor), Role.LOCAL, flags=abi.INFINITY_ALLOWED
        )

    def failed(self, begun: Any, error: BaseException) -> None:
        self._context.writer.end(begun[0], begun[1], outcome_of(error), message_of(error))

    def issued(self, begun: Any, result: Any) -> None:
        at, made, waits, paired, sample, received = begun
        boxed = result[-1] if isinstance(result, tuple) else result
        work: Any = None if boxed is None else dist.Work.unbox(boxed)
        if made == 0 or (work is None and not sample.is_cuda):
            self._context.writer.end(at, made)
            return
        if not waits:
            self._context.writer.end(at, made, abi.ENQUEUED)
        if sample.is_cuda and work is None:
            # NCCL ran it on the current stream.
            work = torch.cuda.Event()
            work.record()
            is_done = work.query
        else:
            is_done = work.is_completed if sample.is_cuda or paired else _watcher_of(work)
        storages = frozenset(t.untyped_storage()._cdata for t in received if is_readable(t))
        # On a device, a wait only orders streams, and says nothing about completion.
        key = -made if sample.is_cuda else id(work)
        self._pending[key] = Pending(at, made, not waits, is_done, storages, work)
        if self._poller is None:
            self._poller = threading.Thread(
                target=self._keep_polling, name="rankscope", daemon=True
            )
            self._poller.start()

    def finish(self, key: int, error: BaseException | None = None) -> None:
        pending = self._pending.pop(key, None)
        if pending is None:
            return
        outcome = abi.DONE if error is None else outcome_of(error)
        message = "" if error is None else without_secrets(str(error))
        writer = self._context.writer
        (writer.complete if pending.enqueued else writer.end)(
            pending.at, pending.id, outcome, message
        )

    def delivered(self, value: Any) -> None:
        """A functional collective's result has been waited for."""
        for _, tensor in tensors_in(value, ""):
            if tensor.is_cpu and is_readable(tensor):
                storage = tensor.untyped_storage()._cdata
                for key, pending in list(self._pending.items()):
                    if storage in pending.storages:
                        self.finish(key)

    def poll(self) -> None:
        """C++ callers wait out of sight, and devices finish by themselves."""
        if self._context.paused or not self._pending:
            return
        for key, pending in list(self._pending.items()):
            try:
                if pending.is_done():
                    self.finish(key)
            except RuntimeError as error:
                self.finish(key, error)

    def _keep_polling(self) -> None:
        """A rank that hangs reaches no hook, and its finished calls must not look open."""
        while not self._stopping.wait(_POLL_SECONDS):
            self.poll()

    def stop(self) -> None:
        self._stopping.set()
        if self._poller is not None:
            self._poller.join()
        self.poll()
        self._pending.clear()
