"""rankscope.h for ctypes. Tests compare the enumerations, sizes and offsets with the header's."""

import ctypes
import functools
import os
import shutil
import sys
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from enum import IntEnum
from pathlib import Path
from typing import Any

# `layout.py` has the enumerations that frameworks use too.
Level = IntEnum("Level", "DEFAULT EVENTS FINGERPRINT FULL", start=0)
ValueType = IntEnum("ValueType", "INTEGER REAL TEXT", start=0)
ScopeKind = IntEnum("ScopeKind", "REGION STEP MICROBATCH OPERATION", start=0)
RecordedBy = IntEnum("RecordedBy", "UNSTATED PROGRAM HOOKS", start=0)
Outcome = IntEnum("Outcome", "DONE ENQUEUED FAILED TIMED_OUT", start=0)
DeviceKind = IntEnum("DeviceKind", "CPU CUDA", start=0)
ReduceOp = IntEnum("ReduceOp", "NONE SUM MAX MIN AVERAGE PRODUCT OTHER", start=0)
DeathKind = IntEnum("DeathKind", "SIGNAL EXCEPTION OUT_OF_MEMORY PEER_FAILURE", start=0)
CollectiveKind = IntEnum(
    "CollectiveKind",
    "OTHER ALL_REDUCE ALL_GATHER REDUCE_SCATTER ALL_TO_ALL BROADCAST REDUCE GATHER SCATTER "
    "BARRIER SEND RECEIVE",
    start=0,
)
# Flags are plain integers, since IntFlag's operators are slow.
OPEN_CATCH_SIGNALS, OPEN_CLOSE_AT_EXIT, OPEN_READ_DEVICES = 1, 2, 4
OPEN_TRACE_KERNELS, OPEN_USE_OPENMP = 8, 16
TENSOR_ROW_PROJECTIONS, TENSOR_INFINITY_ALLOWED, TENSOR_PLACEMENT_UNKNOWN = 1, 4, 8
TENSOR_MAYBE_MASKED, TENSOR_SAME_AS_LAST, TENSOR_INHERITS_MASK = 16, 32, 64
TENSOR_UNWRITTEN, TENSOR_KEEP_VALUES, TENSOR_LOSS_SCALED = 128, 256, 512
WHEN_FULL_WAIT = 2
CLOSE_IN_USE = 2
MAX_AXES = 8

# By PyTorch's names, from 1.
DTYPES = (
    *("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int16", "uint16", "int32"),
    *("uint32", "int64", "bool", "float8_e4m3fn", "float8_e5m2"),
)


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [("struct_size", c_uint32), *((n, kind) for kind, names in runs for n in names.split())]


class Options(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "flags"),
        (c_char_p, "directory run_id"),
        (c_int32, "rank world_size attempt level"),
        (c_char_p, "steps sites ranks row_projection_sites"),
        (c_uint64, "ring_bytes segment_bytes capture_bytes"),
        (c_int32, "when_full traceback_descriptor"),
        (c_uint64, "max_bytes"),
        (c_int32, "recorded_by reserved"),
    )


class Attribute(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "type"),
        (c_char_p, "key"),
        (c_int64, "integer"),
        (c_double, "real"),
        (c_char_p, "text"),
    )


class Where(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "phase"),
        (c_int64, "step"),
        (c_int32, "microbatch"),
        (c_uint32, "call recompute_pass virtual_stage"),
        (c_char_p, "site"),
        (c_uint64, "scope"),
    )


class Scope(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "kind"),
        (c_char_p, "name"),
        (POINTER(c_uint64), "inputs"),
        (c_size_t, "input_count"),
        (c_uint64, "reduction_length"),
        (POINTER(Attribute), "attributes"),
        (c_size_t, "attribute_count"),
        (c_int32, "operation_class inputs_inferred"),
        (c_uint64, "unrecorded_inputs"),
    )


class Collective(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "kind"),
        (c_char_p, "group"),
        (c_uint64, "sequence"),
        (c_int32, "peer dtype reduce_op device_kind device_index reserved"),
        (pointer, "stream"),
        (c_uint64, "send_count receive_count"),
        (POINTER(c_uint64), "send_splits receive_splits"),
        (c_size_t, "split_count"),
        (POINTER(c_uint64), "inputs"),
        (c_size_t, "input_count"),
        (c_uint64, "timeout_ns"),
    )


class Completion(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "outcome"), (c_char_p, "message"), (c_uint64, "device_start_ns device_end_ns")
    )


class Candidate(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "refusal_count"), (c_char_p, "name"), (POINTER(c_char_p), "refusals")
    )


class Decision(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "reserved"),
        (c_char_p, "subject requested chosen"),
        (POINTER(Candidate), "candidates"),
        (c_size_t, "candidate_count"),
        (POINTER(Attribute), "attributes"),
        (c_size_t, "attribute_count"),
    )


class Axis(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "role"),
        (c_int64, "size stride extent"),
        (POINTER(c_int64), "ranges"),
        (c_size_t, "range_count"),
        (pointer, "indices"),
    )


class Tensor(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "flags"),
        (c_char_p, "name"),
        (pointer, "data"),
        (c_int32, "dtype role reduction device_kind device_index"),
        (c_uint32, "axis_count"),
        (POINTER(Axis), "axes"),
        (pointer, "stream"),
        (c_char_p, "replicated_over partial_over"),
        (c_double, "scale"),
        (pointer, "run_tasks pool"),
    )


class FailedCheck(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "reserved"),
        (c_char_p, "rule tensor message"),
        (POINTER(Attribute), "evidence"),
        (c_size_t, "evidence_count"),
    )


class Frame(ctypes.Structure):
    _fields_ = _fields((c_uint32, "line"), (c_char_p, "function file"), (c_uint64, "offset"))


class Death(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "kind signal reserved"),
        (c_char_p, "message"),
        (POINTER(Frame), "frames"),
        (c_size_t, "frame_count"),
    )


class Stall(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "reserved"),
        (c_uint64, "idle_ns"),
        (POINTER(Frame), "frames"),
        (c_size_t, "frame_count"),
    )


_AT = [pointer, POINTER(Where)]
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "last_error": (c_char_p, []),
    "open": (c_int32, [POINTER(Options), POINTER(pointer)]),
    "describe": (c_int32, [pointer, c_int32, POINTER(Attribute), c_size_t]),
    "declare_group": (c_int32, [pointer, c_char_p, POINTER(c_int32), c_size_t]),
    "omit": (c_int32, [pointer, c_char_p, c_char_p]),
    "flush": (c_int32, [pointer]),
    "close": (c_int32, [pointer, c_int32, c_uint32]),
    "begin_scope": (c_uint64, [*_AT, POINTER(Scope)]),
    "begin_collective": (c_uint64, [*_AT, POINTER(Collective)]),
    "end": (None, [*_AT, c_uint64, c_int32, c_char_p]),
    "complete": (None, [*_AT, c_uint64, POINTER(Completion)]),
    "decision": (None, [*_AT, POINTER(Decision)]),
    "wants_tensors": (c_int32, _AT),
    "tensor": (c_uint64, [*_AT, POINTER(Tensor), POINTER(c_uint32)]),
    "tensor_written": (None, [*_AT, c_uint64, POINTER(Tensor)]),
    "begin_batch": (None, [pointer]),
    "end_batch": (None, [pointer]),
    "open_device": (None, [pointer, c_int32, pointer]),
    "finish_devices": (None, [pointer]),
    "failed_check": (None, [*_AT, POINTER(FailedCheck)]),
    "metric": (None, [*_AT, c_char_p, c_double]),
    "death": (None, [*_AT, POINTER(Death)]),
    "stall": (None, [*_AT, POINTER(Stall)]),
    "pause_kernels": (None, [pointer, c_int32]),
    "own_kernels": (None, [pointer, c_int32]),
    "count_lost": (None, [pointer, c_uint64]),
    "list_holds": (c_int32, [c_char_p, c_int64]),
    "sites_match": (c_int32, [c_char_p, c_char_p]),
    "without_secrets": (c_char_p, [c_char_p, POINTER(c_char_p), c_size_t]),
}
# These can wait for a GPU, even for one that is stuck in a collective.
_BLOCKING = (
    *("tensor", "tensor_written", "end_batch"),
    *("open_device", "finish_devices", "pause_kernels", "close"),
)


def _find_library() -> str:
    if given := os.environ.get("RANKSCOPE_LIBRARY"):
        return given
    name = "librankscope.so.1"
    prefixes = [Path(__file__).parent]
    if program := shutil.which("rankscope"):
        prefixes.append(Path(program).resolve().parents[1])
    paths = (prefix / folder / name for prefix in prefixes for folder in ("lib", "lib64"))
    return next((str(path) for path in paths if path.exists()), name)


@functools.cache
def load() -> ctypes.PyDLL:
    """Most calls keep the interpreter lock, so threads can share structs and none races a close."""
    library, blocking = ctypes.PyDLL(_find_library()), ctypes.CDLL(_find_library())
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(blocking if name in _BLOCKING else library, f"rankscope_{name}")
        function.restype, function.argtypes = result, arguments
        setattr(library, f"rankscope_{name}", function)
    return library


def encode(text: str) -> bytes:
    return text.encode(errors="replace").replace(b"\0", b"?")


def last_error() -> str:
    return str(load().rankscope_last_error().decode(errors="replace"))


def _chosen(answer: int) -> bool:
    if answer < 0:
        raise ValueError(last_error())
    return answer == 1


def list_holds(numbers: str, number: int) -> bool:
    """For a list such as `0-2,100-/50`. An empty one holds all, and a bad one raises ValueError."""
    return _chosen(load().rankscope_list_holds(encode(numbers), number))


@functools.lru_cache(1 << 16)
def sites_match(patterns: str, site: str) -> bool:
    """Likewise for patterns such as `layers.*.attn.*,loss`."""
    return _chosen(load().rankscope_sites_match(encode(patterns), encode(site)))


def without_secrets(text: str) -> str:
    words = [encode(str(word)) for word in getattr(sys, "argv", ())]
    arguments = (c_char_p * len(words))(*words)
    clean = load().rankscope_without_secrets(encode(text), arguments, len(words))
    return str(clean.decode(errors="replace"))
