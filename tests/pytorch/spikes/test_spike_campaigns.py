"""A slice of each campaign, and the whole of them."""

import pytest

from bench.accuracy.harness import headline, report
from tests.pytorch.spikes import run


@pytest.mark.parametrize("seed", [0, 1])
def test_a_spike_is_named_with_its_step_and_cause(tmp_path, seed):
    case = run.record_case("spikes", seed, tmp_path)
    result = report("explain", tmp_path)
    assert run.score_spike(case, result)["exact"], f"{case.fault}: {headline(result)}"


def test_a_healthy_run_with_a_loss_scaler_draws_no_complaint(tmp_path):
    assert run.record_case("healthy", 13, tmp_path).job.precision == "fp16"
    result = report("explain", tmp_path)
    assert not run.complaints(result), headline(result)


@pytest.mark.long
@pytest.mark.parametrize("campaign", ["spikes", "healthy"])
def test_a_hundred_runs_meet_the_target(campaign):
    assert run.main([campaign, "--first-seed", "2000"]) == 0
