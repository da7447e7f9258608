"""Plants each cause where real ones arise: in the data, the schedule, the weights or one rank."""

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from tests.pytorch.spikes.data import VOCABULARY
from tests.pytorch.spikes.models import EXPERTS


def spoil_sample(fault, inputs, targets, outputs):
    torch.manual_seed(fault.step)  # The same garbage in any layout.
    row = fault.sample
    if fault.kind == "outlier":
        inputs[row] *= fault.size
    elif targets.is_floating_point():
        targets[row] += fault.size * torch.randn_like(targets[row])
    else:
        targets[row] = (targets[row] + torch.randint_like(targets[row], 1, outputs)) % outputs
    if fault.kind == "tokens":
        inputs[row] = torch.randint_like(inputs[row], VOCABULARY)
        if outputs == VOCABULARY:
            targets[row, :-1] = inputs[row, 1:]


def _corrupt(tensor, fault):
    if fault.kind == "scale":
        return tensor * fault.size
    noise = torch.randn(tensor.shape) * fault.size * tensor.float().square().mean().sqrt()
    if fault.kind == "few elements":
        noise.view(-1)[torch.randperm(noise.numel())[3:]] = 0
    return tensor + noise.to(tensor.dtype)


class _Wrong(torch.autograd.Function):
    """Changes the value or the gradient, and leaves the other as it is."""

    @staticmethod
    def forward(context, tensor, fault):
        context.fault = fault
        return tensor.view_as(tensor) if fault.backward else _corrupt(tensor, fault)

    @staticmethod
    def backward(context, gradient):
        fault = context.fault
        return _corrupt(gradient, fault) if fault.backward else gradient, None


def miscompute(module, fault, is_due):
    forward = module.forward

    def wrong(x):
        if not is_due():
            return forward(x)
        if fault.backward:
            return forward(_Wrong.apply(x, fault))
        return _Wrong.apply(forward(x), fault)

    module.forward = wrong


class Drift:
    """Moves some rows of a weight a little further before each step, on all ranks alike."""

    def __init__(self, job, fault, module):
        self._fault = fault
        if fault.cause == "router":
            self._weight = module.bias
            self._rows = (torch.randperm(EXPERTS) < job.top_k).float()
        elif fault.cause == "attention":
            self._weight = module.qkv.weight
            parts = 1 if fault.kind == "queries" else 2
            self._rows = (torch.arange(3 * job.width) < parts * job.width)[:, None] / parts
        else:
            self._weight = module.up.weight
            count = 2 * job.width if fault.kind == "all channels" else 3
            self._rows = (torch.randperm(2 * job.width) < count)[:, None].float()

    def prepare(self, step):
        fault = self._fault
        if fault.step <= step < fault.end:
            self._move(1 / fault.steps)
        elif step == fault.end and fault.undone:
            self._move(-1)

    @torch.no_grad()
    def _move(self, share):
        weight, adds = self._weight, self._fault.cause == "router"
        size, rows = self._fault.size, self._rows.expand(weight.shape) * share
        change = size * rows if adds else size**rows
        if isinstance(weight, DTensor):
            mesh, placements = weight.device_mesh, weight.placements
            change = distribute_tensor(change, mesh, placements, src_data_rank=None)
        (weight.add_ if adds else weight.mul_)(change)
