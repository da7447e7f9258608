"""The replay bar and the tables, in the real window."""

from tests.viewer.gui.desktop import clipboard
from tests.viewer.gui.driver import NAN


def moment(state):
    return state.cursor["step"] + state.cursor["fraction"]


def test_the_cursor_steps_scrubs_and_plays(viewer, trace_of):
    view = viewer(trace_of(NAN))
    start = view.key("Home", "Right")
    assert (start.cursor["step"], start.selection["rank"]) == (0, 1)
    assert moment(view.click("replay.forward")) > moment(start)
    assert view.key("Left").selection == start.selection

    assert view.key("shift+Right").selection["microbatch"] == 0
    assert view.click("replay.microbatch_forward").selection["microbatch"] == 1
    assert view.key("shift+Left").selection["microbatch"] == 0
    assert view.key("ctrl+Right").cursor["step"] == 1
    assert view.click("replay.step_back").cursor["step"] == 0
    assert view.key("Down").selection["rank"] == 2
    assert view.key("Up").selection["rank"] == 1

    scrubbed = view.drag("replay.scrubber", 40, x=0.1)
    left, _, right, _ = scrubbed.targets["replay.scrubber"]
    assert abs(moment(scrubbed) - 2 * (0.1 + 40 / (right - left))) < 0.01

    view.key("space", settle=False)
    view.wait(lambda state: state.playing and moment(state) > moment(scrubbed), settle=False)
    assert not view.click("replay.play").playing
    view.key("End")
    assert not view.key("space").playing, "playing stops at the end"
    assert view.click("replay.next_finding").selection["site"] == "layers.1.attn.core"


def test_an_operation_is_run_again_or_the_reason_is_given(viewer, trace_of, tmp_path):
    # A shell would run the command in this name.
    trace = tmp_path / "$(touch ran); 'a' b"
    trace.mkdir()
    for file in trace_of(NAN).iterdir():
        (trace / file.name).write_bytes(file.read_bytes())
    view = viewer(trace)
    state = view.key("r")
    assert state.shown["rerun.verdict"] == "The kernel is at fault, not its inputs."
    assert state.shown["rerun.errors.row.0"].startswith("output\tnot finite")
    view.key("ctrl+Left", *["Right"] * 4)
    assert "--level full" in view.key("r").shown["rerun.error"]


def test_launches_are_sorted_filtered_selected_and_copied(viewer, trace_of, display):
    view = viewer(trace_of(NAN), "--tab", "launches")

    def column(state, index):
        names = [name for name in state.targets if name.startswith("launches.row.")]
        return [state.shown[f"launches.row.{i}"].split("\t")[index] for i in range(len(names))]

    everything = int(view.state.shown["launches.rows"])
    view.click("launches.filter")
    state = view.type("SM_90 rope")
    assert 0 < int(state.shown["launches.rows"]) < everything
    assert state.theme == "dark", "letters that are typed are no shortcuts"
    assert all(site.endswith("attn.rope") for site in column(state, 1))
    assert all(" of " in limit for limit in column(state, 7))

    assert column(view.click("launches.column.1"), 1)[0] == "layers.0.attn.rope"
    assert column(view.click("launches.column.1"), 1)[0] == "layers.3.attn.rope"
    state = view.click("launches.row.0")
    assert (state.selection["site"], state.selection["rank"]) == ("layers.3.attn.rope", 2)

    view.click("tab.copy", settle=False)
    lines = clipboard(display).splitlines()
    assert lines[0].startswith("Kernel\tSite\tRanks")
    assert (lines[1], len(lines) - 1) == (
        state.shown["launches.row.0"],
        int(state.shown["launches.rows"]),
    )
    view.hover("findings.row.0")
    view.key("ctrl+c", settle=False)
    assert "NaN first appears in output of layers.1.attn.core on rank 1" in clipboard(display)


def test_plots_show_the_nan_and_move_the_cursor(viewer, trace_of):
    view = viewer(trace_of(NAN), "--tab", "plots")
    assert view.state.shown["plots.loss"] == "NaN"
    state = view.click("plots.loss", x=0.2)
    assert state.cursor["step"] == 0
    assert 5 < float(state.shown["plots.loss"]) < 6
    assert float(state.shown["plots.grad_norm"]) > 0
    assert state.shown["plots.live_bytes"].endswith("iB")
    assert view.click("plots.view.1").shown["plots.row.1"].startswith("1\tNaN")
    assert view.click("plots.row.1").cursor["step"] == 1


def test_the_profile_leads_to_a_rank_and_shows_expert_load(viewer, sample):
    view = viewer(sample("moe_finetune.sh empty-shard") / "trace", "--tab", "profile")
    assert view.state.shown["profile.Ranks.rows"] == "8"
    assert view.click("profile.Ranks.row.3").selection["rank"] == 3
    state = view.click("profile.table.5")
    assert (state.shown["profile.table"], state.shown["profile.Experts.rows"]) == ("Experts", "4")
    site = state.shown["profile.Experts.row.2"].split("\t")[0]
    assert view.click("profile.Experts.row.2").selection["site"] == site
