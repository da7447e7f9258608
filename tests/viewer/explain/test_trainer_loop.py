"""Faults in the optimizer and in a run's course, planted by the trainer, beside healthy twins."""

# One case a line reads better than wrapped ones.
# ruff: noqa: E501

import pytest

from bench.accuracy.harness import headline, report

TINY = "--hidden-size 32 --ffn-hidden-size 48 --num-layers 2 --seq-length 32 --threads 1"
SHORT = "--steps 12 --global-batch-size 2"
LONG = "--steps 80 --global-batch-size 4 --lr 3e-3"
# With so few tokens a step, the gradient norm is erratic.
NOISY = "--steps 80 --global-batch-size 2 --lr 3e-3"
FC2, ACT = "layers.1.mlp.fc2", "layers.1.mlp.act"
ROPE, ROUTER = "layers.1.attn.rope", "layers.1.moe.router"
WARM_UP = "--global-batch-size 2 --lr-warmup-iters 20"

# Flags, fault, fields of the first finding, and words in its message or details.
AUDITED = [
    (f"{SHORT} --pp 2", f"no-update@{FC2}", {"kind": "update", "step": 0, "site": FC2}, "optimizer"),
    (f"{SHORT} --bf16 --lr 1e-6", "round-update@optimizer", {"kind": "update", "step": 0, "phase": "optimizer"}, "round"),
    (SHORT, "keep-gradients@optimizer,from=4", {"kind": "update", "step": 4}, "clear"),
    (f"{SHORT} --dp 2", "keep-gradients@optimizer", {"kind": "update", "step": 1}, "clear"),
    ("--steps 4 --global-batch-size 3 --dp 3", "scale-lr@optimizer,rank=1,from=2,value=2", {"kind": "update", "step": 2, "phase": "optimizer", "ranks": [1]}, "learning rate"),
    ("--steps 4 --global-batch-size 3 --dp 3 --clip-grad 0.1", "no-clip@optimizer,rank=2,from=1", {"kind": "update", "step": 1, "phase": "optimizer", "ranks": [2]}, "clip"),
    ("--steps 4 --global-batch-size 3 --dp 3", f"wrong-buffer@{ROPE},rank=1", {"kind": "replica-mismatch", "step": 0, "site": ROPE, "ranks": [1]}, "inv_freq"),
    (f"{SHORT} --pp 2", f"inf-state@{FC2},step=3", {"kind": "non-finite", "step": 3, "site": FC2, "phase": "optimizer", "ranks": [1]}, "exp_avg_sq"),
    ("--steps 30 --global-batch-size 2 --fp16", f"inf@{FC2},phase=backward,from=4", {"kind": "non-finite", "step": 4, "site": FC2, "ranks": [0]}, "scale"),
]  # fmt: skip

# These need not fail the run, so a warning will do.
NOTICED = [
    (SHORT, f"no-gradient@{FC2}", {"kind": "update", "step": 0, "site": FC2}, "gradient"),
    (SHORT, "lose-state@optimizer,step=6", {"kind": "update", "step": 6, "phase": "optimizer"}, "state"),
    (f"{SHORT} --tp 2", f"equal-shards@{FC2}", {"kind": "update", "step": 0, "site": FC2}, "equal"),
    (f"{LONG} --dp 2", "bad-sample@batch,step=60,value=1", {"kind": "spike", "step": 60, "ranks": [1]}, "Sample 1"),
    (LONG, "scale-lr@optimizer,from=60,value=300", {"kind": "spike", "step": 60, "phase": "optimizer"}, "learning rate"),
    (LONG, f"scale@{ACT},step=60,value=300", {"kind": "spike", "step": 60, "site": ACT, "ranks": [0]}, "times as large"),
    (f"{LONG} --dp 2", f"scale@{ACT},step=60,rank=1,value=300", {"kind": "spike", "step": 60, "site": ACT, "ranks": [1]}, "rank 1"),
    (LONG, f"grow@{ACT},from=50,value=1.3", {"kind": "spike", "site": ACT}, "grow"),
    (LONG, f"grow@{ROPE},from=50,value=1.3", {"kind": "spike", "site": ROPE}, "logit"),
    (f"{LONG} --model tiny-moe --moe-aux-loss-coeff 0.01", f"collapse-router@{ROUTER},from=60", {"kind": "spike", "step": 60, "site": ROUTER}, "collapse"),
    (LONG, f"scale@{FC2},from=40,value=0", {"step": 40, "site": FC2}, "zero"),
    (f"{LONG} --dp 2", "leak@loss,rank=1,value=4", {"ranks": [1]}, "memory"),
]  # fmt: skip

# A run that is consistent in itself needs a reference.
DIFFED = [
    (f"{SHORT} --clip-grad 0.1", "no-clip@optimizer,from=3", {"step": 3, "phase": "optimizer"}, "clip"),
    (SHORT, "scale-lr@optimizer,from=3,value=1.5", {"step": 3, "phase": "optimizer"}, "learning rate"),
    (SHORT, "lose-state@optimizer,step=6", {"step": 6, "phase": "optimizer"}, "state"),
    (f"{SHORT} --tie-embeddings", "untie@lm_head", {"step": 0}, "tied"),
]  # fmt: skip

RESUMED = [
    ("lose-state@optimizer,step=4", "state"),
    ("reset-schedule@optimizer", "learning rate"),
    ("replay-data@batch", "step 0"),
]


def cases(table):
    return pytest.mark.parametrize(
        ("flags", "fault", "fields", "words"), table, ids=[case[1] for case in table]
    )


def expect_cause(result, fields, words):
    assert result["findings"], headline(result)
    cause = result["findings"][0]
    assert {key: cause[key] for key in fields} == fields, headline(result)
    assert cause["severity"] != "note", headline(result)
    assert words in " ".join([cause["message"], *cause["details"]])


@cases(AUDITED)
def test_the_audit_fails_the_run(trace_of, flags, fault, fields, words):
    result = report("explain", trace_of(f"{TINY} {flags} --inject {fault}"))
    assert result["verdict"] == "failed", headline(result)
    expect_cause(result, fields, words)


@cases(NOTICED)
def test_explain_notices_it(trace_of, flags, fault, fields, words):
    expect_cause(report("explain", trace_of(f"{TINY} {flags} --inject {fault}")), fields, words)


@pytest.mark.parametrize("flags", sorted({NOISY, *(case[0] for case in AUDITED + NOTICED)}))
def test_the_healthy_twin_has_no_warning(trace_of, flags):
    result = report("explain", trace_of(f"{TINY} {flags}"))
    assert result["verdict"] == "ok", headline(result)
    assert [each["message"] for each in result["findings"] if each["severity"] != "note"] == []


@cases(DIFFED)
def test_diff_names_the_optimizers_input(trace_of, flags, fault, fields, words):
    healthy = f"{TINY} {flags}"
    result = report("diff", trace_of(healthy), trace_of(f"{healthy} --inject {fault}"))
    assert result["verdict"] == "diverged", headline(result)
    expect_cause(result, fields, words)


@pytest.fixture(scope="module")
def resume(trace_of, tmp_path_factory):
    """Compares a whole run with one that resumes at step 4."""
    model = tmp_path_factory.mktemp("checkpoint") / "model"
    trace_of(f"{TINY} {WARM_UP} --steps 4 --save {model}")
    whole = f"{TINY} {WARM_UP} --steps 8"
    return lambda flags: report(
        "diff", trace_of(whole), trace_of(f"{whole} --load {model} {flags}")
    )


def test_a_healthy_resume_is_ok(resume):
    result = resume("")
    assert result["verdict"] == "ok", headline(result)


@pytest.mark.parametrize(("fault", "words"), RESUMED)
def test_diff_names_what_a_resume_lost(resume, fault, words):
    result = resume(f"--inject {fault}")
    assert result["verdict"] == "diverged", headline(result)
    expect_cause(result, {"step": 4}, words)
