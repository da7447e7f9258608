"""Every private name of PyTorch that Rankscope uses. It holds the differences of 2.6 to 2.16.

The import resolves them, and raises ImportError if recording needs one that is missing. Nothing is
patched before that. The names in modules that only some jobs import are at the end.
"""

import contextlib
import pkgutil
import re
import sys
from collections.abc import Callable
from operator import attrgetter
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Comparing the strings would put NVIDIA's 2.6.0a0 before 2.6.
_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
if _VERSION < (2, 6):
    raise ImportError("Rankscope needs PyTorch 2.6 or later")

# The features that a missing name costs, as the trace's omissions call them.
_EVERYTHING = "everything"
SDPA_CHOICE = "the back end of scaled_dot_product_attention"
OPERATORS = "single operators"
KERNELS = "kernels"
LOSS_SCALE = "the loss scale"
FAILED_RECOMPUTATIONS = "which recomputations failed"
DATA_LOADING = "the time spent loading data"
REDUCE_OPS = "whether a reduction is a sum, a maximum or another"
# For each feature that is lost, why.
missing: dict[str, str] = {}


def _find(path: str, feature: str = _EVERYTHING, within: object = torch) -> Any:
    """A path with a colon names a module that `import torch` may not load."""
    try:
        return pkgutil.resolve_name(path) if ":" in path else attrgetter(path)(within)
    except (AttributeError, ImportError):
        missing.setdefault(feature, f"this PyTorch has no {path}")
        return None


def _getter(sample: object, name: str, feature: str = _EVERYTHING) -> Callable[[Any], Any]:
    _find(name, feature, sample)
    return attrgetter(name)


def _members(name: str) -> Callable[[Any], dict[str, Any]]:
    """Reads a module's dictionary by attribute name. A value may be None."""
    get = _getter(torch.nn.Module(), name)

    def members(module: Any) -> dict[str, Any]:
        found = get(module)
        # A scripted module has a wrapper with only some of a dictionary's methods.
        return found if isinstance(found, dict) else dict(found.items())

    return members


# torch.compile and the other tracers.
set_eval_frame = _find("_C._dynamo.eval_frame.set_eval_frame")
# Not None while torch.compile is watching for frames to compile.
compiler_callback = _find("_C._dynamo.eval_frame.get_eval_frame_callback")
_skip_code = getattr(_find("_C._dynamo.eval_frame"), "skip_code", None)  # Gone from 2.7.
if _skip_code is None:
    _set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
    _strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
    _SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP")
    _DEFAULT = _find("_C._dynamo.eval_frame._FrameAction.DEFAULT")
else:
    _SKIP_WITH_CALLEES = _find("_C._dynamo.eval_frame.skip_code_recursive_flag")
_jit_tracer = _find("_C._get_tracing_state")
_functorch_interpreter = _find("_C._functorch.peek_interpreter_stack")
_dispatch_mode = _find("_C._get_dispatch_mode")
_FAKE, _PROXY = (_find(f"_C._TorchDispatchModeKey.{key}") for key in ("FAKE", "PROXY"))

# Modes and the dispatcher.
set_grad_enabled = _find("_C._set_grad_enabled")
without_torch_function = _find("_C.DisableTorchFunction")
dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
top_dispatch_mode = _find("torch.utils._python_dispatch:_get_current_dispatch_mode", OPERATORS)
dispatch_keys_after = _find("_C._dispatch_keyset_full_after")
unregister_kernels = _find("library.Library._destroy")
schema_of = _getter(torch.ops.aten.add.Tensor, "_schema")
choose_sdpa = _find("_fused_sdp_choice", SDPA_CHOICE)

# Autograd.
graph_task_id = _find("_C._current_graph_task_id")
after_backward = _find("autograd.Variable._execution_engine.queue_callback")
is_forward_grad_enabled = _find("_C._is_fwd_grad_enabled")
current_node = _find("_C._current_autograd_node")
next_node_number = _find("autograd._get_sequence_nr")
StopRecomputation = _find("torch.utils.checkpoint:_StopRecomputationError", FAILED_RECOMPUTATIONS)
scale_of = _getter(torch.amp.GradScaler("cpu"), "_scale", LOSS_SCALE)
_find("_C._FunctionBase._sequence_nr")

# The job's own profiler. Unless it can be seen to start, CUPTI is left alone.
PREPARE_PROFILER, DISABLE_PROFILER = "_prepare_profiler", "_disable_profiler"
_find(f"autograd.profiler.{PREPARE_PROFILER}", KERNELS)
_find(f"autograd.profiler.{DISABLE_PROFILER}", KERNELS)
is_profiling = _find("autograd._profiler_enabled", KERNELS) or bool

# Tensors and modules.
version_of, base_of = _getter(torch.Tensor, "_version"), _getter(torch.Tensor, "_base")
hooks_of = _getter(torch.Tensor, "_backward_hooks")
has_storage, is_zero_tensor = _find("_C._has_storage"), _find("Tensor._is_zerotensor")
storage_id = _getter(torch.UntypedStorage, "_cdata")
if torch.backends.cuda.is_built():
    raw_stream = _find("_C._cuda_getCurrentRawStream")
children_of, own_parameters = _members("_modules"), _members("_parameters")
own_buffers = _members("_buffers")

# Names to patch, or to look for on the stack.
RUN_BACKWARD = "_engine_run_backward"
SET_DEFAULT_GROUP = "_update_default_pg"
ALL_GATHER_BASE, REDUCE_SCATTER_BASE = "_allgather_base_", "_reduce_scatter_base_"
FUNCTIONAL_COLLECTIVES = "_c10d_functional"
FUNCTIONAL_COLLECTIVES_FILE = "/_functional_collectives.py"
START_COALESCING, END_COALESCING = "_start_coalescing", "_end_coalescing"
_find(f"autograd.graph.{RUN_BACKWARD}")
if torch.distributed.is_available():
    _find(f"distributed.distributed_c10d.{SET_DEFAULT_GROUP}")
    _find(f"ops.c10d.{ALL_GATHER_BASE}")
    _find(f"ops.c10d.{REDUCE_SCATTER_BASE}")
    _find(f"ops.{FUNCTIONAL_COLLECTIVES}.wait_tensor")
    if not hasattr(torch.classes.c10d.ReduceOp(), "op"):
        missing[REDUCE_OPS] = "PyTorch tells that from 2.10 on"
MODULE_CALL_FRAMES = ("_call_impl", "_wrapped_call_impl")
DataLoaderIterator = _find("utils.data.dataloader._BaseDataLoaderIter", DATA_LOADING)
# Classes with `capture_begin` and `capture_end`. Later versions add the second.
GRAPH_CLASSES = [torch.cuda.CUDAGraph, *filter(None, [getattr(torch.accelerator, "Graph", None)])]
DISPATCH_FILES = ("/torch/_ops.py", "/torch/_compile.py", "/_dynamo/eval_frame.py")

if _EVERYTHING in missing:
    raise ImportError(missing[_EVERYTHING])


def never_compiled(function: _Function, nor_its_callees: bool = False) -> _Function:
    """torch.compile takes up any frame that starts below a graph break, unless it is marked."""
    if _skip_code is None:
        _set_strategy(function.__code__, _strategy(_SKIP, _SKIP if nor_its_callees else _DEFAULT))
    elif nor_its_callees:
        _skip_with_callees(function.__code__)
    else:
        _skip_code(function.__code__)
    return function


def _skip_with_callees(code: CodeType) -> None:
    """2.6 takes this mark only as the compiler's answer, when the code starts to run.

    So it runs once with no globals, built-ins, closure or arguments, where it can touch nothing.
    """
    cells = tuple(CellType() for _ in code.co_freevars)
    harmless = FunctionType(code, {"__builtins__": {}}, closure=cells)
    arguments = [None] * code.co_argcount
    with contextlib.suppress(Exception):
        compiler = set_eval_frame(lambda *_: _SKIP_WITH_CALLEES)
        try:
            harmless(*arguments)
        finally:
            set_eval_frame(compiler)


def _callback_by_exchange() -> Any:
    callback = set_eval_frame(None)
    set_eval_frame(callback)
    return callback


if _VERSION < (2, 8):
    # Their getter gives away a reference that it does not own, even to None, until Python crashes.
    compiler_callback = never_compiled(_callback_by_exchange)


def reduce_op_number(boxed: Any) -> int | None:
    """c10d's number for the ReduceOp that the dispatcher passes."""
    return None if REDUCE_OPS in missing else int(boxed.op())


def cudnn_version() -> tuple[int, ...]:
    """Empty without cuDNN. The public function raises if it does not fit, but only the first time.

    The job would then miss that error.
    """
    cudnn = getattr(torch._C, "_cudnn", None)
    return tuple(cudnn.getRuntimeVersion()) if cudnn is not None and cudnn.is_cuda else ()


def is_tracing() -> bool:
    """Tensors are stand-ins, as under export, TorchScript's tracer, fx and torch.func."""
    return (
        _jit_tracer() is not None
        or _functorch_interpreter() is not None
        or _dispatch_mode(_FAKE) is not None
        or _dispatch_mode(_PROXY) is not None
    )


def in_backward() -> bool:
    return bool(graph_task_id() != -1)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout_of(backend: Any) -> Any:
    return backend.options._timeout


# The rest belongs to modules that take seconds to import, so it is resolved when the job uses them.
LOCAL_TENSOR = "_local_tensor"
# Class and attribute. PyTorch's wrappers are known by the attribute alone.
WRAPPERS = ("Module._orig_mod", "Module._checkpoint_wrapped_module")
FSDP1_WRAPPER = "Module._fsdp_wrapped_module"
# These run a model on made-up inputs to learn its shapes: the first up to 2.11, then the others.
SHAPE_INFERENCE = tuple(
    f"PipelineStage.{name}"
    for name in ("_shape_inference", "_compute_outputs", "_compute_input_grads")
)
# The module that has `enable_autograd_cache`.
AUTOGRAD_CACHE_CONFIG = "torch._functorch.config"
# This steps an optimizer to make its state.
INIT_OPTIMIZER_STATE = "_init_optim_state"


def may_have_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    counters = {} if dynamo is None else getattr(dynamo, "counters", None)
    return counters is None or bool(counters.get("stats", {}).get("unique_graphs"))


def fsdp_meshes(module: torch.nn.Module) -> list[tuple[Any, list[int]]]:
    """Each mesh of an FSDP2 module, with its data-parallel dimensions. Raises AttributeError."""
    state = module._get_fsdp_state()
    # One group up to 2.11, then a list.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [
        (info.mesh, [i for i in (info.replicate_mesh_dim, info.shard_mesh_dim) if i is not None])
        for info in (group.mesh_info for group in groups if group is not None)
    ]


def remove_hook(handle: Any, tensor: Any) -> None:
    """PyTorch attaches hooks to a tensor's contents only if it has never had any."""
    handle.remove()
    if not tensor._backward_hooks:
        tensor._backward_hooks = None
