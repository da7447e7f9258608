"""rankscope.h for ctypes. A test compares the sizes and offsets with the header's."""

from __future__ import annotations

import ctypes
import os
import shutil
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from enum import IntEnum
from pathlib import Path
from typing import Any

LEVELS = {"": 0, "events": 1, "fingerprint": 2, "full": 3}
CATCH_SIGNALS, CLOSE_AT_EXIT, READ_DEVICES, TRACE_KERNELS, USE_OPENMP = 1, 2, 4, 8, 16
CPU, CUDA = 0, 1
REGION, STEP, MICROBATCH, OPERATION = range(4)
DONE, ENQUEUED, FAILED, TIMED_OUT = range(4)
EXCEPTION, OUT_OF_MEMORY, PEER_FAILURE = 1, 2, 3
ROW_PROJECTIONS, INFINITY_ALLOWED, PLACEMENT_UNKNOWN, MAYBE_MASKED, SAME_AS_LAST = 1, 4, 8, 16, 32
SAW_ALLOWED_INFINITY = 4
MAX_AXES = 8

# By PyTorch's names, from 1.
DTYPES = (
    *("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int16", "uint16", "int32"),
    *("uint32", "int64", "bool", "float8_e4m3fn", "float8_e5m2"),
)


class Kind(IntEnum):
    OTHER = 0
    ALL_REDUCE = 1
    ALL_GATHER = 2
    REDUCE_SCATTER = 3
    ALL_TO_ALL = 4
    BROADCAST = 5
    REDUCE = 6
    GATHER = 7
    SCATTER = 8
    BARRIER = 9
    SEND = 10
    RECEIVE = 11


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


_AT = [pointer, POINTER(Where)]
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "last_error": (c_char_p, []),
    "open": (c_int32, [POINTER(Options), POINTER(pointer)]),
    "describe": (c_int32, [pointer, c_int32, POINTER(Attribute), c_size_t]),
    "declare_group": (c_int32, [pointer, c_char_p, POINTER(c_int32), c_size_t]),
    "flush": (c_int32, [pointer]),
    "close": (c_int32, [pointer, c_int32, c_uint32]),
    "begin_scope": (c_uint64, [*_AT, POINTER(Scope)]),
    "begin_collective": (c_uint64, [*_AT, POINTER(Collective)]),
    "end": (None, [*_AT, c_uint64, c_int32, c_char_p]),
    "complete": (None, [*_AT, c_uint64, POINTER(Completion)]),
    "decision": (None, [*_AT, POINTER(Decision)]),
    "wants_tensors": (c_int32, _AT),
    "tensor": (c_uint64, [*_AT, POINTER(Tensor), POINTER(c_uint32)]),
    "failed_check": (None, [*_AT, POINTER(FailedCheck)]),
    "metric": (None, [*_AT, c_char_p, c_double]),
    "death": (None, [*_AT, POINTER(Death)]),
    "count_lost": (None, [pointer, c_uint64]),
}


def _find_library() -> str:
    if given := os.environ.get("RANKSCOPE_LIBRARY"):
        return given
    name = "librankscope.so.1"
    prefixes = [Path(__file__).parent]
    if program := shutil.which("rankscope"):
        prefixes.append(Path(program).resolve().parents[1])
    paths = (prefix / folder / name for prefix in prefixes for folder in ("lib", "lib64"))
    return next((str(path) for path in paths if path.exists()), name)


def load() -> ctypes.PyDLL:
    """Its calls keep the interpreter lock, so threads can share structs and none races a close."""
    library = ctypes.PyDLL(_find_library())
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, f"rankscope_{name}")
        function.restype, function.argtypes = result, arguments
    return library
