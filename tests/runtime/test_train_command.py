"""The command line: bad input, failures, and other launchers."""

import json
import os
import shutil
import struct
import subprocess

import pytest

from tests.runtime.training import SMALL, only_error, read_metrics, run, train


def mpirun(ranks):
    """An outside launcher, kept off the network where the system allows that."""
    words = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
    words += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    private = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if shutil.which("unshare") and subprocess.run([*private, "true"]).returncode == 0:
        return [*private, *words, "--allow-run-as-root"]
    return [*words, "--allow-run-as-root"] if os.geteuid() == 0 else words


def own_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("rankscope")]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    """A folder with a finished run's outputs and some broken inputs."""
    folder = tmp_path_factory.mktemp("earlier")
    train(folder, SMALL, "--steps 2 --trace trace --save model")
    shutil.copytree(folder / "model", folder / "mixed")
    shutil.copy(folder / "model/model.safetensors", folder / "mixed/optimizer.safetensors")
    (folder / "cut.bin").write_bytes(bytes(200))
    (folder / "cut.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQi", 1, 8, 10, 11, 10))
    (folder / "text.txt").write_text("Some text to train on.")
    return folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 3", "--tp 3 does not divide the model's 8 attention heads"),
        ("--tp 8", "--tp 8 does not divide the model's 4 query groups"),
        ("--tp 4 --cp 2 --cp-comm-type a2a", "--tp 4 x --cp 2 does not divide the model's 4 query"),
        ("--pp 3", "--pp 3 does not divide the model's 4 layers"),
        ("--dp 3", "global"),
        ("--dp 2000 --global-batch-size 2000", "at most 1024 are started on one host"),
        ("--ep 2", "--ep 2 needs a model with experts"),
        ("--model tiny-moe --ep 2", "--ep 2 does not divide --tp 1 x --cp 1 x --dp 1"),
        ("--model no-such-model", "--model no-such-model is not tiny-dense"),
        ("--tp 2 --data-path cut", "cut.idx"),
        ("--tp 2 --data-path missing", "missing"),
        ("--tp 2 --swiglu", "unknown flag --swiglu"),
        ("--target sm_1", "--target sm_1 is unknown"),
        ("--trace-steps 3-1", "--trace-steps"),
        ("--tp 2 --inject nan@layers.9.mlp.act", "no site 'layers.9.mlp.act'"),
        ("--inject skip-collective@loss", "needs a site that makes a collective"),
        ("--metrics nowhere/metrics.jsonl", "nowhere/metrics.jsonl cannot be written"),
        ("--data-path text.txt --metrics text.txt", "would overwrite the training data"),
        ("--save fresh --trace fresh/trace", "fresh/trace cannot be in it"),
        ("--load nowhere", "--load nowhere is not an existing folder"),
        ("--load model --num-layers 1", "has --num-layers 2, but this run has 1"),
        ("--load mixed --seq-length 32", "optimizer.safetensors does not belong to this model"),
        ("--load model", "trained with --seq-length 32, not 128"),
        ("--model tiny-moe --route-like trace", "--route-like trace has num_layers 2"),
        ("--add-qkv-bias --qk-layernorm --save fresh", "bias"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(earlier_run, flags, message):
    before = snapshot(earlier_run)
    result = run("--trace trace --overwrite --metrics metrics.jsonl", flags, cwd=earlier_run)
    assert message in only_error(result, 2)
    assert result.stdout == ""
    assert snapshot(earlier_run) == before


@pytest.mark.parametrize("flags", ["--trace trace", "--trace trace --tp 2", "--save model"])
def test_earlier_results_are_not_replaced_unasked(earlier_run, flags):
    before = snapshot(earlier_run)
    result = run(SMALL, "--metrics metrics.jsonl", flags, cwd=earlier_run)
    assert "--overwrite" in only_error(result, 2)
    assert snapshot(earlier_run) == before


def test_overwrite_replaces_the_whole_trace(tmp_path):
    train(tmp_path, SMALL, "--steps 1 --dp 2 --trace trace")
    old = set((tmp_path / "trace").iterdir())
    train(tmp_path, SMALL, "--steps 1 --trace trace --overwrite")
    new = set((tmp_path / "trace").iterdir())
    assert new
    assert not new & old


def test_shows_progress_once_and_writes_metrics(tmp_path):
    flags = "--train_iters=2 --tensor_model_parallel_size 2 --metrics m.jsonl"
    result = run(SMALL, flags, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "on 2 ranks (tp 2)" in result.stdout
    steps = [line.split() for line in result.stdout.splitlines() if line.startswith("step")]
    metrics = read_metrics(tmp_path / "m.jsonl")
    assert [(int(words[1]), words[3]) for words in steps] == [
        (row["step"], f"{row['loss']:.4f}") for row in metrics
    ]
    assert [row["step"] for row in metrics] == [0, 1]
    assert all(row["grad_norm"] > 0 and row["seconds"] > 0 for row in metrics)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.jsonl"]


def test_experts_under_tp_turn_sequence_parallelism_on():
    result = run(SMALL, "--steps 1 --model tiny-moe --tp 2 --ep 2")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Sequence parallelism is on" in result.stdout


def test_non_finite_weights_do_not_replace_a_checkpoint(tmp_path):
    train(tmp_path, SMALL, "--steps 1 --save model")
    before = snapshot(tmp_path / "model")
    flags = "--steps 2 --tp 2 --load model --save model --inject nan@optimizer,rank=1"
    assert "weights are not finite after step 1" in only_error(run(SMALL, flags, cwd=tmp_path), 1)
    assert snapshot(tmp_path / "model") == before


def test_a_nan_ends_the_run_after_that_steps_metrics(tmp_path):
    flags = "--tp 2 --metrics m.jsonl --inject nan@layers.1.attn.core,rank=1,step=1 --trace"
    result = run(SMALL, flags, tmp_path / "my trace", cwd=tmp_path)
    message = only_error(result, 1)
    assert "the loss is NaN at step 1" in message
    assert message.endswith(f"`rankscope explain '{tmp_path}/my trace'`")
    assert [row["loss"] is None for row in read_metrics(tmp_path / "m.jsonl")] == [False, True]


def test_an_attention_back_end_that_cannot_run_is_not_replaced():
    flags = f"{SMALL} --steps 1 --kv-channels 258"
    assert run(flags).returncode == 0
    message = only_error(run(flags, "--attention-backend flash"), 1)
    assert "no attention back end can run (flash: head size 258" in message


def test_an_illegal_launch_plan_fails_under_target(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text('{"input_ids": [1]}\n' * 65536)
    flags = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --num-query-groups 1"
    flags += " --ffn-hidden-size 8 --vocab-size 2 --seq-length 65536 --global-batch-size 1"
    assert run(flags, "--steps 1 --data-path", data).returncode == 0
    message = only_error(run(flags, "--steps 1 --target sm_90 --data-path", data), 1)
    assert "layers.0.attn.rope" in message
    assert "grid.y is 65536" in message


def test_joins_an_outside_launcher_and_infers_dp(tmp_path):
    expected = train(tmp_path, SMALL, "--steps 2 --tp 2 --dp 2")
    result = run(SMALL, "--steps 2 --tp 2 --metrics m.jsonl", prefix=mpirun(4), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "on 4 ranks (tp 2, dp 2)" in result.stdout
    losses = [row["loss"] for row in read_metrics(tmp_path / "m.jsonl")]
    assert losses == pytest.approx([row["loss"] for row in expected], rel=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 3", "needs a multiple of 3 ranks, but the launcher started 2"),
        ("--swiglu", "unknown flag --swiglu"),
        ("--trace trace", "already holds a trace"),
    ],
)
def test_bad_input_is_told_once_under_an_outside_launcher(earlier_run, flags, message):
    result = run(flags, prefix=mpirun(2), cwd=earlier_run)
    assert result.returncode == 2
    (line,) = own_lines(result)
    assert message in line


@pytest.mark.parametrize("outside", [False, True])
def test_a_failure_on_some_ranks_is_told_once(tmp_path, outside):
    data = tmp_path / "data.jsonl"
    documents = [[1] * 32, [1] * 7 + [300] + [1] * 24]
    data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    flags = (SMALL, "--tp 2 --dp 2 --global-batch-size 2 --data-path", data)
    result = run(*flags, prefix=mpirun(4) if outside else ())
    assert result.returncode == 1
    (line,) = own_lines(result) if outside else result.stderr.splitlines()
    assert "rank 2, step 0, embedding" in line
    assert "token id 300 at sample 1, position 7 (line 2 of the data)" in line
