"""Patches PyTorch, once. Each patch calls what it replaced once, whatever the recorder does.

No dispatch mode is used: one would cost time in every operator, and make some choose other code.
"""

from .patches import (
    data,
    dispatcher,
    frameworks,
    optimizers,
    passes,
    pauses,
    profiler,
    step_counters,
    swaps,
)
from .patches.patcher import Patcher


def install() -> None:
    """If it raises, it has changed nothing."""
    with Patcher() as patcher:
        for part in (passes, optimizers, dispatcher, data, pauses, profiler, swaps, frameworks):
            part.patch(patcher)
        step_counters.patch(patcher)
