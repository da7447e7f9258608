"""The trainer's optimizer across layouts, where rounding hides its faults in the weights."""

import pytest

from bench.accuracy.harness import headline, report

RUN = "--hidden-size 32 --ffn-hidden-size 48 --num-layers 2 --seq-length 32 --threads 1 --bf16"
RUN += " --steps 3 --global-batch-size 2 --lr 1e-5 --clip-grad 0.1"
LAYOUT = "--dp 2 --use-distributed-optimizer"


@pytest.fixture
def diff(trace_of):
    return lambda flags: report("diff", trace_of(RUN), trace_of(f"{RUN} {LAYOUT} {flags}".strip()))


def test_the_noise_of_the_clipping_and_the_state_is_no_difference(diff):
    result = diff("")
    assert result["verdict"] == "ok", headline(result)


@pytest.mark.parametrize(
    ("fault", "step", "ranks", "words"),
    [
        ("scale-lr@optimizer,from=1,value=1.001", 1, [0, 1], "1e-05 in A and 1.001e-05 in B"),
        ("scale-lr@optimizer,rank=1,value=2", 0, [1], "2e-05 in B on rank 1"),
        ("no-clip@optimizer,from=2", 2, [0, 1], "and by 1 in B"),
        ("lose-state@optimizer,step=2", 2, [0, 1], "state"),
        ("round-update@optimizer", 0, [0, 1], "round away in B"),
        ("no-update@layers.1.mlp.fc2", 0, [0, 1], "held by no optimizer in B"),
    ],
)
def test_the_input_that_differs_is_named(diff, fault, step, ranks, words):
    result = diff(f"--inject {fault}")
    assert result["verdict"] == "diverged", headline(result)
    cause = result["findings"][0]
    assert (cause["step"], cause["phase"], cause["ranks"]) == (step, "optimizer", ranks)
    assert words in cause["message"]
