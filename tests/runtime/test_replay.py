"""rankscope-replay tells a faulty kernel from faulty inputs."""

import json
import subprocess

import pytest

from tests.runtime.training import SMALL, run


def record(folder, flags):
    run(SMALL, "--seq-length 30 --global-batch-size 2 --steps 2 --trace trace", flags, cwd=folder)
    return folder / "trace"


def replay(trace, flags=""):
    command = ["rankscope-replay", trace, *flags.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def report(trace, flags=""):
    result = replay(trace, f"--json {flags}")
    parsed = json.loads(result.stdout)
    assert result.returncode == {"ok": 0, "failed": 1}[parsed["verdict"]]
    return parsed


@pytest.mark.parametrize(
    "flags",
    [
        "--add-qkv-bias --attention-backend unfused --make-vocab-size-divisible-by 100",
        "--model tiny-moe --bf16 --micro-batch-size 2 --init-method-std 0.2",
        "--model tiny-moe --moe-router-pre-softmax --tp 2 --sp --cp 2 --ep 2",
        "--fp16 --pp 2 --tie-embeddings --recompute-granularity full",
        "--model tiny-moe --bf16 --cp 2 --cp-comm-type a2a --moe-aux-loss-coeff 0.1",
        "--tp 2 --dp 2 --use-distributed-optimizer --tie-embeddings --vocab-size 257",
    ],
)
def test_every_operation_of_a_healthy_run_agrees(tmp_path, flags):
    result = report(record(tmp_path, f"{flags} --level full"))
    assert result["at_fault"] == "nothing", result
    assert result["replayed"] > 80
    unjudged = replay(tmp_path / "trace").stdout.split("not judged")[1]
    assert "reads data or state that no trace holds" in unjudged


@pytest.mark.parametrize(
    ("layout", "site", "phase"),
    [
        ("--cp 2", "layers.1.attn.core", "forward"),
        ("--cp 2", "layers.1.attn.core", "backward"),
        ("--tp 2", "loss", "backward"),
        ("--model tiny-moe --cp 2 --moe-aux-loss-coeff 0.1", "layers.1.moe.router", "backward"),
        ("--dp 2", "embedding", "backward"),
        ("--dp 2 --use-distributed-optimizer --bf16", "optimizer", "optimizer"),
    ],
)
def test_operations_over_ranks_microbatches_and_steps(tmp_path, layout, site, phase):
    fault = f"scale@{site},rank=1,step=1,phase={phase},value=1.001"
    result = report(record(tmp_path, f"{layout} --level full --inject {fault}"), f"--site {site}")
    found = [result[key] for key in ("at_fault", "site", "phase", "rank", "step")]
    assert found == ["kernel", site, phase, 1, 1]


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("model", "sites"),
    [
        ("tiny-dense", "attn_norm attn.qkv attn.rope attn.core attn mlp.act"),
        ("tiny-moe", "attn.k_norm moe.router moe.dispatch moe.experts moe.combine"),
    ],
)
def test_a_small_error_is_found_in_the_operation_that_made_it(tmp_path, model, sites, phase):
    sites = [f"layers.1.{site}" for site in sites.split()] + ["loss"]
    faults = " ".join(
        f"--inject scale@{site},phase={phase},step={step},value=1.001"
        for step, site in enumerate(sites)
    )
    trace = record(tmp_path, f"--model {model} --steps {len(sites)} --level full {faults}")
    for step, site in enumerate(sites):
        result = report(trace, f"--step {step}")
        assert (result["at_fault"], result["site"], result["phase"]) == ("kernel", site, phase)
    assert report(trace, "--step 1 --site loss")["verdict"] == "ok"


def test_a_captured_nan_from_finite_inputs_is_the_kernels(tmp_path):
    trace = record(tmp_path, "--tp 2 --inject nan@layers.1.attn.core,rank=1,step=1")
    result = report(trace)
    assert (result["at_fault"], result["site"]) == ("kernel", "layers.1.attn.core")
    assert (result["rank"], result["step"]) == (1, 1)
    assert result["outputs"][0]["kernel_error"] < 1e-6
    assert "The kernel is at fault" in replay(trace).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vocab-size 100", "is outside the vocabulary of 100"),
        ("--fp16 --init-method-std 200", "which fp16 cannot hold"),
        ("--level full --inject garbage@loss", "the loss mask holds"),
        ("--level full --cp 2 --target sm_90 --inject local-boundaries@batch", "no sequence"),
    ],
)
def test_bad_inputs_clear_the_kernel(tmp_path, flags, message):
    result = report(record(tmp_path, flags))
    assert result["at_fault"] == "inputs"
    assert message in result["message"]


@pytest.mark.parametrize(
    ("flags", "selection", "message"),
    [
        ("", "--site lm_head --step 1", "`--level full --trace-steps 1 --trace-ranks 0 "),
        ("--inject segv@final_norm,step=1", "", "rms_norm at final_norm (rank 0, step 1,"),
        ("--level full --trace-sites lm_head", "", "lacks the values of its inputs"),
        ("--cp 2 --inject nan@layers.0.attn.core,rank=0", "", "on other ranks"),
        ("--level full", "--site optimizer --step 1", "cannot be replayed"),
        ("--level full", "--site nowhere", "no recorded operation"),
        ("--steps 0", "--phase sideways", "--phase"),
    ],
)
def test_what_cannot_be_replayed_is_not_called_ok(tmp_path, flags, selection, message):
    result = replay(record(tmp_path, flags), selection)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [("bad-grid", 1, "launch was illegal"), ("segv", 2, "never finished")],
)
def test_an_operation_that_failed_never_counts_as_agreeing(tmp_path, fault, code, words):
    trace = record(tmp_path, f"--level full --inject {fault}@layers.1.mlp.act")
    result = replay(trace, "--site layers.1.mlp.act")
    assert result.returncode == code
    assert words in result.stdout + result.stderr
