"""The diff of two runs, or of two ranks, in a real window."""

import re

SCALED = "--tp 2 --cp 2 --level full --inject scale@layers.1.mlp.fc1,rank=3,step=1,value=2"
ERROR, TOKENS, VALUES, SETTINGS = (f"diff.view.{i}" for i in range(4))


def held_by_rank_3(text):
    """At CP 2, its share of 48 tokens is the middle half."""
    return 12 <= int(re.search(r"position (\d+)", text)[1]) < 36


def test_a_scaled_shard_shows_along_the_model_by_token_and_by_element(viewer, trace_of):
    window = viewer(trace_of("--level full"), trace_of(SCALED))
    shown = window.state.shown
    assert shown["diff.tensor"] == "layers.1.mlp.fc1 output"
    assert shown["diff.band"] == "yes"
    assert int(shown["diff.beyond"]) > 0

    sides = window.click(VALUES).shown
    assert sides["diff.caption"] == "Every element, reassembled."
    assert held_by_rank_3(sides["diff.difference.peak"])
    closer = window.scroll("diff.difference", 2).shown
    assert closer["diff.a.window"] == closer["diff.b.window"] != sides["diff.b.window"]

    window.click(TOKENS)
    top_row = window.click("diff.tokens", y=0.02)
    assert top_row.selection["site"] == "layers.0"
    assert float(re.search(r"error (\S+),", top_row.shown["diff.verdict"])[1]) < 1e-4

    window.click(ERROR)
    assert window.click("diff.plot", x=0.99).selection["phase"] == "optimizer"
    # The report keeps the band of its last step only, so this one is worked out again.
    window.key("Home")
    healthy = window.wait(lambda state: state.shown["diff.verdict"].startswith("step 0")).shown
    assert (healthy["diff.band"], healthy["diff.beyond"]) == ("yes", "0")

    rows = window.click(SETTINGS).shown
    assert rows["diff.settings.row.0"] == "layout\tcp\t1\t2"


def test_two_ranks_differ_in_the_replica_that_was_overwritten(viewer, sample):
    trace = sample("moe_finetune.sh mask") / "trace"
    window = viewer(trace, "--ranks", "4,5", "--tab", "diff")
    shown = window.state.shown
    assert (shown["diff.tensor"], shown["diff.beyond"]) == ("loss loss_mask", "1")
    sides = window.click(VALUES).shown
    assert sides["diff.a.peak"].endswith(": 0")
    assert sides["diff.difference.peak"] == sides["diff.b.peak"]
    assert "--level full" in sides["diff.capture"]
    assert "coordinate\ttp\t0\t1" in window.click(SETTINGS).shown.values()


def test_a_step_that_one_run_lacks_makes_no_differences(viewer, trace_of):
    window = viewer(trace_of("--steps 1"), trace_of(), "--tab", "diff")
    window.click(ERROR)
    assert window.key("End").shown["diff.empty"] == "Run A has no step 1 to compare with."
    rows = window.click(SETTINGS).shown.values()
    assert not any(row.startswith(("launch\t", "back end\t")) for row in rows)


def test_another_setting_opens_on_the_settings(viewer, trace_of):
    shown = viewer(trace_of("--level full"), trace_of("--lr 0.01")).state.shown
    assert shown["diff.view"] == "Settings"
    assert re.fullmatch(r"configuration\tlr\t\S+\t0\.01", shown["diff.settings.row.0"])
