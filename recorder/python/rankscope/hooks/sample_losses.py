"""Each sample's loss, picked from the log-probabilities that the job has computed anyway."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._conventions import TensorNames
from ..layout import Phase, Placed, Placement, Role
from ..placements.batch import Batch
from .context import Context
from .values import is_readable

_IGNORED = -100


def _is_by_sample(target: torch.Tensor, batch: Batch) -> bool:
    """One label a sample or a position, or all but the first. Others were filtered or chunked."""
    each, rest = divmod(target.numel(), batch.size)
    if target.ndim > 1:
        return len(target) == batch.size
    return rest == 0 and each in (1, batch.length, batch.length - 1)


class SampleLosses:
    def __init__(self, context: Context):
        self._context = context

    def on_nll_loss(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Takes the arguments of `aten::nll_loss_nd`, in which a cross-entropy ends."""
        context = self._context
        scores, target = args[:2]
        at, batch = context.here(), context.layouts.of_module(None).batch()
        if at.phase != Phase.FORWARD or at.recompute_pass or not context.grad_enabled:
            return
        if not (batch and is_readable(scores) and is_readable(target) and scores.numel()):
            return
        # The operator itself refuses these.
        if target.dtype != torch.int64 or target.shape != (*scores.shape[:1], *scores.shape[2:]):
            return
        if scores.ndim < 2 or scores.device != target.device or not _is_by_sample(target, batch):
            return
        at.site = b"loss"
        if not context.writer.wants_tensors(at):
            return
        counted = (target != (args[4] if len(args) > 4 else _IGNORED)).reshape(batch.size, -1)
        picked = scores.gather(1, target.clamp(0, scores.shape[1] - 1).unsqueeze(1))
        sums = picked.reshape(batch.size, -1).float().where(counted, 0).sum(1)
        # The loss itself shows a NaN, where it is made.
        means = (sums / -counted.sum(1)).nan_to_num(0, 0, 0)
        context.number_repeat(at, TensorNames.SAMPLE_LOSSES)
        piece = Placed(means, Placement((batch.samples,), row_projections=True))
        context.record(at, TensorNames.SAMPLE_LOSSES, piece, Role.LOCAL)
