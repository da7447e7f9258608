"""A run that resumes from a checkpoint, beside the whole run and as a later attempt."""

import os
import shutil

import pytest
import rankscope
import torch

from bench.accuracy.harness import headline, report
from tests.pytorch import launch, tiny

STEPS, SAVED = 7, 3


def train(checkpoint, words, steps=STEPS):
    """It resumes if there is a checkpoint, and otherwise writes one."""
    on = set(words.split())
    model = tiny.Model()
    if "dropout" in on:
        model.blocks[0].mlp.append(torch.nn.Dropout(0.2))
    model.embedding.requires_grad_("frozen" not in on)
    wrapped = tiny.ddp(model) if "ddp" in on else model
    if "sgd" in on:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 50)
    parts = {"weights": model, "state": optimizer, "schedule": schedule}
    first = 0
    if checkpoint.exists():
        saved, first = torch.load(checkpoint), SAVED
        if "no-state" in on:
            saved["state"]["state"] = {}
        for state in saved["state"]["state"].values() if "no-squares" in on else ():
            state["exp_avg_sq"].zero_()
        for name, part in parts.items():
            if f"no-{name}" not in on or name == "state":
                part.load_state_dict(saved[name])
        if "no-random" not in on:
            torch.set_rng_state(saved["random"])
        if "next-stage" in on:
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(first, steps):
        if "numbered" in on:
            rankscope.step(step)
        read = step - first if "no-data" in on else step
        tokens = tiny.batch(read % SAVED if "epochs" in on else read)
        tiny.cross_entropy(wrapped(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step + 1 == SAVED and tiny.rank() == 0:
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**saved, "random": torch.get_rng_state()}, checkpoint)
    if "crash" in on:
        raise RuntimeError("the node is gone")


class Jobs:
    """Records each first run once."""

    def __init__(self, folder):
        self._folder = folder

    def _record(self, trace, first, words, steps, attempt=0):
        checkpoint = first.with_suffix(".pt")
        env = {"TORCHELASTIC_RESTART_COUNT": str(attempt)}
        options = {"ranks": 2 if "ddp" in words else 1, "check": "crash" not in words, "env": env}
        return launch.run(train, checkpoint, words, steps, trace=trace, **options).trace

    def first(self, words, steps=STEPS):
        trace = self._folder / f"{words} {steps}"
        return trace if trace.exists() else self._record(trace, trace, words, steps)

    def pair(self, shared, own):
        whole = self.first(shared)
        return whole, self._record(
            self._folder / f"{shared}+{own}", whole, f"{shared} {own}", STEPS
        )

    def restarted(self, words, steps, *later):
        first = self.first(words, steps)
        trace = shutil.copytree(first, f"{first} then {later}", symlinks=True)
        for attempt, own in enumerate(later, 1):
            self._record(trace, first, f"{words.replace('crash', '')} {own}", STEPS, attempt)
        return trace


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("resumed"))


def causes(result):
    return [f["evidence"].get("cause") for f in result["findings"] if f["severity"] != "note"]


@pytest.mark.parametrize(
    ("shared", "own", "basis"),
    [
        ("", "", "the optimizer's count of updates"),
        ("frozen", "numbered", "the job's own step numbers"),
        ("sgd", "ddp", "the weights"),
        ("dropout", "", "the optimizer's count of updates"),
    ],
)
def test_a_healthy_resume_is_ok_in_either_order(jobs, shared, own, basis):
    whole, resumed = jobs.pair(shared, own)
    for a, b, names in ((whole, resumed, "BA"), (resumed, whole, "AB")):
        result = report("diff", a, b)
        assert result["verdict"] == "ok", headline(result)
        assert len(result["steps"]) == STEPS - SAVED
        expected = f"{names[0]} resumes at step 3 of {names[1]}; steps were aligned by {basis}."
        assert result["summary"].endswith(expected)


@pytest.mark.parametrize(
    ("shared", "own", "cause", "step", "text"),
    [
        ("", "no-state", "lost-state", 0, "count of updates starts again"),
        ("", "no-squares", "lost-state", 0, "second moment"),
        ("sgd", "no-state", "lost-state", 0, "holds only this step's gradient"),
        ("", "no-schedule", "reset-schedule", 1, "as in step 1 of"),
        ("", "no-data", "replayed-data", 0, "batch is that of step 0"),
        ("", "ddp no-data no-state", "replayed-data", 0, "batch is that of step 0"),
        ("dropout", "no-random", "lost-random-state", 0, "random state"),
    ],
)
def test_diff_names_what_was_not_restored(jobs, shared, own, cause, step, text):
    whole, resumed = jobs.pair(shared, own)
    for a, b, shift in ((whole, resumed, 0), (resumed, whole, SAVED)):
        result = report("diff", a, b)
        first = result["findings"][0]
        assert (result["verdict"], causes(result)[0]) == ("diverged", cause), headline(result)
        assert first["step"] == step + shift
        assert text in str(first)


def test_a_random_state_does_not_matter_without_dropout(jobs):
    whole, resumed = jobs.pair("", "no-random")
    assert report("diff", whole, resumed)["verdict"] == "ok"
    assert report("diff", whole, resumed, "--steps", 1)["coverage"]["judged"]["steps"] == "1"


def test_weights_that_were_not_loaded_diverge(jobs):
    result = report("diff", *jobs.pair("", "no-weights"))
    first = result["findings"][0]
    assert (result["verdict"], first["step"], first["phase"]) == ("diverged", 0, None)
    assert "B resumes at step 3 of A" in result["summary"]


@pytest.mark.parametrize(
    ("words", "steps", "later"),
    [("", 5, ("ddp", "")), ("sgd", SAVED, ("",)), ("epochs", SAVED, ("numbered",))],
)
def test_a_healthy_restart_is_ok(jobs, words, steps, later):
    result = report("explain", jobs.restarted(words, steps, *later))
    assert (result["verdict"], causes(result)) == ("ok", []), headline(result)
    assert "resumes at step 3 of attempt 0" in result["findings"][0]["message"]


@pytest.mark.parametrize(
    ("words", "steps", "later", "kind", "cause"),
    [
        ("sgd", SAVED, ("no-state",), "update", "lost-state"),
        ("", SAVED, ("no-schedule",), "update", "reset-schedule"),
        ("", SAVED, ("no-data",), "contract", "replayed-data"),
        ("", 5, ("", "no-data"), "contract", "replayed-data"),
        ("", 5, ("numbered no-weights",), "update", "lost-weights"),
        ("epochs", SAVED, ("no-weights",), "update", "lost-weights"),
    ],
)
def test_explain_names_what_a_restart_lost(jobs, words, steps, later, kind, cause):
    result = report("explain", jobs.restarted(words, steps, *later))
    first = result["findings"][0]
    assert (result["verdict"], first["kind"], causes(result)) == ("failed", kind, [cause])
    assert first["message"].startswith(f"Attempt {len(later)} resumes at step 3 of attempt 0")


def test_a_next_stage_with_an_optimizer_of_its_own_is_no_error(jobs):
    result = report("explain", jobs.restarted("", SAVED, "next-stage"))
    assert (result["verdict"], causes(result)) == ("ok", ["lost-state"]), headline(result)


def test_a_crash_does_not_hide_what_the_restart_lost(jobs):
    for later, kinds in (("", ["exception"]), ("no-state", ["exception", "update"])):
        trace = jobs.restarted("crash", 5, later)
        findings = report("explain", trace)["findings"]
        assert [f["kind"] for f in findings if f["severity"] == "error"] == kinds
    assert causes(report("explain", trace, "--attempt", 1)) == ["lost-state"]


def test_the_losses_of_a_restarted_job_are_its_first_and_its_latest(jobs):
    whole, restarted = (rankscope.load(t).info for t in (jobs.first(""), jobs.restarted("", 5, "")))
    for key in ("first_loss", "last_loss"):
        assert restarted[key] == whole[key]


def regress(checkpoint, seed=0):
    """Plain SGD on real numbers, so that only the weights show where it resumes."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    first = 137 if checkpoint.exists() and not seed else 0
    if first:
        model.load_state_dict(torch.load(checkpoint))
    for step in range(first, 200):
        if step == 137:
            torch.save(model.state_dict(), checkpoint)
        inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_the_weights_find_the_step_in_a_long_run(tmp_path):
    whole, resumed, other = (
        launch.run(regress, tmp_path / "saved.pt", seed, trace=tmp_path / name).trace
        for name, seed in (("whole", 0), ("resumed", 0), ("other", 1))
    )
    result = report("diff", whole, resumed)
    assert result["verdict"] == "ok", headline(result)
    assert "B resumes at step 137 of A" in result["summary"]
    result = report("diff", whole, other)
    assert (result["verdict"], "resumes" in result["summary"]) == ("diverged", False)


def train_with_transformers(folder, checkpoint):
    import transformers

    del os.environ["LOCAL_RANK"]  # Accelerate would wait for a launcher.

    class Model(tiny.Model):
        def forward(self, tokens):
            return {"loss": tiny.cross_entropy(super().forward(tokens), tokens)}

    arguments = transformers.TrainingArguments(
        str(folder), max_steps=3, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"tokens": row} for step in range(2) for row in tiny.whole_batch(step)]
    transformers.Trainer(Model(), arguments, train_dataset=data).train(checkpoint)


@pytest.mark.long
def test_the_trainer_of_transformers_gives_its_step(tmp_path):
    pytest.importorskip("accelerate")
    traces = [tmp_path / "whole", tmp_path / "resumed"]
    for trace, checkpoint in zip(traces, (None, str(tmp_path / "checkpoint-2")), strict=True):
        launch.run(train_with_transformers, tmp_path, checkpoint, trace=trace)
    result = report("diff", *traces)
    assert (result["verdict"], result["coverage"]["judged"]["steps"]) == ("ok", "2")
    assert result["summary"].endswith("aligned by the job's own step numbers.")
