"""The rules for layouts and flags, each with a case on either side."""

import json
import shlex
import sys
from unittest.mock import Mock

import pytest
from checking import MODEL, check, messages

from bench.accuracy import harness

MOE = "--num-experts 64 --sequence-parallel"
ULYSSES = "--context-parallel-algo ulysses_cp_algo"
VIRTUAL = "--num-layers-per-virtual-pipeline-stage"
FIRST = "--decoder-first-pipeline-num-layers"


@pytest.mark.parametrize(
    ("bad", "mended", "words"),
    [
        ("--tp 4 --pp 8", "--world-size 32", "= 32 does not divide the world size 16"),
        ("--tp 8 --num-attention-heads 4", "--tp 4", "--num-attention-heads 4"),
        (
            "--tp 8 --num-query-groups 4 --megatron-version 0.15",
            "--megatron-version 0.16",
            "groups",
        ),
        ("--num-query-groups 5", "--num-query-groups 4", "does not divide --num-attention-heads"),
        ("--num-attention-heads 24", "--kv-channels 128", "--hidden-size 2048"),
        ("--tp 4 --ffn-hidden-size 1002", "--tp 2", "--ffn-hidden-size"),
        ("--tp 4 --padded-vocab-size 32002", "--tp 2", "--padded-vocab-size"),
        ("--pp 16", "--pp 8", "--num-layers 24"),
        ("--pp 4 --num-layers 23", "--account-for-loss-in-pipeline-split", "--num-layers 23"),
        (f"--pp 4 {FIRST} 4", f"{FIRST} 3", "20 layers"),
        ("--pp 2 --pipeline-model-parallel-layout Et*3|(tt|)*10L", "--num-layers 23", "23 layers"),
        ("--pp 2 --num-layer-list 10,12", "--num-layer-list 10,14", "22 layers"),
        (f"--pp 4 {VIRTUAL} 4", f"{VIRTUAL} 3", "= 16 does not divide"),
        ("--pp 4 --vpp 2 --global-batch-size 24", "--global-batch-size 32", "interleaved"),
        ("--rampup-batch-size 8 8 1000", "--load old", "--rampup-batch-size"),
        ("--vpp 2", "--pp 2", "more than one pipeline stage"),
        ("--micro-batch-size 2 --global-batch-size 48", "--tp 2", "DP 16 = 32"),
        ("--cp 4 --seq-length 4100", "--cp 2", "--seq-length 4100"),
        ("--cp 4 --seq-length 4100 --context-parallel-algo megatron_cp_algo", ULYSSES, "4100"),
        ("--tp 8 --sp --seq-length 4100", "--tp 4", "--seq-length 4100"),
        ("--max-position-embeddings 2048", "--seq-length 2048", "more than"),
        ("--tp 2 --cp 2 --num-query-groups 2 --cp-comm-type a2a", "--cp-comm-type p2p", "groups 2"),
        (
            f"--cp 8 --tp 2 {ULYSSES} --num-attention-heads 8",
            "--tp 1 --num-query-groups 2",
            "heads",
        ),
        ("--ep 2", "--num-experts 8", "needs a model with experts"),
        ("--ep 8 --num-experts 60", "--ep 4", "--num-experts 60"),
        (f"{MOE} --tp 4 --expert-model-parallel-size 8", "--etp 1", "expert TP 4"),
        ("--tp 2 --num-experts 8", "--sp", "needs --sequence-parallel"),
        (
            "--tp 2 --num_experts 8 --sequence_parallel false",
            "--sequence_parallel true",
            "sequence",
        ),
        (f"{MOE} --moe-router-topk 65", "--moe-router-topk 8", "more than"),
        ("--overlap-param-gather --overlap-grad-reduce", "--use-distributed-optimizer", "needs"),
        ("--cp 2 --transformer-impl local", ULYSSES, "TransformerEngine"),
    ],
)
def test_a_rule_and_its_mend(bad, mended, words):
    base = f"{MODEL} --world-size 16 --global-batch-size 64 {bad}"
    errors = messages(check(base))
    assert len(errors) == 1
    assert words in errors[0]
    assert check(base, mended)["verdict"] == "ok"


@pytest.mark.parametrize(
    "flags",
    [
        f"{MODEL} --tp 2",
        "--tp 2 --world-size 4",
        f"{MODEL} --world-size 6 --tensor-model-paralel-size 3",
        f"{MODEL} --world-size 8 --tp 8 --num-query-groups 4",
    ],
)
def test_missing_evidence_is_inconclusive(flags):
    assert check(flags)["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--lr 1",
        "--tp two",
        "--tp 0",
        "--tp 2 --config /nowhere",
        "--tp 2 --target H100",
        "no.sh",
    ],
)
def test_bad_usage_gets_one_line(flags):
    result = harness.rankscope("check", *flags.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_the_map_of_64_ranks():
    layout = check(MODEL, MOE, "--tp 4 --pp 4 --cp 2 --ep 8 --etp 1 --world-size 64")["layout"]
    own = {axis: next(g for g in groups if 29 in g) for axis, groups in layout["groups"].items()}
    assert own == {
        "tp": [28, 29, 30, 31],
        "cp": [25, 29],
        "dp": [21, 29],
        "pp": [13, 29, 45, 61],
        "ep": list(range(24, 32)),
        "edp": [21, 29],
    }


@pytest.mark.long
@pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp"])
def test_the_groups_are_megatron_cores(order, monkeypatch):
    # The package imports these Triton kernels whether or not Triton is installed.
    monkeypatch.setitem(sys.modules, "megatron.core.transformer.moe.ops.paged_stash", Mock())
    state = pytest.importorskip("megatron.core.parallel_state")
    mapping = "--use-tp-pp-dp-mapping" if order.endswith("dp") else ""
    flags = "--tp 4 --cp 2 --pp 3 --etp 2 --ep 4 --world-size 120"
    groups = check(MODEL, MOE, flags, mapping)["layout"]["groups"]
    dense = state.RankGenerator(tp=4, ep=1, dp=5, pp=3, cp=2, order=order)
    expert = state.RankGenerator(tp=2, ep=4, dp=5, pp=3, cp=1, order=order)
    expected = {axis: dense.get_ranks(axis) for axis in ("tp", "cp", "dp", "pp")}
    expected |= {axis: expert.get_ranks(axis[-2:]) for axis in ("etp", "ep", "edp")}
    assert groups == {axis: sorted(ranks) for axis, ranks in expected.items()}


def test_every_reason_for_no_attention_back_end():
    job = f"{MODEL} --num-query-groups 2 --kv-channels 256 --world-size 8 --packing true"
    platform = "--attention-backend auto --target sm_90 --te-version 2.8 --flash-attn-version none"
    finding = check(job, platform, "--cudnn-version 9.1.0")["findings"][0]
    assert (finding["kind"], finding["severity"]) == ("no-backend", "error")
    assert all(version in " ".join(finding["details"]) for version in ("9.5", "9.6"))
    assert check(job, platform, "--cudnn-version 9.8.0")["verdict"] == "ok"


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 3 --num-attention-heads 48 --kv-channels 64 --world-size 3",
        f"{MOE} --tp 2 --cp 2 --cp-comm-type a2a --ep 4 --world-size 4",
        pytest.param(
            "--tp 5 --pp 3 --num-attention-heads 40 --kv-channels 64 --world-size 15",
            marks=pytest.mark.long,
        ),
        pytest.param(f"{MOE} --pp 2 --ep 4 --world-size 512", marks=pytest.mark.long),
    ],
)
def test_the_small_run_trains_in_the_same_layout(tmp_path, monkeypatch, flags):
    report = check(MODEL, flags)
    monkeypatch.chdir(tmp_path)
    result = harness.rankscope(*shlex.split(report["train_command"])[1:])
    assert result.returncode == 0, result.stderr
    recorded = json.loads(harness.rankscope("info", "small-run", "--json").stdout)["layout"]
    for axis in ("tp", "cp", "pp", "ep"):
        assert recorded[axis] == report["layout"].get(axis, 1)


def test_a_config_as_python_writes_it_is_read_and_a_broken_one_is_placed(tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"time_step_limit": [0.0, Infinity],\n"num_attention_heads": 12}')
    assert "num_attention_heads 12" in messages(check("--tp 8 --world-size 8 --config", config))[0]
    config.write_text('{"num_attention_heads": 12,\n}')
    assert "line 2" in harness.rankscope("check", "--config", config).stderr
