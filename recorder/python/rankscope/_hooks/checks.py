"""Checks of a batch that need more than a fingerprint, and the names that explain's checks rely on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._abi import Where
from ..layout import AxisRole, Layout, Phase, Placement, Value
from .context import Context, Frame
from .values import is_readable, plain

_NAMES = {
    "cu_seqlens": "cu_seqlens",
    "cu_seqlens_q": "cu_seqlens",
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seqlens_padded": "cu_seqlens_padded",
    "cu_seqlens_q_padded": "cu_seqlens_padded",
    "loss_mask": "loss_mask",
}
_NOT_YET = -1
_SAMPLE_SHIFT, _SAMPLE_BITS = 28, 24


def checked_name(spelt: str) -> str | None:
    return _NAMES.get(spelt.rpartition(".")[2])


def _token_at(placement: Placement, shape: Sequence[int], flat: int) -> dict[str, int]:
    found = {}
    for axis, size in zip(reversed(placement.axes), reversed(shape), strict=True):
        flat, index = divmod(flat, size)
        if axis.indices is not None:
            index = int(axis.indices[index])
        for start, length in axis.ranges:
            if index < length:
                index += start
                break
            index -= length
        if axis.role == AxisRole.TOKEN:
            sample, found["position"] = divmod(index, 1 << _SAMPLE_SHIFT)
            found["sample"] = sample % (1 << _SAMPLE_BITS)
        elif axis.role in (AxisRole.SAMPLE, AxisRole.POSITION):
            found[axis.role.name.lower()] = index
    return found


class Checks:
    def __init__(self, context: Context, layout: Layout):
        self._context = context
        self._layout = layout
        self._in_flight: list[tuple[Any, Where, Placement | None, Sequence[int], int]] = []
        self._boundaries: dict[tuple[int, str], bool] = {}

    def forget_step(self) -> None:
        self._boundaries.clear()

    def name_for(self, frame: Frame, spelt: str, is_data: bool) -> str | None:
        """Every `cu_seqlens` must equal the batch's. If the batch has none, layers may differ."""
        name = checked_name(spelt)
        if name is None or frame.evaluating:
            return None
        if name == "loss_mask":
            return name
        if "vis" in frame.call.site:  # A vision tower packs patches, not the batch's tokens.
            return None
        key = (frame.at.microbatch, name)
        if key not in self._boundaries:
            self._boundaries[key] = is_data
            return name
        return name if self._boundaries[key] else None

    def check_ids(self, frame: Frame, arguments: Sequence[Any]) -> None:
        """Before the lookup, which may fail, kill a CUDA context, or quietly return zeros."""
        size = self._layout.vocabulary(frame.call.module)
        if size is None or frame.at.recompute_pass or not arguments:
            return
        given = arguments[0]
        if not isinstance(given, torch.Tensor) or given.is_floating_point() or not given.numel():
            return
        ids = plain(given)
        if not is_readable(ids):
            return
        if ids.is_cpu:
            low, high = ids.aminmax()
            if int(low) >= 0 and int(high) < size:
                return
        piece = None if frame.evaluating else self._layout.activation(frame.call, "input", given)
        placement = None
        if piece is not None and not piece.placement.unknown and piece.tensor.shape == ids.shape:
            placement = piece.placement
        flat = ids.reshape(-1).long()
        wrong = (flat < 0) | (flat >= size)
        first = wrong.to(torch.uint8).argmax().reshape(1)
        summary = torch.cat([first, flat[first], flat.max().reshape(1), wrong.sum().reshape(1)])
        if not ids.is_cpu:
            # Pinned memory can be read without waiting, and also once the device has failed.
            host = torch.full((4,), _NOT_YET, device="cpu", pin_memory=True)
            summary = host.copy_(summary, non_blocking=True)
        at = Where.from_buffer_copy(frame.at)
        self._in_flight.append((summary, at, placement, ids.shape, size))
        self.poll()

    def poll(self) -> None:
        while self._in_flight and int(self._in_flight[0][0][-1]) != _NOT_YET:
            summary, at, placement, shape, size = self._in_flight.pop(0)
            first, value, largest, count = summary.tolist()
            if count == 0:
                continue
            sample, position = divmod(first, shape[-1] if shape else 1)
            facts: dict[str, Value] = {"id": value, "sample": sample, "position": position}
            if placement is not None:
                facts |= _token_at(placement, shape, first)
            facts |= {"count": count, "largest_id": largest, "vocab_size": size}
            at.phase = Phase.FORWARD
            self._context.writer.failed_check(at, "index-range", "tokens", facts)
