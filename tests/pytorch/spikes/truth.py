"""What happened to a job, judged by its own log alone."""

import dataclasses
import math
from statistics import fmean, median

from tests.pytorch.spikes.cases import GRADUAL

WINDOW = 50
# In margins above the window's range. Between the two, a step is neither calm nor a spike.
CALM, EVIDENT = 1, 1.5
# A rate takes some steps to show, and a growth must have lasted to be called one.
DELAY, SHORTEST_GROWTH = 10, 10


class UnfitError(Exception):
    """The run is not what was to be drawn."""


@dataclasses.dataclass(frozen=True)
class Truth:
    broke: int  # The first step of the evident spike.
    recovered: bool | None  # None if it is not clear.


class Log:
    def __init__(self, ranks):
        steps = [map(fmean, zip(*step, strict=True)) for step in zip(*ranks, strict=True)]
        self.losses, norms, self.shares = zip(*steps, strict=True)
        # A loss scaler's overflow is no spike.
        self.norms = [norm if math.isfinite(norm) else 0 for norm in norms]

    def loss_excess(self, loss, start):
        """By how many margins it is above the losses before `start`."""
        before = self.losses[start - WINDOW : start]
        top = max(before)
        return (loss - top) / max(top - min(before), 0.1 * top)

    def excess(self, step, start):
        top = max(self.norms[start - WINDOW : start])
        return max(self.loss_excess(self.losses[step], start), (self.norms[step] - top) / (2 * top))

    def check_healthy(self, end):
        if not all(map(math.isfinite, self.losses)):
            raise UnfitError("a loss that is not finite")
        if fmean(self.losses[end - 20 : end]) > 0.85 * fmean(self.losses[:5]):
            raise UnfitError("learns too little")
        if any(self.excess(step, step) > CALM for step in range(WINDOW, end)):
            raise UnfitError("a spike of its own")


def steps_to_judge(job, fault):
    """So many show whether the fault gives a spike."""
    if fault.cause in GRADUAL:
        return fault.end
    return min(job.steps, fault.step + 1 + (DELAY if fault.cause == "schedule" else 0))


def judge(log, job, fault):
    start, end = fault.step, steps_to_judge(job, fault)
    log.check_healthy(start)
    if fault.cause in GRADUAL:
        excesses = [log.loss_excess(loss, start) for loss in log.losses[start:end]]
    else:
        excesses = [log.excess(step, start) for step in range(start, end)]
    broke = next((step for step, by in enumerate(excesses, start) if by > EVIDENT), None)
    if broke is None:
        raise UnfitError("no evident spike")
    if fault.cause == "router":
        even = job.top_k / 4
        if median(log.shares[start - WINDOW : start]) > even + 0.25 or log.shares[end - 1] < 0.95:
            raise UnfitError("no collapse")
    elif fault.cause in GRADUAL and broke < start + SHORTEST_GROWTH:
        raise UnfitError("too short a growth")
    last, before = median(log.losses[-15:]), sorted(log.losses[start - WINDOW : start])
    if last <= before[WINDOW * 3 // 4]:
        return Truth(broke, True)
    return Truth(broke, False if log.loss_excess(last, start) > CALM else None)
