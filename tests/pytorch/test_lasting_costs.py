"""What `profile` finds also reaches `explain`, if it lasts and costs much."""

import time

import pytest
import torch
from rankscope import load

from bench.accuracy.harness import report, train
from tests.pytorch import launch, tiny

SMALL = ("--num-layers", 2, "--hidden-size", 32, "--seq-length", 16, "--global-batch-size", 2)


def warnings_of(result):
    assert result["verdict"] == "ok"
    found = [(f["kind"], f["ranks"]) for f in result["findings"] if f["severity"] == "warning"]
    assert ("Nothing went wrong" in result["summary"]) == (found == [])
    return found


@pytest.mark.parametrize(
    ("steps", "slow_steps", "expected"),
    [(6, None, True), (90, range(40, 54), True), (6, [2], False), (40, [], False)],
    ids=["always", "for a while", "once", "never"],
)
def test_a_straggler_that_lasts(tmp_path, steps, slow_steps, expected):
    fault = "--inject=delay@layers.1.mlp.act,rank=1,value=40"
    faults = [fault] if slow_steps is None else [f"{fault},step={step}" for step in slow_steps]
    train(
        tmp_path / "run", *SMALL, "--tp", 2, "--threads", 1, "--lr", 1e-5, "--steps", steps, *faults
    )
    result = report("explain", tmp_path / "run")
    assert warnings_of(result) == [("straggler", [1])] * expected
    assert ("but a straggler" in result["summary"]) == expected


def test_a_straggler_among_steps_too_large_to_time_many(tmp_path):
    flags = ("--tp", 2, "--threads", 1, "--steps", 5, "--global-batch-size", 64)
    train(tmp_path / "run", *SMALL, *flags, "--inject=delay@layers.1.mlp.act,rank=1,value=4")
    assert load(tmp_path / "run").info["events"] > 5 * 17_000
    assert warnings_of(report("explain", tmp_path / "run")) == [("straggler", [1])]


def dawdle(in_steps):
    model = tiny.ddp(tiny.Model())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(8):
        loss = tiny.cross_entropy(model(tiny.batch(step)), tiny.batch(step))
        time.sleep(0.1 * (tiny.rank() == 1 and step in in_steps))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("in_steps", "expected"), [(range(8), True), ([3, 5], False)])
def test_a_rank_that_is_late_outside_its_operations(tmp_path, in_steps, expected):
    trace = launch.run(dawdle, in_steps, ranks=2, trace=tmp_path / "run").trace
    assert warnings_of(report("explain", trace)) == [("straggler", [1])] * expected


def allocate(megabytes_in):
    model, kept = torch.nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for megabytes in megabytes_in:
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(torch.ones(int(megabytes * 2**18)))


@pytest.mark.parametrize(
    ("megabytes", "leaks"),
    [([2] * 40, True), ([0.1] * 1100, True), ([24 / n for n in range(1, 41)], False)],
    ids=["leak", "slow leak", "warm-up"],
)
def test_resident_memory_that_grows(tmp_path, megabytes, leaks):
    trace = launch.run(allocate, megabytes, trace=tmp_path / "run").trace
    result = report("explain", trace)
    assert warnings_of(result) == [("out-of-memory", [0])] * leaks
    causes = [finding["evidence"].get("cause") for finding in report("profile", trace)["findings"]]
    assert ("growing-memory" in causes) == leaks
