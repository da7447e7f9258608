"""What a step depends on besides its weights and data: buffers, the random state and memory."""

import ctypes
import mmap
import zlib
from pathlib import Path

import torch

from .._abi import TENSOR_INFINITY_ALLOWED
from .._conventions import MetricNames
from .._torch_private import own_buffers, version_of
from ..layout import Phase, Role
from ..placements.axes import unknown_piece
from .context import DTYPES, Context
from .models import Models
from .values import is_readable, plain

# Kernels such as BatchNorm's write without raising a version, so small buffers are always read.
_LARGEST_SMALL_BUFFER = 1 << 16


def _random_state() -> int:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [generator.get_state() for generator in generators]
    return zlib.crc32(b"".join(ctypes.string_at(one.data_ptr(), one.nbytes) for one in states))


def _host_bytes() -> int:
    """Without mapped files, the trace's ring among them."""
    _, resident, shared, *_ = Path("/proc/self/statm").read_bytes().split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


class Vitals:
    def __init__(self, context: Context, models: Models):
        self._context = context
        self._models = models
        self._introduced = 0  # How many of the modules with buffers have had a first record.
        self._versions: dict[tuple[bytes, str], tuple[int, int]] = {}

    def begin_step(self) -> None:
        context = self._context
        context.writer.metric(context.at(Phase.NONE), MetricNames.RANDOM_STATE, _random_state())

    def record_new_buffers(self) -> None:
        first, self._introduced = self._introduced, len(self._models.with_buffers)
        self._record_buffers(Phase.NONE, first)

    def end_step(self) -> None:
        writer, at = self._context.writer, self._context.at(Phase.NONE)
        self._record_buffers(Phase.OPTIMIZER, 0)
        writer.metric(at, MetricNames.HOST_BYTES, _host_bytes())
        if torch.cuda.is_initialized():
            writer.metric(at, MetricNames.LIVE_BYTES, torch.cuda.memory_allocated())
            writer.metric(at, MetricNames.PEAK_BYTES, torch.cuda.max_memory_allocated())

    def _record_buffers(self, phase: Phase, first: int) -> None:
        context = self._context
        with context.in_one_batch():
            for reference, site in self._models.with_buffers[first:]:
                at, module = context.at(phase, site), reference()
                if module is None or not context.writer.wants_tensors(at):
                    continue
                for name, buffer in own_buffers(module).items():
                    if buffer is None or torch.nn.parameter.is_lazy(buffer):
                        continue
                    local = plain(buffer)
                    if not (is_readable(local) and self._may_be_new((site, name), local)):
                        continue
                    if local.is_complex():
                        local = torch.view_as_real(local.resolve_conj())
                    if local.dtype in DTYPES:
                        # A mask or a running minimum starts out infinite. The reader sees changes.
                        piece, flags = unknown_piece(local), TENSOR_INFINITY_ALLOWED
                        context.record(at, name, piece, Role.BUFFER, flags=flags)

    def _may_be_new(self, key: tuple[bytes, str], buffer: torch.Tensor) -> bool:
        if buffer.numel() <= _LARGEST_SMALL_BUFFER:
            return True
        version = buffer.data_ptr(), 0 if buffer.is_inference() else version_of(buffer)
        changed = self._versions.get(key) != version
        self._versions[key] = version
        return changed
