"""An ordinary training loop, which logs its own losses and gradient norms."""

import contextlib
import math

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional

from tests.pytorch.spikes import faults, models
from tests.pytorch.spikes.cases import GRADUAL
from tests.pytorch.spikes.data import Data

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SETTINGS = {"AdamW": {"betas": (0.9, 0.95), "weight_decay": 0.05}, "SGD": {"momentum": 0.9}}
# Kept until the rank exits. If DDP is the last to let go of a group, it waits for Gloo's threads
# while it holds the interpreter lock, which they may need.
_trainers = []


def scheduled_rate(job, step):
    if step < job.warm_up:
        return job.lr * (step + 1) / job.warm_up
    done = (step - job.warm_up) / (job.steps - job.warm_up)
    shares = {
        "constant": 1,
        "cosine": 0.525 + 0.475 * math.cos(math.pi * done),
        "linear": 1 - done,
        "stairs": 0.3 ** int(3 * done),
        "restarts": 0.65 + 0.35 * math.cos(math.pi * (3 * done % 1)),
    }
    return job.lr * shares[job.schedule]


def parallelize(network, job):
    if job.wrapper == "ddp":
        sparse = "experts" in job.blocks
        return torch.nn.parallel.DistributedDataParallel(network, find_unused_parameters=sparse)
    if job.wrapper == "fsdp":
        mesh = dist.device_mesh.init_device_mesh("cpu", (job.ranks,))
        for part in (network.blocks[-1], network):
            fully_shard(part, mesh=mesh)
    return network


class Trainer:
    def __init__(self, job, fault):
        self.job, self.fault, self.step = job, fault, 0
        self.rank = dist.get_rank() if job.wrapper else 0
        torch.manual_seed(job.seed)
        self.data = Data(job)
        network = models.build(job, self.data.outputs)
        self.mixtures = [m for m in network.modules() if isinstance(m, models.Experts)]
        self.network = parallelize(network, job)
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        settings = SETTINGS.get(job.optimizer, {})
        self.optimizer = getattr(torch.optim, job.optimizer)(self.weights, job.lr, **settings)
        # A short interval, so that the scaler probes, overflows and backs off within the run.
        self.scaler = torch.amp.GradScaler(
            "cpu", growth_interval=40, enabled=job.precision == "fp16"
        )
        self.drift = None
        if fault and fault.cause in GRADUAL:
            self.drift = faults.Drift(job, fault, network.get_submodule(fault.site))
        if fault and fault.cause == "rank" and fault.rank == self.rank:
            module = network.get_submodule(fault.site)
            faults.miscompute(module, fault, lambda: module.training and self.suffers("rank"))
        torch.manual_seed(job.seed + 1 + self.rank)

    def suffers(self, cause):
        fault = self.fault
        return fault and fault.cause == cause and fault.step <= self.step < fault.end

    def rate(self):
        job, fault = self.job, self.fault
        if not self.suffers("schedule"):
            return scheduled_rate(job, self.step)
        skipped = fault.step - job.warm_up if fault.kind == "restart" else 0
        return fault.size * scheduled_rate(job, self.step - skipped)

    def loss(self, inputs, targets):
        precision = TYPES.get(self.job.precision)
        with torch.autocast("cpu", precision, enabled=precision is not None):
            outputs = self.network(inputs).float()
        if targets.is_floating_point():
            loss = functional.mse_loss(outputs, targets)
        else:
            loss = functional.cross_entropy(
                outputs.flatten(0, -2), targets.flatten(), label_smoothing=self.job.label_smoothing
            )
        for mixture in self.mixtures:
            loss = loss + 0.02 * mixture.imbalance
        return loss

    def accumulate(self):
        job, total = self.job, 0
        batch = self.data.batch(self.step)
        if self.suffers("sample"):
            with torch.random.fork_rng([]):
                faults.spoil_sample(self.fault, *batch, self.data.outputs)
        own = (part[self.rank :: job.ranks].contiguous().chunk(job.microbatches) for part in batch)
        for number, microbatch in enumerate(zip(*own, strict=True), 1):
            waits = job.wrapper == "ddp" and number < job.microbatches
            with self.network.no_sync() if waits else contextlib.nullcontext():
                loss = self.loss(*microbatch) / job.microbatches
                self.scaler.scale(loss).backward()
            total += loss.item()
        return total

    def update(self):
        """Returns the gradient's norm before clipping."""
        self.scaler.unscale_(self.optimizer)
        if self.job.clip:
            norm = torch.nn.utils.clip_grad_norm_(self.weights, self.job.clip)
        else:
            gradients = [weight.grad for weight in self.weights if weight.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()

    @torch.no_grad()
    def evaluate(self):
        self.network.eval()
        self.loss(*self.data.held_out)
        self.network.train()

    def train_step(self):
        """Returns the loss, the norm, and the share of the choices that the top experts had."""
        job = self.job
        self.optimizer.param_groups[0]["lr"] = self.rate()
        loss, norm = self.accumulate(), self.update()
        share = sum(sum(sorted(m.shares.tolist())[-job.top_k :]) for m in self.mixtures)
        self.step += 1
        if self.drift:
            self.drift.prepare(self.step)
        if job.evaluates_every and self.step % job.evaluates_every == 0:
            self.evaluate()
        return loss, norm, share


def train(job, fault, steps):
    if job.wrapper:
        dist.init_process_group("gloo")
    trainer = Trainer(job, fault)
    _trainers.append(trainer)
    log = [trainer.train_step() for _ in range(steps)]
    if job.wrapper:
        dist.destroy_process_group()
    return log
