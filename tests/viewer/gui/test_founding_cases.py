"""The real window opens on each founding case's answer, and leads on to its evidence."""

import subprocess
import sys

import pytest

from tests.viewer.gui.driver import NAN


def place_of(state):
    return tuple(state.selection[part] for part in ("rank", "step", "site"))


def test_no_backend_shows_every_reason_and_the_versions(viewer, sample):
    view = viewer(sample("no_backend.sh") / "trace")
    state = view.state
    assert state.shown["findings.row.0"] == "Root cause: No attention back end can run this"
    assert (state.tab, place_of(state)) == ("backends", (0, 0, "layers.0.attn.core"))
    assert "none can run" in state.shown["backends.row.0"]
    reasons = state.shown["backends.reasons"]
    assert "flash\trefused: bf16 needs the tensor cores of sm_80" in reasons
    assert "unfused\trefused: a sequence of 17000 tokens" in reasons
    assert "rankscope-train" in reasons.split("Versions\t")[1]


def test_bad_boundaries_lead_to_the_illegal_launch(viewer, sample):
    view = viewer(sample("rope_under_cp.sh") / "trace")
    state = view.state
    assert place_of(state) == (0, 0, "batch")
    assert (state.tab, state.selection["tensor"]) == ("inspector", "cu_seqlens")
    assert "it should be [0, 64]" in state.shown["findings.details"]

    state = view.key("n")
    while state.tab != "launches":
        assert state.selection["finding"] != 0
        state = view.key("n")
    assert place_of(state) == (1, 0, "layers.0.attn.rope")
    assert state.shown["launches.row.0"].endswith("sm_90\tgrid.y 0, below 1")
    assert "grid.y is 0, but must be at least 1" in state.shown["launches.selected"]


def test_a_wrong_token_is_named_and_its_lookup_runs_again(viewer, sample):
    view = viewer(sample("wrong_tokenizer.sh") / "trace")
    state = view.state
    assert "Token id 50256 at sample 1, position 30" in state.shown["findings.row.0"]
    assert (place_of(state), state.cursor["step"]) == ((0, 2, "embedding"), 2)
    assert place_of(view.click("findings.ranks.1")) == (1, 2, "embedding")

    state = view.click("replay.rerun")
    assert state.tab == "rerun"
    assert state.shown["rerun.verdict"] == "The operation's inputs are at fault, not its kernel."


def test_a_nan_is_followed_from_its_origin_across_the_ranks(viewer, sample):
    view = viewer(sample("moe_finetune.sh local-mean") / "trace")
    state = view.state
    assert state.shown["findings.row.0"].startswith("Root cause: 0/0: ranks 4, 5 hold no counted")
    assert place_of(state) == (4, 0, "loss")
    assert "4" in state.shown["ranks.non-finite"]
    assert not state.shown["ranks.non-finite"].startswith("0")

    assert "to ranks 6, 7 by all-to-all over ep" in state.shown["findings.hop.0"]
    assert "to rank 0 by receive over pp" in state.shown["findings.hop.1"]
    hop = view.click("findings.hop.1")
    assert (hop.selection["rank"], hop.selection["phase"]) == (0, "backward")
    assert hop.cursor["fraction"] > state.cursor["fraction"]
    assert "ranks.non-finite" in hop.shown
    assert "ranks.non-finite" not in view.key("Home").shown
    assert place_of(view.click("findings.row.0")) == (4, 0, "loss")


def test_a_crash_shows_one_dead_rank_on_both_maps(viewer, sample):
    view = viewer(sample("moe_finetune.sh crash") / "trace")
    state = view.state
    assert place_of(state) == (5, 1, "layers.2.moe.experts")
    assert state.shown["ranks.dead"] == state.shown["ranks.at fault"] == "5"
    assert state.shown["findings.victims"] == "ranks 0-4, 6, 7"
    assert "dead: layers.2.moe.experts" in view.hover("ranks.cell.5").shown["ranks.tooltip"]

    # Rank 6 is tp 0, cp 1 and ep 2 of the second stage.
    assert state.shown["ranks.axes"] == "tp across, cp down"
    cells = state.targets
    assert cells["ranks.cell.6"][0] == cells["ranks.cell.4"][0] < cells["ranks.cell.5"][0]
    assert cells["ranks.cell.6"][1] > cells["ranks.cell.4"][1]
    cells = view.click("ranks.view.1").targets
    assert cells["ranks.cell.6"][1] == cells["ranks.cell.4"][1]
    assert cells["ranks.cell.6"][0] > cells["ranks.cell.5"][0]

    after = view.click("ranks.cell.2")
    assert (after.selection["rank"], after.cursor["step"]) == (2, 1)
    assert after.cursor["fraction"] == pytest.approx(state.cursor["fraction"], abs=1e-3)


@pytest.mark.parametrize(
    ("variant", "verdict", "words", "site"),
    [
        ("empty-shard", "ok", "Note: A microbatch has no counted token", "loss"),
        ("mask", "failed", "Root cause: The loss mask at loss on rank 5", "loss"),
        ("padding", "failed", "Root cause: NaN or Inf at padded", "layers.2.attn.core"),
    ],
)
def test_the_other_causes_are_told_apart(viewer, sample, variant, verdict, words, site):
    view = viewer(sample(f"moe_finetune.sh {variant}") / "trace")
    state = view.state
    assert state.shown["status.verdict"] == verdict
    assert state.shown["findings.row.0"].startswith(words)
    assert (state.tab, state.selection["site"]) == ("inspector", site)
    assert view.key("Home").selection["finding"] is None
    assert view.click("findings.where").selection == state.selection


def test_a_diff_opens_on_the_divergence_and_switches_runs(viewer, sample):
    folder = sample("demo.sh")
    view = viewer(folder / "one-rank", folder / "buggy")
    state = view.state
    assert (state.shown["status.verdict"], state.tab) == ("diverged", "diff")
    assert place_of(state) == (1, 0, "layers.2.attn.rope")
    assert state.shown["ranks.diverged"] == "1"

    state = view.key("x")
    assert (state.side, place_of(state)) == ("a", (0, 0, "layers.2.attn.rope"))
    assert state.shown["ranks.healthy"] == "0"
    state = view.click("findings.row.0")
    assert (state.side, state.selection["rank"]) == ("b", 1)

    assert view.click("tab.plots").shown["plots.loss"].startswith("A 5.")
    assert "profile.table.5" in view.click("tab.profile").targets


def test_two_ranks_are_compared(viewer, sample):
    view = viewer(sample("rope_under_cp.sh") / "trace", "--ranks", "0,1")
    assert view.state.title == "trace, ranks 0 and 1 - Rankscope"
    assert view.state.shown["status.verdict"] == "diverged"
    assert view.click("tab.diff").tab == "diff"
    view.click("ranks.cell.1")
    assert view.click("ranks.cell.0", button=3).title == "trace, ranks 1 and 0 - Rankscope"


TORCH_JOB = """
import torch
from torch import nn

class Log(nn.Module):
    shift = 100
    def forward(self, x):
        return (x + self.shift).log()

model = nn.Sequential(nn.Linear(4, 4), Log(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    model[1].shift = -100 if step == 2 else 100
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_recorded_pytorch_job_opens_on_its_module(viewer, tmp_path):
    pytest.importorskip("torch")
    record = ["rankscope", "record", "-o", tmp_path / "trace", "--"]
    subprocess.run([*record, sys.executable, "-c", TORCH_JOB], check=True, timeout=300)
    state = viewer(tmp_path / "trace").state
    assert (place_of(state), state.tab) == ((0, 2, "1"), "inspector")
    assert state.shown["inspector.figure.NaN"] == "8"


def test_a_path_is_in_the_order_of_arrival(viewer, trace_of):
    # The next stage posts its receive before the NaN exists, but gets it last.
    shown = viewer(trace_of(NAN)).state.shown
    assert shown["findings.hop.0"].startswith("1. to rank 0 by all-reduce over tp")
    assert shown["findings.hop.1"].startswith("2. to ranks 2, 3 by receive over pp")


def test_a_straggler_takes_the_place_of_the_verdict_ok(viewer, trace_of):
    flags = "--steps 4 --tp 2 --num-layers 2 --hidden-size 32"
    assert viewer(trace_of(flags)).state.shown["status.verdict"] == "ok"
    shown = viewer(trace_of(f"{flags} --inject delay@layers.1.mlp.act,rank=1,value=40")).state.shown
    assert shown["status.verdict"] == "warning"
    assert "a straggler" in shown["status.summary"]
