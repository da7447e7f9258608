"""Runs whose loss goes wrong over many steps, and healthy ones that resemble them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from bench.accuracy.harness import headline, report
from tests.pytorch.launch import run

RATES = {
    "too-high": lambda step: 1.0,
    "ramp": lambda step: 0.01 * 1.09**step,
    "jump": lambda step: 2.0 if step >= 50 else 0.01,
    "restart": lambda step: 0.02 * (1 - step % 35 / 35),
}


def train(case):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 4)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    truth = torch.randn(8, 4)
    for step in range(80):
        optimizer.param_groups[0]["lr"] = RATES.get(case, lambda _: 0.01)(step)
        inputs = torch.randn(64, 8)
        loss = functional.cross_entropy(model(inputs), (inputs @ truth).argmax(1))
        model.zero_grad()
        (loss + 3 * (case == "new-term" and step >= 60)).backward()
        if case == "ascent":
            for weight in model.parameters():
                weight.grad.neg_()
        if case != "by-hand":
            optimizer.step()
            continue
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad


def explain(case, folder):
    return report("explain", run(train, case, trace=folder / "trace").trace)


@pytest.mark.parametrize("case", ["steady", "restart", "by-hand"])
def test_a_healthy_course_gets_no_warning(case, tmp_path):
    result = explain(case, tmp_path)
    assert (result["verdict"], result["findings"]) == ("ok", []), headline(result)


@pytest.mark.parametrize("case", ["too-high", "ramp", "jump"])
def test_a_rate_that_ruins_the_run_is_named(case, tmp_path):
    result = explain(case, tmp_path)
    cause = result["findings"][0]
    assert (result["verdict"], cause["evidence"]["cause"]) == ("failed", "schedule"), headline(
        result
    )
    assert cause["ranks"] == []
    assert case != "jump" or cause["step"] == 50


def test_a_loss_that_only_climbs_fails(tmp_path):
    result = explain("ascent", tmp_path)
    assert (result["verdict"], result["findings"][0]["kind"]) == ("failed", "spike")


def test_a_constant_term_is_no_error(tmp_path):
    result = explain("new-term", tmp_path)
    cause = result["findings"][0]
    assert (result["verdict"], cause["evidence"]["cause"], cause["step"]) == ("ok", "objective", 60)
