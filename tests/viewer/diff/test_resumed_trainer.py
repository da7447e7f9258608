"""The trainer, resumed from a checkpoint, beside its whole run."""

import pytest

from bench.accuracy.harness import headline, report, train

FLAGS = "--num-layers 2 --hidden-size 32 --seq-length 16 --global-batch-size 2 --lr-warmup-iters 8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resumed")
    train(folder / "whole", *FLAGS.split(), "--steps", 5)
    train(folder / "start", *FLAGS.split(), "--steps", 3, "--save", folder / "checkpoint")
    return folder


def resume(folder, trace, *flags):
    train(trace, *FLAGS.split(), "--steps", 5, "--load", folder / "checkpoint", *flags)
    return trace


@pytest.mark.parametrize("layout", ["--tp=1", "--tp=2"])
def test_a_healthy_resume_is_ok_in_either_order(folder, tmp_path, layout):
    pair = folder / "whole", resume(folder, tmp_path / "run", layout)
    for result in (report("diff", *pair), report("diff", *reversed(pair))):
        assert result["verdict"] == "ok", headline(result)
        assert result["coverage"]["judged"]["steps"] == "3-4"


@pytest.mark.parametrize("layout", ["--tp=1", "--dp=2"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("lose-state@optimizer,step=3", "lost-state"),
        ("reset-schedule@optimizer", "reset-schedule"),
        ("replay-data@batch", "replayed-data"),
    ],
)
def test_what_was_not_restored_is_named(folder, tmp_path, layout, fault, cause):
    resumed = resume(folder, tmp_path / "run", layout, "--inject", fault)
    result = report("diff", folder / "whole", resumed)
    first = result["findings"][0]
    assert (result["verdict"], first["step"]) == ("diverged", 3)
    assert first["evidence"].get("cause") == cause, headline(result)


def test_a_run_that_only_continues_the_other_is_not_ok(folder, tmp_path):
    result = report("diff", folder / "start", resume(folder, tmp_path / "run"))
    assert result["verdict"] == "inconclusive", headline(result)
