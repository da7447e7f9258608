"""`diff` charges an optimizer's fault to the optimizer, and names the input that differs."""

import pytest

from bench.accuracy.harness import headline, report
from tests.pytorch import launch
from tests.pytorch.versions.marks import NEEDS_FSDP2


def clip_gradients(parameters, how, limit):
    import torch

    gradients = [p.grad for p in parameters]
    if how == "function":
        torch.nn.utils.clip_grad_norm_(parameters, limit)
    elif how == "value":
        torch.nn.utils.clip_grad_value_(parameters, limit / 100)
    elif how is not None:
        if how == "shard":
            gradients = [gradient.to_local() for gradient in gradients]
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient.mul_((limit / norm).clamp(max=1))


def make_optimizer(parameters, name, **options):
    import torch

    class Wrapper(torch.optim.AdamW):
        pass

    if "rounded" in name:
        options["lr"] = torch.tensor(options["lr"])
    kind = Wrapper if "wrapper" in name else getattr(torch.optim, name)
    return kind(parameters, **options)


def job(
    optimizer="AdamW",
    options=(),
    rates=(1e-3,),
    decay=1.0,
    clip=None,
    limit=0.1,
    scaler=None,
    dtype=None,
    autocast=False,
    sharded=False,
    tied=None,
    untrained=None,
    forgets=None,
    gain=1.0,
    cache=1.0,
    seed=None,
):
    """`rates` has one for each rank, or one for all. `forgets` is what, and on which ranks."""
    import os

    import torch
    import torch.distributed as dist
    from torch import nn

    from tests.pytorch import tiny

    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.full((tiny.WIDTH,), gain))
            self.register_buffer("scratch", torch.full((3,), cache))

        def forward(self, x):
            return x * self.gain

    torch.manual_seed(0)
    model = nn.Sequential()
    model.embed = nn.Embedding(tiny.VOCABULARY, tiny.WIDTH)
    model.norm = nn.LayerNorm(tiny.WIDTH)
    model.up = nn.Linear(tiny.WIDTH, tiny.WIDTH)
    model.gain = Gain()
    model.drop = nn.Dropout(0 if seed is None else 0.5)
    model.head = nn.Linear(tiny.WIDTH, tiny.VOCABULARY, bias=False)
    if tied is not None:
        weight = model.embed.weight
        model.head.weight = weight if tied else nn.Parameter(weight.detach().clone())
    if dtype:
        model.bfloat16().to(getattr(torch, dtype))
    model.up.requires_grad_(untrained != "frozen")
    wrapped = model
    if sharded:
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    elif os.environ["WORLD_SIZE"] != "1":
        wrapped = tiny.ddp(model)
    held = [p for name, p in model.named_parameters() if not (untrained and "up." in name)]
    rate = rates[tiny.rank() % len(rates)]
    stepper = make_optimizer(held, optimizer, lr=rate, **dict(options))
    scaling = torch.amp.GradScaler("cpu", scaler or 1, enabled=scaler is not None)
    torch.manual_seed(seed or 0)
    for step in range(tiny.STEPS):
        if forgets and step == 2 and tiny.rank() in forgets[1]:
            for state in stepper.state.values():
                for kind in forgets[0]:
                    state[kind].zero_()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = wrapped(tiny.batch(step))
        scaling.scale(tiny.cross_entropy(logits, tiny.batch(step))).backward()
        scaling.unscale_(stepper)
        clip_gradients(held, clip, limit)
        scaling.step(stepper)
        scaling.update()
        model.zero_grad()
        stepper.param_groups[0]["lr"] *= decay


def run_job(settings):
    job(**settings)


@pytest.fixture(scope="module")
def diff(tmp_path_factory):
    """Of two jobs, given by their settings and `ranks`, and by those that they share."""
    traces = {}

    def record(ranks=1, **settings):
        key = repr((ranks, sorted(settings.items())))
        if key not in traces:
            trace = tmp_path_factory.mktemp("job")
            traces[key] = launch.run(run_job, settings, ranks=ranks, trace=trace).trace
        return traces[key]

    def compare(a, b, *words, **both):
        return report("diff", record(**both | a), record(**both | b), *words)

    return compare


def assert_ok(result):
    assert result["verdict"] == "ok", headline(result)


def cause_of(result, step, ranks=None):
    """The message of the only divergence, which is the optimizer's."""
    assert result["verdict"] == "diverged", headline(result)
    first, *others = result["findings"]
    assert (first["step"], first["phase"]) == (step, "optimizer"), headline(result)
    assert ranks in (None, first["ranks"]), first
    assert not [one for one in others if one["kind"] == "divergence"]
    return first["message"]


def test_a_schedule_is_found_below_the_noise(diff):
    both = {"rates": (2e-5,), "autocast": True}
    assert_ok(diff({}, {"ranks": 2}, decay=0.99, **both))
    result = diff({"decay": 0.99}, {"decay": 0.98, "ranks": 2}, **both)
    assert cause_of(result, 1, [0, 1]) == "The learning rate is 1.98e-05 in A and 1.96e-05 in B"


def test_a_rate_on_one_rank_comes_before_the_replicas_that_it_parts(diff):
    result = diff({}, {"ranks": 2, "rates": (1e-3, 2e-3)})
    assert cause_of(result, 0, [1]).endswith("0.001 in A and 0.002 in B on rank 1")


@pytest.mark.parametrize(
    ("b", "words"),
    [
        ({"options": {"weight_decay": 0.011}}, "weight decay is 0.01 in A and 0.011 in B"),
        ({"options": {"betas": (0.9, 0.95)}}, "beta2 is 0.999 in A and 0.95 in B"),
        ({"options": {"eps": 1e-9}}, "epsilon is 1e-08 in A and 1e-09 in B"),
        ({"optimizer": "Adam", "options": {"weight_decay": 0.01}}, "to the gradient (Adam) in B"),
        ({"optimizer": "SGD"}, "optimizer is AdamW in A and SGD in B"),
    ],
)
def test_another_setting_is_named(diff, b, words):
    assert words in cause_of(diff({}, b), 0)


def test_other_spellings_and_settings_without_an_effect_are_no_difference(diff):
    assert_ok(diff({}, {"optimizer": "rounded wrapper", "options": {"fused": True}}))
    assert_ok(diff({"options": {"weight_decay": 0}}, {"optimizer": "Adam"}))
    assert_ok(diff({}, {"options": {"dampening": 0.5}}, optimizer="SGD"))


def test_a_tolerance_for_the_weights_replaces_these_checks(diff, tmp_path):
    (tmp_path / "limits").write_text("* weight 1%\n* bias 1%\n")
    assert_ok(diff({}, {"options": {"eps": 1e-9}}, "--tolerances", tmp_path / "limits"))


FUNCTION, HAND = {"clip": "function"}, {"clip": "hand"}


@pytest.mark.parametrize(
    "other", [HAND, HAND | {"ranks": 2}, HAND | {"scaler": 1024.0}, FUNCTION | {"scaler": 64.0}]
)
def test_correct_clipping_is_the_same_however_it_is_written(diff, other):
    assert_ok(diff(FUNCTION, other))
    assert_ok(diff(other, FUNCTION))


def test_a_limit_that_is_never_reached_is_no_difference(diff):
    assert_ok(diff({}, FUNCTION | {"limit": 100}))


@pytest.mark.parametrize(
    ("a", "b", "ratio"),
    [
        (FUNCTION, {"ranks": 2}, None),
        (HAND, {}, None),
        (FUNCTION, FUNCTION | {"limit": 0.11}, 1.1),
        (FUNCTION, HAND | {"limit": 0.11}, 1.1),
        (HAND | {"ranks": 2}, HAND | {"limit": 0.11}, 1.1),
    ],
)
def test_other_clipping_is_named_with_both_factors(diff, a, b, ratio):
    factor = diff(FUNCTION, {})["findings"][0]["evidence"]["in_a"]
    assert 0.05 < factor < 0.9
    expected = [factor, factor * ratio if ratio else 1]
    for result in (diff(a, b), diff(b, a)):
        assert cause_of(result, 0).startswith("The clipping differs")
        evidence = result["findings"][0]["evidence"]
        assert [evidence["in_a"], evidence["in_b"][0]] == pytest.approx(expected, rel=1e-3)
        expected.reverse()


def test_clipping_by_value_in_one_run_is_mentioned(diff):
    for result in (diff({}, {"clip": "value"}), diff({"clip": "value"}, {})):
        assert (result["verdict"], result["findings"][0]["step"]) == ("diverged", 0)
        assert "clipping" in str(result["findings"][0])


@NEEDS_FSDP2
def test_shards_that_clip_by_their_own_norms(diff):
    sharded = {"ranks": 2, "sharded": True}
    assert_ok(diff(FUNCTION, FUNCTION | sharded))
    result = diff(FUNCTION, sharded | {"clip": "shard"})
    assert cause_of(result, 0, [0, 1]).endswith("in B, depending on the rank")


@pytest.mark.parametrize(
    ("both", "kinds", "words"),
    [
        ({}, ("step", "exp_avg", "exp_avg_sq"), "update 3 in A and 1 in B, so it was lost"),
        ({}, ("exp_avg_sq",), ".exp_avg_sq of"),
        ({"autocast": True}, ("exp_avg",), ".exp_avg of"),
        ({"optimizer": "SGD", "options": {"momentum": 0.9}}, ("momentum_buffer",), "momentum"),
        ({"optimizer": "Adagrad"}, ("sum",), ".sum of"),
    ],
)
def test_lost_state_is_named(diff, both, kinds, words):
    assert_ok(diff({}, {"ranks": 2}, **both))
    ranks = 1 if "sum" in kinds else 2  # State of an unknown kind has no placement.
    message = cause_of(diff({}, {"ranks": ranks, "forgets": (kinds, [0, 1])}, **both), 2)
    assert message.startswith("The optimizer's state differs")
    assert words in message


@pytest.mark.parametrize("kind", ["step", "exp_avg"])
def test_state_that_one_rank_lost(diff, kind):
    assert "state" in cause_of(diff({}, {"ranks": 2, "forgets": ((kind,), [1])}), 2, [1])


def test_updates_that_round_away(diff):
    both = {"rates": (6e-6,), "autocast": True}
    fine, coarse = {"dtype": "float32"}, {"dtype": "bfloat16"}
    assert "round away in B" in cause_of(diff(fine, coarse, **both), 0, [0])
    assert "round away in A" in cause_of(diff(coarse, fine, **both), 0, [])
    assert_ok(diff(fine, coarse, "--steps", "0", **both | {"rates": (0.02,)}))


def test_tying_comes_before_the_gradients_that_it_changes(diff):
    tied, apart = {"tied": True}, {"tied": False}
    assert_ok(diff(tied, tied | {"ranks": 2}))
    assert cause_of(diff(tied, apart), 0).startswith("embed.weight and head.weight are tied in A")
    assert "are tied in B" in cause_of(diff(apart, tied), 0)


@pytest.mark.parametrize("how", ["frozen", "held by no optimizer"])
def test_weights_that_only_one_run_trains(diff, how):
    untrained = FUNCTION | {"untrained": how}
    assert_ok(diff({"untrained": "frozen"}, {"untrained": "frozen", "ranks": 2}))
    result = diff(FUNCTION, untrained)
    assert cause_of(result, 0, [0]).endswith(f"1 other weight are updated in A, but {how} in B")
    assert result["findings"][0]["site"] == "up"


def test_a_buffer_explains_a_wrong_output_and_is_no_error_by_itself(diff):
    assert_ok(diff({}, {"cache": 2.0}))
    first = diff({}, {"gain": 1.5})["findings"][0]
    assert (first["site"], first["phase"]) == ("gain", "forward")
    assert first["evidence"]["buffers"] == ["gain"]


def test_another_random_state_explains_other_masks(diff):
    first = diff({"seed": 1}, {"seed": 2})["findings"][0]
    assert first["site"] == "drop"
    assert "random state" in first["message"]
