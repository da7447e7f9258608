"""Parallel code that no framework knows of, with a rules file and without."""

import functools

import pytest

from bench.accuracy.harness import report
from tests.pytorch import launch
from tests.pytorch.layouts.verdicts import (
    assert_equivalent,
    assert_found,
    first_error,
    notes,
    place,
    train,
)

CP = "ranks cp=*\nsequence zigzag\n"
WEIGHTS = "column *.qkv 1:1:1\ncolumn *.up\nrow *.proj partial\nrow *.down partial\n"
TP = f"ranks tp=*\n{WEIGHTS}"
PP = "ranks pp=*\nlayers blocks local\n"
ALL = f"ranks tp=2 cp=2 dp=* pp=2\nsequence zigzag\nlayers blocks local\n{WEIGHTS}"


@pytest.fixture
def job(recorded):
    return functools.partial(recorded, "hand_written")


@pytest.mark.parametrize(
    ("ranks", "rules", "layout"),
    [
        (2, CP, {"cp": 2}),
        (3, CP, {"cp": 3, "average": False}),
        (2, TP, {"tp": 2}),
        (2, PP, {"pp": 2}),
        (8, ALL, {"tp": 2, "cp": 2, "pp": 2}),
        (1, ALL, {}),
    ],
)
def test_rules_make_a_layout_equivalent_to_one_process(job, ranks, rules, layout):
    assert_equivalent(job(), job(ranks, rules, **layout), least_compared=200)


def test_zigzag_in_bf16(job):
    assert_equivalent(job(dtype="bfloat16"), job(2, CP, cp=2, dtype="bfloat16"))


def test_a_small_error_on_one_zigzag_rank_is_found_in_bf16(job):
    fault = (1, "blocks.0.mlp.act", "backward", 1.05)
    assert_found(job(dtype="bfloat16"), job(2, CP, cp=2, dtype="bfloat16", fault=fault), *fault)


@pytest.mark.parametrize("average", [True, False])
def test_data_parallelism_needs_no_rules(job, average):
    result = assert_equivalent(job(), job(2, dp=2, average=average), least_compared=200)
    assert "taken as data parallel" in notes(result)


@pytest.mark.parametrize("dimension", ["cp", "tp", "pp"])
def test_an_unknown_layout_is_neither_cleared_nor_blamed(job, dimension):
    result = report("diff", job(), job(2, **{dimension: 2}))
    assert result["verdict"] == "inconclusive"
    assert "The evidence is weaker" in notes(result)


@pytest.mark.parametrize(
    ("bug", "rules", "expected"),
    [
        ("rope offsets lost", CP, ([0, 1], 0, "forward", "blocks.1.attn")),
        # The other rank's two chunks are adjacent.
        ("labels shifted after the split", CP, ([0], 0, "backward", "loss")),
        ("a gradient not reduced", CP, ([0, 1], 0, "backward", "blocks.1.norm2")),
        ("gradients not divided by cp", CP, ([0, 1], 0, "backward", "head")),
        ("all-reduce missing", TP, ([0, 1], 0, "forward", "blocks.1.mlp")),
        ("backward all-reduce missing", TP, ([0, 1], 0, "backward", "blocks.1.mlp.up")),
    ],
)
def test_a_bug_is_found_where_it_is(job, bug, rules, expected):
    layout = {"cp" if rules == CP else "tp": 2}
    assert place(first_error(job(), job(2, rules, bug=bug, **layout))) == expected


def test_shifted_labels_show_at_the_edges_of_shards(job):
    cause = first_error(job(), job(2, CP, cp=2, bug="labels shifted after the split"))
    assert (cause["evidence"]["at_shard_edges"], cause["evidence"]["position"]) == (1, 5)


def test_without_rules_the_gradients_still_show_a_bug_but_not_its_place(job):
    cause = first_error(job(), job(2, cp=2, bug="rope offsets lost"))
    assert (cause["tensor"], cause["confidence"]) == ("weight.grad", "likely")


def test_without_rules_full_sized_tensors_of_tp_are_still_compared(job):
    cause = first_error(job(), job(2, tp=2, bug="all-reduce missing"))
    assert place(cause) == ([0, 1], 0, "forward", "blocks.1")


def test_without_rules_an_equal_layout_shows_the_place(job):
    cause = first_error(job(2, cp=2), job(2, cp=2, bug="rope offsets lost"))
    assert place(cause) == ([0, 1], 0, "forward", "blocks.1.attn")


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ("ranks tp=4", "rules:1: the sizes multiply to 4, but the job has 2 ranks"),
        ("ranks tp=2\ncolumn blocks.*.mlp.upp", "rules:2: no module of the model is named"),
        ("ranks tp=2\nrow blocks.*.mlp", "rules:2: blocks.0.mlp has no matrix"),
    ],
)
def test_rules_that_do_not_fit_stop_the_recording_and_not_the_job(tmp_path, rules, complaint):
    (tmp_path / "rules").write_text(rules)
    options = {"trace": tmp_path / "trace", "rules": tmp_path / "rules", "check": False}
    job = launch.run(train, "hand_written", {"tp": 2}, ranks=2, **options)
    assert job.codes == [0, 0]
    assert complaint in job.output
    assert report("explain", job.trace)["verdict"] != "ok"
