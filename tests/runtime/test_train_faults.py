"""Each planted fault does what the real bug would."""

import json
import subprocess

import pytest

from tests.runtime.training import SMALL, only_error, read_metrics, run, train

COMMON = f"{SMALL} --seq-length 62 --global-batch-size 4 --steps 1 --init-method-std 0.2"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    (step,) = train(tmp_path_factory.mktemp("healthy"), COMMON)
    return step


def changed(step, healthy):
    keys = ("loss", "grad_norm")
    return {key for key in keys if step[key] != pytest.approx(healthy[key], rel=3e-6)}


BOTH = {"loss", "grad_norm"}
NORM = {"grad_norm"}


@pytest.mark.parametrize(
    ("layout", "fault", "effect"),
    [
        ("", "bitflip@final_norm,value=31", BOTH),
        ("", "swap-rows@layers.0.mlp.act", BOTH),
        ("", "swap-rows@batch", BOTH),
        ("", "garbage@batch", BOTH),
        ("", "garbage@loss", BOTH),
        ("", "unwritten@layers.1.attn.core,phase=backward", NORM),
        ("", "merge-sequences@layers.0.attn.core", BOTH),
        ("", "local-mean@loss", BOTH),
        ("", "wipe-accumulation@lm_head", NORM),
        ("", "omit-from-norm@embedding", NORM),
        ("--recompute-granularity full", "scale@layers.1.mlp.act,pass=1,value=2", NORM),
        ("--dp 2", "same-data@batch", BOTH),
        ("--cp 2", "other-data@batch,rank=1", BOTH),
        ("--cp 2", "shift-labels@batch", BOTH),
        ("--cp 2", "local-positions@layers.0.attn.rope", BOTH),
        ("--cp 2", "skip-collective@layers.0.attn.core", BOTH),
        ("--tp 2", "skip-collective@layers.0.attn.proj", BOTH),
        ("--tp 2 --sp", "skip-collective@layers.0.attn.proj", BOTH),
        ("--dp 2", "double-collective@lm_head,phase=backward", NORM),
    ],
)
def test_silent_faults_change_what_they_should(tmp_path, healthy, layout, fault, effect):
    (step,) = train(tmp_path, COMMON, layout, "--inject", fault)
    assert changed(step, healthy) == effect


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cp 2 --inject nan-padding@layers.0.mlp.act", "the loss is NaN"),
        ("--poison --inject unwritten@lm_head", "16 of the 62 rows of output were not written"),
        ("--inject bad-grid@final_norm", "final_norm (forward): rms_norm cannot be launched"),
        ("--inject oom@lm_head", "lm_head (forward): out of memory"),
        ("--tp 2 --inject segv@layers.1.mlp.fc1,rank=1", "rank 1 died of signal 11"),
        ("--tp 2 --inject kill@optimizer,rank=0", "rank 0 died of signal 9"),
        ("--tp 2 --timeout 2 --inject hang@lm_head,rank=1", "rank 0, step 0, loss (forward)"),
        # Open MPI may report the mismatch, crash, or hang.
        ("--tp 2 --timeout 5 --inject short-collective@layers.0.mlp.fc2,rank=1", "rank"),
        (
            "--cp 2 --target sm_90 --inject local-boundaries@batch",
            "rank 1, step 0, layers.0.attn.rope (forward): rope cannot be launched on sm_90",
        ),
    ],
)
def test_loud_faults_fail_the_run(flags, message):
    assert message in only_error(run(COMMON, flags), 1)


def test_a_local_mean_divides_by_zero_on_a_shard_without_counted_tokens(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"input_ids": [1] * 8, "labels": [-100] * 7 + [1]}))
    flags = (COMMON, "--seq-length 8 --cp 2 --data-path", data)
    assert run(*flags).returncode == 0
    assert "the loss is NaN" in only_error(run(*flags, "--inject local-mean@loss"), 1)


def test_a_fault_that_changed_nothing_is_reported():
    flags = f"{COMMON} --tp 2 --inject scale@embedding,rank=1,value=2"
    assert run(flags).stderr == ""
    # Rank 1 now holds only ids that bytes never have.
    result = run(flags, "--vocab-size 512")
    assert result.returncode == 0
    assert result.stderr.splitlines() == [
        "rankscope: warning: the fault at embedding changed no value on rank 1"
    ]


def test_a_delay_fires_once_in_each_microbatch(tmp_path, healthy):
    (step,) = train(tmp_path, COMMON, "--inject delay@lm_head,value=50")
    assert step == healthy
    assert read_metrics(tmp_path / "metrics.jsonl")[0]["seconds"] >= 4 * 0.05


def test_a_leak_grows_the_live_bytes(tmp_path):
    train(tmp_path, COMMON, "--steps 3 --inject leak@loss,value=2 --trace trace --level events")
    dump = subprocess.run(["rankscope", "dump", tmp_path / "trace"], capture_output=True, text=True)
    lines = (line for line in dump.stdout.splitlines() if '"live_bytes"' in line)
    live = [json.loads(line)["metric"]["value"] for line in lines]
    assert live[2] - live[1] == pytest.approx(4 * 2 * 2**20, rel=0.01)


def test_a_nudge_is_a_rounding_error_that_any_layout_repeats(tmp_path):
    flags = f"{COMMON} --bf16 --save model --steps 0"
    plain = train(tmp_path / "plain", COMMON, "--bf16")[0]["loss"]
    nudged = train(tmp_path / "nudged", COMMON, "--bf16 --nudge")[0]["loss"]
    assert 0 < abs(nudged - plain) < 2**-8 * plain
    train(tmp_path / "one", flags, "--nudge")
    train(tmp_path / "two", flags, "--nudge --tp 2")
    one, two = (tmp_path / name / "model/model.safetensors" for name in ("one", "two"))
    assert one.read_bytes() == two.read_bytes()


def test_a_fallback_replaces_a_back_end_that_cannot_run():
    flags = f"{COMMON} --bf16 --target sm_70 --attention-backend flash"
    assert "needs the tensor cores" in only_error(run(flags), 1)
    assert run(flags, "--attention-fallback").returncode == 0
