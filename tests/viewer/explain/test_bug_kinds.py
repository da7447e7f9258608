"""The kinds of bug that public reports are full of, each beside its healthy twin."""

# One case a line reads better than wrapped ones.
# ruff: noqa: E501

import json
import os
import signal
import subprocess
import time

import pytest

from bench.accuracy.harness import headline, rankscope, report

# Layout, fault, and the first finding's kind, site, ranks, and words in its message or details.
EXPLAINED = [
    ("--tp 2 --cp 2", "nan@layers.1.mlp.fc2,rank=2,step=1", "non-finite", "layers.1.mlp.fc2", [2], "spread to rank 3 by the all-reduce"),
    ("--pp 2", "nan@layers.3.attn.core,rank=1,phase=backward", "non-finite", "layers.3.attn.core", [1], "to rank 0 by the receive"),
    ("--fp16", "inf@layers.0.mlp.act,step=1", "non-finite", "layers.0.mlp.act", [0], "Inf first appears"),
    ("--tp 2", "skip-collective@layers.1.attn.proj", "collective-mismatch", "layers.1.attn.proj", [0, 1], "without its reduction"),
    ("--tp 2", "double-collective@layers.1.attn.proj", "collective-mismatch", "layers.1.attn.proj", [0, 1], "2"),
    ("--tp 2", "skip-collective@layers.1.attn.proj,rank=1", "collective-mismatch", "layers.1.attn.proj", [1], "skipped"),
    ("--tp 2", "double-collective@layers.1.attn.proj,rank=0", "collective-mismatch", "layers.1.attn.proj", [0], "once more"),
    ("--cp 3", "skip-collective@layers.0.attn.core,rank=0,phase=backward", "collective-mismatch", "layers.0.attn.core", [0], "are skipped"),
    ("--cp 4 --cp-comm-type a2a", "double-collective@layers.0.attn.core,rank=2,phase=backward", "collective-mismatch", "layers.0.attn.core", [2], "are repeated"),
    ("--tp 2 --sp", "skip-collective@layers.1.attn_norm", "collective-mismatch", "layers.1.attn_norm", [0, 1], "does not hold"),
    ("--model tiny-moe --dp 2 --ep 2", "skip-collective@layers.1.moe.dispatch", "collective-mismatch", "layers.1.moe.dispatch", [0, 1], "does not hold"),
    ("--model tiny-moe --dp 2 --ep 2", "skip-collective@layers.1.moe.combine,rank=1", "collective-mismatch", "layers.1.moe.combine", [1], "skipped"),
    ("--tp 2", "kill@layers.1.mlp.fc1", "crash", "layers.1.mlp.fc1", [0, 1], "vanished"),
    ("--pp 2", "nan@batch", "non-finite", "batch", [0, 1], "NaN"),
    ("--dp 4", "short-collective@layers.1.mlp.fc1,rank=2,phase=backward", "collective-mismatch", "layers.1.mlp.fc1", [2], "different sizes"),
    ("--seq-length 700 --steps 1", "merge-sequences@layers.1.attn.core", "contract", "layers.1.attn.core", [0], "differs from that of batch"),
    ("--dp 4", "bitflip@optimizer,rank=2,step=1", "replica-mismatch", "optimizer", [2], "differs from its replicas"),
    ("--tp 2", "omit-from-norm@lm_head", "contract", "optimizer", [0, 1], "lm_head weight.grad, left out"),
    ("--recompute-granularity full", "bitflip@layers.2.mlp.act,pass=1", "replica-mismatch", "layers.2.mlp.act", [0], "Recomputing"),
    ("--model tiny-moe --dp 2 --ep 2 --poison", "unwritten@layers.1.moe.experts,rank=1", "contract", "layers.1.moe.experts", [1], "unwritten"),
    ("--tp 2 --target sm_90", "bad-grid@layers.2.mlp.act,rank=1", "launch-config", "layers.2.mlp.act", [1], "grid"),
    ("--dp 2", "same-data@batch", "contract", "batch", [0, 1], "the same tokens"),
    ("--cp 4", "other-data@batch,rank=2", "contract", "batch", [2], "read different samples"),
    ("--cp 2", "shift-labels@batch", "contract", "batch", [0, 1], "shifted after the CP split"),
    ("--tp 2 --cp 2", "kill@layers.2.attn.qkv,rank=3,step=1", "crash", "layers.2.attn.qkv", [3], "vanished"),
    ("--pp 2", "oom@layers.3.mlp.fc1,rank=1", "out-of-memory", "layers.3.mlp.fc1", [1], "out of memory"),
    ("--tp 2 --cp 2", "hang@layers.2.mlp.fc1,rank=2,step=1", "hang", "layers.2.mlp.fc1", [2], "Waiting for rank 2"),
]  # fmt: skip

# These leave a run consistent in itself, so only a reference shows them.
DIFFED = [
    ("--cp 2", "shift-labels@batch", "batch", [0, 1], "at the edges of shards"),
    ("--cp 2", "local-positions@layers.1.attn.rope", "layers.1.attn.rope", [1], "differs"),
    ("--cp 3", "swap-rows@embedding,rank=1,phase=backward", "embedding", [1], "weight.grad"),
    ("--tp 2 --dp 2", "garbage@embedding,rank=2,phase=backward", "embedding", [2], "weight.grad"),
    ("--pp 2", "wipe-accumulation@layers.2.mlp.fc1", "layers.2.mlp.fc1", [1], "weight.grad"),
    ("--dp 2", "scale@layers.0.attn.qkv,phase=backward,value=0.5", "layers.0.attn.qkv", [0, 1], "1 / DP size"),
]  # fmt: skip


def words_of(finding):
    return " ".join([finding["message"], *finding["details"]])


@pytest.mark.parametrize(("layout", "fault", "kind", "site", "ranks", "words"), EXPLAINED)
def test_explain_names_it(trace_of, layout, fault, kind, site, ranks, words):
    result = report("explain", trace_of(f"{layout} --timeout 8 --inject {fault}"))
    assert result["verdict"] == "failed", headline(result)
    cause = result["findings"][0]
    assert (cause["kind"], cause["site"], cause["ranks"]) == (kind, site, ranks), headline(result)
    assert not set(cause["victims"]) & set(ranks)
    assert words in words_of(cause)


@pytest.mark.parametrize(("layout", "fault", "site", "ranks", "words"), DIFFED)
def test_diff_names_it(trace_of, layout, fault, site, ranks, words):
    result = report("diff", trace_of(), trace_of(f"{layout} --inject {fault}"))
    cause = result["findings"][0]
    assert (result["verdict"], cause["site"], cause["ranks"]) == ("diverged", site, ranks)
    assert words in words_of(cause)
    assert report("diff", trace_of(), trace_of(layout))["verdict"] == "ok"


@pytest.mark.parametrize("layout", sorted({case[0] for case in EXPLAINED}))
def test_the_healthy_twin_is_ok(trace_of, layout):
    result = report("explain", trace_of(layout))
    assert result["verdict"] == "ok", headline(result)


def test_a_fallback_that_nobody_asked_for_is_reported(trace_of):
    fallback = report("explain", trace_of("--bf16 --target sm_70"))["findings"][0]
    assert (fallback["kind"], fallback["evidence"]["chosen"]) == ("backend-fallback", "unfused")
    assert report("explain", trace_of("--bf16 --target sm_90"))["findings"] == []


def test_a_skipped_step_of_the_loss_scaler_is_a_note(trace_of):
    result = report("explain", trace_of("--fp16 --initial-loss-scale 4194304 --steps 8"))
    assert result["verdict"] == "ok", headline(result)
    assert result["findings"][0]["evidence"]["skipped_steps"][0] == 0


def test_without_tensors_a_nan_is_reported_and_nobody_is_blamed(trace_of):
    result = report("explain", trace_of("--tp 2 --level events --inject nan@lm_head,rank=1,step=1"))
    cause = result["findings"][0]
    assert (cause["kind"], cause["step"], cause["ranks"]) == ("non-finite", 1, [])
    assert cause["confidence"] == "unknown"


def test_a_job_is_explained_while_it_still_hangs(tmp_path):
    flags = "--tp 2 --seq-length 48 --quiet --inject hang@layers.1.mlp.act,rank=1,step=1"
    job = subprocess.Popen(["rankscope", "train", *flags.split(), "--trace", tmp_path])
    try:
        causes = []
        while job.poll() is None and len(causes) < 240 and "hang" not in causes:
            time.sleep(0.5)
            if not any(tmp_path.glob("rank1.*.rseg")):
                continue
            result = report("explain", tmp_path)
            assert result["verdict"] != "ok"
            cause = result["findings"][0]
            # On a loaded machine, a slow start can look like a hang for a moment.
            causes.append(cause["kind"] if cause["step"] == 1 else "early")
    finally:
        os.kill(job.pid, signal.SIGKILL)
        job.wait()
    assert (cause["kind"], cause["site"], cause["ranks"]) == ("hang", "layers.1.mlp.act", [1])
    assert cause["victims"] == [0]


def test_a_nan_that_is_no_overflow_is_an_error_even_if_the_step_is_skipped(trace_of):
    fault = "nan@layers.3.attn.qkv,rank=1,phase=backward,step=0"
    result = report("explain", trace_of(f"--fp16 --dp 2 --inject {fault}"))
    cause = result["findings"][0]
    assert (result["verdict"], cause["site"], cause["ranks"]) == (
        "failed",
        "layers.3.attn.qkv",
        [1],
    )


@pytest.mark.parametrize(
    ("limit", "ranks"), [("--trace-ranks 0", [1]), ("--trace-sites layers.2.*", [])]
)
def test_a_filter_that_hides_the_origin_blames_no_victim(trace_of, limit, ranks):
    trace = trace_of(f"--tp 2 {limit} --inject nan@layers.1.mlp.act,rank=1")
    cause = report("explain", trace)["findings"][0]
    assert (cause["kind"], cause["ranks"]) == ("non-finite", ranks)
    assert cause["confidence"] != "proven"


def test_a_gradient_from_a_site_that_is_not_recorded_blames_no_victim(trace_of):
    trace = trace_of("--pp 2 --trace-sites layers.0.* --inject nan@layers.3.mlp.act,rank=1")
    cause = report("explain", trace)["findings"][0]
    assert (cause["kind"], cause["ranks"], cause["confidence"]) == ("non-finite", [], "unknown")


def test_garbage_from_a_mispaired_collective_does_not_blame_its_receiver(trace_of):
    flags = "--seed 42 --fp16 --initial-loss-scale 1024 --tp 4 --cp 2 --sp --timeout 5"
    trace = trace_of(f"{flags} --inject skip-collective@embedding,rank=1,step=1")
    cause = report("explain", trace)["findings"][0]
    assert (cause["kind"], cause["site"], cause["ranks"]) == (
        "collective-mismatch",
        "embedding",
        [1],
    )


def test_a_running_job_is_inconclusive_and_a_frozen_ranks_peer_is_not_blamed(tmp_path):
    flags = "--tp 2 --steps 100000 --seq-length 16 --global-batch-size 1 --quiet --timeout 8"
    trace, metrics = tmp_path / "trace", tmp_path / "metrics"
    job = subprocess.Popen(
        ["rankscope", "train", *flags.split(), "--trace", trace, "--metrics", metrics]
    )
    try:
        while job.poll() is None and not (metrics.exists() and metrics.read_text()):
            time.sleep(0.1)
        running = report("explain", trace)
        header = rankscope("dump", trace, "--rank", 1, "--type", "header").stdout.splitlines()[0]
        os.kill(json.loads(header)["header"]["pid"], signal.SIGSTOP)
        job.wait(timeout=120)
    finally:
        job.kill()
        job.wait()
    assert running["verdict"] == "inconclusive", headline(running)
    cause = report("explain", trace)["findings"][0]
    if cause["ranks"]:
        assert (cause["ranks"], cause["victims"]) == ([1], [0])
    else:
        # It froze inside the very call that rank 0 timed out in, which a dead link looks like too.
        assert (cause["kind"], cause["evidence"]["candidate_ranks"]) == ("hang", [0, 1])


def test_a_lone_rank_killed_a_moment_ago_is_a_crash(trace_of):
    cause = report("explain", trace_of("--inject kill@lm_head,step=1"))["findings"][0]
    assert (cause["kind"], cause["site"], cause["ranks"]) == ("crash", "lm_head", [0])
