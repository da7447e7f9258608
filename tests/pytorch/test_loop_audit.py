"""What `explain` finds in the optimizer and the rest of the loop, with no reference."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.nn import functional

from bench.accuracy.harness import headline, records, report
from tests.pytorch.late_device import on_both_devices
from tests.pytorch.launch import run


class Net(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32, bias=False)
        self.body = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
        self.register_buffer("angles", torch.linspace(0, 1, 16), persistent=False)
        self.register_buffer("mask", torch.full((4,), -torch.inf))
        self.register_buffer("scratch", torch.full((4,), torch.nan))
        self.register_buffer("mean", torch.zeros(()))
        self.detaches = "detach" in on
        if "tied" in on:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) + self.angles
        self.mean.lerp_(x.detach().mean(), 0.1)
        body = self.body(x)
        return self.head(x + (body.detach() if self.detaches else body))


def loop(on, steps):
    torch.manual_seed(0)
    rank = 0
    net = model = Net(on).to(torch.bfloat16 if "bf16" in on else torch.float32)
    net.body.requires_grad_("frozen" not in on)
    if "ddp" in on:
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    if "other-buffer" in on and rank == 2:
        net.angles.zero_()
    net.mean.fill_(rank)

    def make_optimizer():
        weights = [p for n, p in net.named_parameters() if "left-out" not in on or "body" not in n]
        if "stale" in on:
            weights = [nn.Parameter(weight.detach().clone()) for weight in weights]
        rate = 0.0 if "no-rate" in on else 1e-6 if "tiny-rate" in on else 3e-2
        return torch.optim.AdamW(weights, rate * (2 if "other-rate" in on and rank == 2 else 1))

    optimizer = make_optimizer()
    scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=2, enabled="scaler" in on)
    for step in range(steps):
        if "rebuilt" in on or ("reset" in on and step == 2):
            optimizer = make_optimizer()
        ids = torch.randint(32, (4, 9), generator=torch.Generator().manual_seed(10 * step + rank))
        logits = model(ids[:, :-1])
        losses = functional.cross_entropy(
            logits.float().transpose(1, 2), ids[:, 1:], reduction="none"
        )
        if "overflow" in on and (step == 1 or ("always" in on and step > 1)):
            losses.register_hook(lambda gradient: gradient * torch.inf)
        scaler.scale(losses.mean()).backward()
        if "clip" in on:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
        if "inf-buffer" in on and step == 2:
            net.mean.fill_(torch.inf)
        if "no-step" not in on:
            scaler.step(optimizer)
            scaler.update()
        if "keep" not in on:
            net.zero_grad()
    return losses.mean(1).tolist()


def record(tmp_path, words, steps=4, **options):
    on = words.split()
    ranks = 3 if "ddp" in on else 1
    return run(loop, on, steps, ranks=ranks, trace=tmp_path / "trace", **options)


@pytest.mark.parametrize(
    "words", ["", "tied clip", "frozen", "bf16", "ddp clip", "tiny-rate", "scaler overflow clip"]
)
def test_a_healthy_loop_gets_no_warning(tmp_path, words):
    result = report("explain", record(tmp_path, words, steps=12).trace)
    assert result["verdict"] == "ok", headline(result)
    assert [one for one in result["findings"] if one["severity"] != "note"] == []


@pytest.mark.parametrize(
    ("words", "steps", "phrase", "expected"),
    [
        ("left-out", 4, "in no optimizer", {"kind": "update", "site": "body"}),
        ("stale", 4, "never moves", {"kind": "update", "site": "optimizer"}),
        ("detach", 4, "never gets a gradient", {"kind": "update", "site": "body"}),
        ("no-rate", 12, "learning rate is 0", {"kind": "update"}),
        ("no-step", 12, "never stepped", {"kind": "update"}),
        ("bf16 tiny-rate", 4, "rounding in bf16", {"kind": "update"}),
        ("keep", 4, "never cleared", {"kind": "update", "step": 1}),
        ("keep ddp clip", 4, "never cleared", {"kind": "update", "step": 1}),
        ("rebuilt", 4, "state is lost in every step", {"kind": "update", "step": 1}),
        ("ddp other-rate", 2, "learning rate", {"kind": "update", "step": 0, "ranks": [2]}),
        ("ddp other-buffer", 2, "angles", {"kind": "replica-mismatch", "ranks": [2]}),
        ("inf-buffer", 4, "mean", {"kind": "non-finite", "step": 2}),
        ("scaler overflow always", 14, "collapsed from 256 to 1", {"kind": "non-finite"}),
    ],
)
def test_a_fault_of_the_loop_is_named(tmp_path, words, steps, phrase, expected):
    result = report("explain", record(tmp_path, words, steps).trace)
    assert result["verdict"] == "failed", headline(result)
    first = result["findings"][0]
    assert phrase in first["message"]
    assert {key: first[key] for key in expected} == expected


def test_state_that_is_reset_once_is_a_warning(tmp_path):
    result = report("explain", record(tmp_path, "reset").trace)
    first = result["findings"][0]
    assert (result["verdict"], first["kind"], first["step"]) == ("ok", "update", 2)


def draw_shards(same_seed):
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0 if same_seed else dist.get_rank())
    layer = distribute_module(nn.Linear(16, 16, bias=False), mesh)
    layer.weight = nn.Parameter(DTensor.from_local(torch.randn(8, 16), mesh, [Shard(0)]))
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    torch.manual_seed(5)
    layer(DTensor.from_local(torch.randn(4, 16), mesh)).full_tensor().square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("same_seed", [True, False])
def test_shards_that_are_drawn_from_one_seed(tmp_path, same_seed):
    trace = run(draw_shards, same_seed, ranks=2, trace=tmp_path / "trace").trace
    messages = [one["message"] for one in report("explain", trace)["findings"]]
    assert any("start equal" in message for message in messages) == same_seed


@on_both_devices
def test_the_rest_of_the_loop_is_recorded(tmp_path, device):
    job = record(tmp_path, "tied scaler clip", device=device)
    metrics = {}
    for one in records(job.trace, "metric"):
        metrics.setdefault(one["metric"]["name"], []).append(one["metric"]["value"])
    assert metrics["loss_scale"] == [256, 256, 512, 512]
    assert (metrics["lr"], metrics["max_grad_norm"]) == ([0.03] * 4, [0.01] * 4)
    assert len(metrics["random_state"]) == len(metrics["host_bytes"]) == 4
    update = next(
        one["scope_begin"]
        for one in records(job.trace, "scope_begin")
        if (one["site"], one["scope_begin"]["name"], one["step"]) == ("embed", "update", 1)
    )
    settings = {one.pop("key"): one.popitem()[1] for one in update["attributes"]}
    expected = {"optimizer": "AdamW", "beta2": 0.999, "update_number": 2, "tied": "head.weight"}
    assert {key: settings[key] for key in expected} == expected
    last = {
        (one["site"], one["phase"], one["tensor"]["name"])
        for one in records(job.trace, "tensor")
        if one["step"] == 3
    }
    for name in ("weight.received_grad", "weight.exp_avg", "weight.exp_avg_sq"):
        assert ("embed", "PHASE_OPTIMIZER", name) in last
    assert ("model", "PHASE_OPTIMIZER", "mean") in last


def test_each_samples_loss_is_the_jobs_own(tmp_path):
    job = record(tmp_path, "")
    *_, last = (
        one["tensor"]["fingerprint"]
        for one in records(job.trace, "tensor")
        if one["tensor"]["name"] == "sample_losses"
    )
    factor = last["sum"] / sum(last["row_projections"])
    assert [factor * one for one in last["row_projections"]] == pytest.approx(job.results[0], 1e-5)


@on_both_devices
def test_a_loss_scale_that_arrives_late_is_divided_out(tmp_path, device):
    plain = record(tmp_path / "plain", "clip", device=device).trace
    result = report("diff", plain, record(tmp_path, "scaler clip", device=device).trace)
    assert result["verdict"] == "ok", headline(result)
