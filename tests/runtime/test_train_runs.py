"""What must not change a run's results, and what must."""

import json
from pathlib import Path

import pytest

from tests.runtime.training import (
    SMALL,
    only_error,
    read_safetensors,
    run,
    train,
    worst_error,
)

REAL_TEXT = Path(__file__).parents[3] / "shared/data/indexed/meg-gpt2-openwebtext_text_document.idx"
MOE = f"{SMALL} --model tiny-moe"


def column(metrics, key):
    return [row[key] for row in metrics]


def saved_bytes(folder):
    return [(folder / f"{name}.safetensors").read_bytes() for name in ("model", "optimizer")]


@pytest.mark.skipif(not REAL_TEXT.exists(), reason="needs the OpenWebText sample")
def test_learns_real_text(tmp_path):
    flags = "--vocab-size 5000 --steps 60 --lr 3e-3 --data-path"
    losses = column(train(tmp_path, flags, REAL_TEXT.with_suffix("")), "loss")
    assert losses[0] == pytest.approx(8.5, abs=0.1)
    assert max(losses[-10:]) < 7.5


def test_learns_the_built_in_sample(tmp_path):
    losses = column(train(tmp_path, SMALL, "--steps 40 --lr 1e-2"), "loss")
    assert losses[-1] < 0.65 * losses[0]


def test_initial_weights_depend_on_the_seed_alone(tmp_path):
    flags = f"{MOE} --vocab-size 257 --steps 0"
    train(tmp_path, flags, "--save one")
    train(tmp_path, flags, "--save many --tp 2 --sp --pp 2 --ep 2")
    train(tmp_path, flags, "--save other --seed 7")
    assert saved_bytes(tmp_path / "one") == saved_bytes(tmp_path / "many")
    assert saved_bytes(tmp_path / "one") != saved_bytes(tmp_path / "other")


def test_recording_threads_and_recomputation_change_no_bit(tmp_path):
    flags = f"{MOE} --bf16 --cp 2 --ep 2 --steps 3 --save model"
    plain = train(tmp_path / "plain", flags)
    for name, extra in {
        "recorded": "--trace trace --level full --target sm_90 --poison",
        "recomputed": "--recompute-granularity full --threads 2 --trace trace --level events",
    }.items():
        assert train(tmp_path / name, flags, extra) == plain
        assert saved_bytes(tmp_path / name / "model") == saved_bytes(tmp_path / "plain/model")


def test_first_steps_do_not_depend_on_the_length_of_the_run(tmp_path):
    flags = f"{SMALL} --lr-warmup-iters 3"
    assert train(tmp_path, flags, "--steps 2") == train(tmp_path, flags, "--steps 5")[:2]


def test_resuming_is_exact_and_works_in_another_layout(tmp_path):
    flags = f"{MOE} --tie-embeddings --fp16 --loss-scale-window 3 --initial-loss-scale 256"
    whole = train(tmp_path / "whole", flags, "--steps 5 --save model")
    assert column(whole, "loss_scale") == [256, 256, 256, 512, 512]
    train(tmp_path / "parts", flags, "--steps 2 --save model")
    assert train(tmp_path / "parts", flags, "--steps 5 --load model --save model") == whole
    assert saved_bytes(tmp_path / "parts/model") == saved_bytes(tmp_path / "whole/model")

    flags = f"{MOE} --tie-embeddings --adam-eps 1e-4"
    whole = train(tmp_path / "one", flags, "--steps 4 --save model")
    sharded = "--use-distributed-optimizer --save model"
    train(tmp_path / "moved", flags, "--steps 2 --dp 2 --pp 2 --ep 2", sharded)
    moved = train(tmp_path / "moved", flags, "--steps 4 --tp 2 --sp --load model", sharded)
    assert column(moved, "loss") == pytest.approx(column(whole, "loss"), rel=1e-6)
    for name in ("model", "optimizer"):
        files = (tmp_path / run_name / f"model/{name}.safetensors" for run_name in ("moved", "one"))
        error, tensor = worst_error(*map(read_safetensors, files))
        assert error < 1e-5, tensor


def test_a_failed_run_keeps_its_last_periodic_checkpoint(tmp_path):
    flags = "--steps 9 --save model --save-interval 2 --inject nan@loss,step=5"
    assert "the loss is NaN at step 5" in only_error(run(SMALL, flags, cwd=tmp_path), 1)
    resumed = train(tmp_path, "--seq-length 32 --steps 6 --load model")
    assert resumed == train(tmp_path, SMALL, "--steps 6")[4:]


def test_fp16_overflow_skips_the_step_and_halves_the_scale(tmp_path):
    metrics = train(tmp_path, SMALL, "--fp16 --initial-loss-scale 1e8 --steps 16 --save model")
    skips = sum(column(metrics, "skipped"))
    assert 0 < skips < 16
    assert (metrics[0]["skipped"], metrics[0]["grad_norm"]) == (True, None)
    assert metrics[-1]["loss_scale"] == 1e8 / 2**skips
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    state = json.loads((tmp_path / "model/rankscope_state.json").read_text())
    assert state["optimizer_steps"] == 16 - skips

    fixed = run(SMALL, "--fp16 --loss-scale 1e8")
    assert "the gradient norm is" in only_error(fixed, 1)


def test_shards_and_steps_without_counted_tokens_give_no_nan(tmp_path):
    ignored = {"input_ids": list(range(30)), "labels": [-100] * 30}
    # Only the first CP rank holds the one counted token, and only it holds the short pack.
    barely = {"input_ids": [5, 6], "labels": [-100, 6]}
    data = tmp_path / "data.jsonl"
    documents = [
        ignored,
        ignored,
        {**ignored, "input_ids": [1] * 32, "labels": [-100] * 32},
        barely,
    ]
    data.write_text("".join(json.dumps(document) + "\n" for document in documents))
    flags = (MOE, "--global-batch-size 2 --steps 2 --moe-aux-loss-coeff 0 --data-path", data)

    one = train(tmp_path, *flags)
    assert column(one, "tokens") == [0, 1]
    assert (one[0]["loss"], one[0]["grad_norm"]) == (0, 0)
    split = train(tmp_path, *flags, "--cp 4 --ep 4")
    for key in ("loss", "grad_norm"):
        assert column(split, key) == pytest.approx(column(one, key), rel=1e-5)


def test_weights_like_restarts_each_step_from_the_reference(tmp_path):
    flags = f"{SMALL} --vocab-size 257 --steps 3"
    reference = train(tmp_path, flags, "--lr 1e-2 --tp 2 --trace reference --level full")
    # Left alone, this run would not move.
    following = train(tmp_path, flags, "--lr 0 --pp 2 --weights-like reference")
    assert column(following, "loss") == pytest.approx(column(reference, "loss"), rel=1e-6)

    longer = run(flags, "--steps 4 --weights-like reference", cwd=tmp_path)
    assert "holds no weights of step 3" in only_error(longer, 2)
    wider = run(flags, "--hidden-size 64 --weights-like reference", cwd=tmp_path)
    assert "has hidden_size 32, but this run has 64" in only_error(wider, 2)


def test_route_like_dictates_the_experts(tmp_path):
    flags = f"{MOE} --steps 2 --init-method-std 0.2"
    own = train(tmp_path, flags, "--cp 2 --ep 2 --trace own")
    train(tmp_path, flags, "--seed 7 --trace foreign")

    same = train(tmp_path, flags, "--tp 2 --sp --micro-batch-size 2 --route-like own")
    assert column(same, "loss") == pytest.approx(column(own, "loss"), rel=1e-5)
    misled = train(tmp_path, flags, "--route-like foreign")
    assert misled[0]["loss"] != pytest.approx(own[0]["loss"], rel=1e-4)

    no_values = run(flags, "--weights-like own", cwd=tmp_path)
    assert "record it with --level full" in only_error(no_values, 2)
