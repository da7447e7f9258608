"""What the trainer records of the optimizer, and what the faults in the loop do to a run."""

import json

import numpy as np
import pytest

from bench.accuracy.harness import records
from tests.runtime.training import (
    SMALL,
    only_error,
    read_metrics,
    read_safetensors,
    relative_error,
    run,
    train,
)

COMMON = f"{SMALL} --global-batch-size 4 --steps 3 --threads 1"
FC2, DOWN = "layers.1.mlp.fc2", "model.layers.1.mlp.down_proj.weight"


class Run:
    def __init__(self, folder, *flags):
        self.folder = folder
        outputs = "--trace trace --save model --save-gradients gradients"
        self.metrics = train(folder, COMMON, outputs, *flags)
        self.weights = read_safetensors(folder / "model/model.safetensors")
        self.moments = read_safetensors(folder / "model/optimizer.safetensors")
        self.gradients = read_safetensors(folder / "gradients")

    def series(self, key):
        return [row[key] for row in self.metrics]

    def tensors(self, site, name):
        every = records(self.folder / "trace", "tensor")
        return [each for each in every if (each["site"], each["tensor"]["name"]) == (site, name)]

    def prints(self, site, name, key="hash"):
        """One field of a tensor's fingerprints: rank by rank, in the order of their records."""
        found = sorted(self.tensors(site, name), key=lambda each: each["rank"])
        return [each["tensor"]["fingerprint"][key] for each in found]

    def recorded(self, metric, rank=0):
        every = (each for each in records(self.folder / "trace", "metric") if each["rank"] == rank)
        return [each["metric"]["value"] for each in every if each["metric"]["name"] == metric]

    def settings(self, weight, rank=0):
        """The attributes of each of a weight's updates."""
        made = {
            u["scope"] for u in self.tensors("optimizer", f"{weight}.update") if u["rank"] == rank
        }
        return [
            {one.pop("key"): one.popitem()[1] for one in scope["scope_begin"]["attributes"]}
            for scope in records(self.folder / "trace", "scope_begin")
            if scope["rank"] == rank and scope["id"] in made
        ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    known = {}

    def once(flags=""):
        flags = flags.strip()
        if flags not in known:
            known[flags] = Run(tmp_path_factory.mktemp("run"), flags)
        return known[flags]

    return once


def differing(one, other):
    return {name for name in one if not np.array_equal(one[name], other[name])}


def squares(array):
    return pytest.approx(np.square(array, dtype=np.float64).sum(), rel=1e-5)


@pytest.mark.parametrize("layout", ["", "--dp 2 --use-distributed-optimizer"])
def test_the_recorded_state_is_what_the_update_left(trained, layout):
    job = trained(f"--bf16 {layout}")
    saved = {kind: job.moments[f"{DOWN}.{kind}"] for kind in ("exp_avg", "exp_avg_sq")}
    for kind, expected in {**saved, "master": job.weights[DOWN]}.items():
        pieces = [each for each in job.tensors(FC2, f"weight.{kind}") if each["step"] == 2]
        assert {(each["phase"], each["tensor"]["role"]) for each in pieces} == {
            ("PHASE_OPTIMIZER", "TENSOR_ROLE_OPTIMIZER_STATE")
        }
        total = sum(each["tensor"]["fingerprint"]["sum_of_squares"] for each in pieces)
        assert total == squares(expected)
    assert not trained().tensors(FC2, "weight.master")


def test_settings_tying_and_memory_are_recorded(trained):
    job = trained("--tie-embeddings")
    last = job.settings("embedding.weight")[-1]
    assert (last["optimizer"], last["tied"], last["update_number"]) == (
        "AdamW",
        "lm_head.weight",
        3,
    )
    assert "tied" not in job.settings(f"{FC2}.weight")[-1]
    assert job.recorded("max_grad_norm") == [1, 1, 1]
    assert 2**20 < job.recorded("host_bytes")[-1] < 2**32


def test_each_tokens_loss_can_be_read(trained):
    losses = trained().tensors("loss", "token_losses")[0]["tensor"]["fingerprint"]
    rows = np.abs(losses["row_projections"])
    assert rows / rows.sum() * losses["sum"] == pytest.approx(np.log(256), rel=0.1)
    assert rows.max() / rows.sum() == pytest.approx(losses["max"] / losses["sum"], rel=1e-4)


def test_no_gradient_zeroes_only_that_sites(trained):
    faulty = trained(f"--inject no-gradient@{FC2},step=2")
    assert differing(faulty.gradients, trained().gradients) == {DOWN}
    assert not faulty.gradients[DOWN].any()


@pytest.mark.parametrize("layout", ["", "--bf16 --dp 2 --use-distributed-optimizer"])
def test_no_update_leaves_a_weight_that_has_gradients(trained, layout):
    faulty = trained(f"{layout} --inject no-update@{FC2}")
    assert differing(faulty.weights, trained("--lr 0").weights) == set(faulty.weights) - {DOWN}
    assert min(faulty.prints(FC2, "weight.grad", "sum_of_squares")) > 0
    assert faulty.settings(f"{FC2}.weight") == [{"optimizer": "none"}] * 3
    assert not faulty.tensors(FC2, "weight.exp_avg")


def test_small_updates_round_away_without_master_weights(trained):
    faulty = trained("--bf16 --inject round-update@optimizer")
    assert (trained("--bf16").weights["model.norm.weight"] != 1).all()
    assert (faulty.weights["model.norm.weight"] == 1).all()
    assert not (faulty.weights[DOWN].view(np.uint32) & 0xFFFF).any()
    assert len(set(faulty.prints(FC2, "weight"))) == 3
    assert not faulty.tensors(FC2, "weight.master")


@pytest.mark.parametrize("layout", ["", "--dp 2", "--dp 2 --use-distributed-optimizer"])
def test_kept_gradients_add_up_over_steps(trained, layout):
    faulty = trained(f"--lr 0 {layout} --inject keep-gradients@optimizer,from=2")
    before, last = trained("--lr 0 --steps 2").gradients, trained("--lr 0").gradients
    for name, gradient in faulty.gradients.items():
        assert relative_error(gradient, before[name] + last[name]) < 1e-5, name


def test_a_scaled_rate_is_used_and_recorded(trained):
    assert not differing(
        trained("--inject scale-lr@optimizer,value=2").weights, trained("--lr 2e-3").weights
    )
    faulty = trained("--dp 2 --inject scale-lr@optimizer,rank=1,from=1,value=2")
    for rank, rates in enumerate([[1e-3] * 3, [1e-3, 2e-3, 2e-3]]):
        assert faulty.recorded("lr", rank) == rates
        assert [each["lr"] for each in faulty.settings(f"{FC2}.weight", rank)] == rates


def test_no_clip_trains_as_without_a_limit(trained):
    faulty = trained("--clip-grad 0.1 --inject no-clip@optimizer")
    assert min(faulty.series("grad_norm")) > 0.1
    assert not differing(faulty.moments, trained("--clip-grad 0").moments)
    assert faulty.recorded("max_grad_norm") == []


def test_lost_state_holds_only_the_last_gradient(trained):
    faulty = trained("--clip-grad 0 --inject lose-state@optimizer,step=2")
    gradient = faulty.gradients[DOWN]
    assert relative_error(faulty.moments[f"{DOWN}.exp_avg"], 0.1 * gradient) < 1e-6
    assert relative_error(faulty.moments[f"{DOWN}.exp_avg_sq"], 0.001 * gradient**2) < 1e-6
    assert [each["update_number"] for each in faulty.settings(f"{FC2}.weight")] == [1, 2, 1]


def test_infinite_state_stays_and_spares_the_weights(trained):
    faulty = trained(f"--inject inf-state@{FC2},step=1")
    assert faulty.prints(FC2, "weight.exp_avg_sq", "positive_inf_count") == [0, 1, 1]
    assert np.isfinite(faulty.weights[DOWN]).all()


def test_equal_shards_repeat_the_first(trained):
    faults = f"--inject equal-shards@{FC2} --inject equal-shards@lm_head"
    faulty, healthy = trained(f"--lr 0 --tp 2 {faults}").weights, trained("--lr 0").weights
    assert differing(faulty, healthy) == {DOWN, "lm_head.weight"}
    assert np.array_equal(faulty[DOWN], np.tile(healthy[DOWN][:, :24], 2))
    assert np.array_equal(
        faulty["lm_head.weight"], np.tile(healthy["lm_head.weight"][:128], (2, 1))
    )


def test_a_wrong_buffer_is_recorded_and_used(trained):
    faulty = trained("--dp 2 --inject wrong-buffer@layers.1.attn.rope,rank=1,from=2")
    assert faulty.prints("layers.0.attn.rope", "inv_freq", "max") == [1] * 6
    assert faulty.prints("layers.1.attn.rope", "inv_freq", "max") == [1] * 5 + [0.5]
    queries = [job.prints("layers.1.attn.rope", "query") for job in (faulty, trained("--dp 2"))]
    assert [a == b for a, b in zip(*queries, strict=True)] == [True] * 10 + [False] * 2


def test_an_untied_head_starts_as_the_embedding_and_leaves_it(trained):
    tied, faulty = trained("--tie-embeddings"), trained("--tie-embeddings --inject untie@lm_head")
    assert faulty.series("loss")[0] == tied.series("loss")[0]
    head, embedding = (
        faulty.weights[f"{name}.weight"] for name in ("lm_head", "model.embed_tokens")
    )
    assert 0 < relative_error(head, embedding) < 0.5
    assert "tied" not in faulty.settings("embedding.weight")[0]
    assert not json.loads((faulty.folder / "model/config.json").read_text())["tie_word_embeddings"]


def test_a_bad_sample_is_one_sample_and_the_same_in_any_layout(trained):
    fault = "--inject bad-sample@batch,step=1,value=3"
    faulty = trained(fault)
    for name in ("tokens", "labels"):
        pairs = zip(faulty.prints("batch", name), trained().prints("batch", name), strict=True)
        assert [index for index, (a, b) in enumerate(pairs) if a != b] == [4 + 3]
    split = trained(f"--dp 2 --cp 2 {fault}")
    assert split.series("loss") == pytest.approx(faulty.series("loss"), rel=1e-6)


def test_growth_is_a_power_of_the_steps_since_it_began(trained):
    faulty = trained(f"--lr 0 --inject grow@{FC2},from=0,value=3")
    sizes = [np.array(job.prints(FC2, "output", "max")) for job in (faulty, trained("--lr 0"))]
    assert sizes[0] / sizes[1] == pytest.approx(np.repeat([1, 3, 9], 4), rel=1e-6)


def test_a_layer_dies_from_a_step_on(trained):
    faulty = trained(f"--inject scale@{FC2},from=1,value=0")
    assert [size > 0 for size in faulty.prints(FC2, "output", "max")] == [True] * 4 + [False] * 8


@pytest.mark.parametrize("dtype", ["", "--bf16"])
def test_a_collapsed_router_picks_only_the_first_experts(trained, dtype):
    site = "layers.1.moe.router"
    faulty = trained(f"--model tiny-moe {dtype} --inject collapse-router@{site},from=1")
    assert [last > 1 for last in faulty.prints(site, "choices", "max")] == [True] * 4 + [False] * 8


def test_a_loss_scale_collapses_under_lasting_overflows(tmp_path):
    flags = "--steps 9 --fp16 --initial-loss-scale 8 --metrics metrics"
    result = run(COMMON, flags, f"--inject inf@{FC2},phase=backward,from=2", cwd=tmp_path)
    assert "at step 5" in only_error(result, 1)
    assert [row["loss_scale"] for row in read_metrics(tmp_path / "metrics")] == [8, 8, 8, 4, 2, 1]


def test_a_resumed_run_can_replay_its_data_and_reset_its_schedule(trained):
    first = trained("--lr-warmup-iters 8")
    resumed = f"--lr-warmup-iters 8 --steps 6 --load {first.folder / 'model'}"
    healthy = trained(resumed)
    replayed = trained(f"{resumed} --inject replay-data@batch")
    reset = trained(f"{resumed} --inject reset-schedule@optimizer")
    tokens = [job.prints("batch", "tokens") for job in (first, replayed, healthy, reset)]
    assert tokens[0] == tokens[1] != tokens[2] == tokens[3]
    assert replayed.series("tokens") == first.series("tokens")
    assert first.series("lr") == reset.series("lr") != healthy.series("lr") == replayed.series("lr")


@pytest.mark.parametrize(
    ("flags", "need"),
    [
        ("--clip-grad 0 --inject no-clip@optimizer", "--clip-grad above 0"),
        ("--inject reset-schedule@optimizer,from=1", "warms up or decays"),
        ("--lr-warmup-iters 2 --inject reset-schedule@optimizer", "--load, or from=S"),
        ("--inject replay-data@batch", "--load, or from=S"),
        ("--inject lose-state@optimizer,step=0", "a step after step 0"),
        ("--inject bad-sample@batch,value=4", "a sample of the global batch"),
        ("--dp 2 --micro-batch-size 2 --inject bad-sample@batch,value=1,rank=1", "reads that"),
        ("--num-experts 2 --inject collapse-router@layers.0.moe.router", "more experts than"),
        ("--tie-embeddings --inject untie@lm_head,from=1", "every rank and step"),
    ],
)
def test_a_fault_that_the_flags_leave_no_room_for_is_refused(flags, need):
    assert need in only_error(run(COMMON, flags), 2)
