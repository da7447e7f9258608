"""The timeline, in a real window."""

import pytest

from tests.viewer.gui.driver import NAN


def shown_times(state):
    return tuple(map(int, state.shown["timeline.view"].split()))


def shown_length(state):
    begin, end = shown_times(state)
    return end - begin


def test_a_nan_stays_in_sight_from_the_operation_to_the_whole_run(viewer, trace_of):
    view = viewer(trace_of(NAN))
    close = view.state
    assert close.shown["timeline.selected"].startswith("output: tensor on rank 1")
    assert "NaN or Inf" in close.shown["timeline.marks"]

    view.key("Home")
    whole = view.key("shift+z")
    assert shown_length(whole) > shown_length(close)
    assert all(f"timeline.nan.{rank}" in whole.targets for rank in range(4))
    assert "NaN or Inf" in view.hover("timeline.nan.1").shown["timeline.tooltip"]
    picked = view.click("timeline.nan.1").selection
    assert (picked["rank"], picked["step"], picked["site"]) == (1, 1, "layers.1.attn.core")


def test_the_wheel_zooms_about_the_mouse_and_a_drag_pans(viewer, trace_of):
    view = viewer(trace_of(NAN))
    whole = view.click("timeline.run")
    closer = view.scroll("timeline.ranks", 4, x=0.25)
    assert shown_length(closer) == pytest.approx(shown_length(whole) * 0.75**4, rel=1e-3)
    under_mouse = [shown_times(each)[0] + shown_length(each) / 4 for each in (whole, closer)]
    assert under_mouse[1] == pytest.approx(under_mouse[0], abs=shown_length(whole) / 200)

    left, _, right, _ = closer.targets["timeline.ranks"]
    panned = view.drag("timeline.ranks", -100)
    moved = shown_times(panned)[0] - shown_times(closer)[0]
    assert moved == pytest.approx(shown_length(closer) * 100 / (right - left), rel=0.02)
    assert panned.selection == whole.selection, "a drag is no click"

    assert shown_length(view.key("w")) < shown_length(panned)
    assert view.click("timeline.ruler", x=0.1).cursor != whole.cursor


def test_a_search_finds_a_collective_and_links_its_members(viewer, trace_of):
    view = viewer(trace_of(NAN))
    view.key("Home", "slash")
    view.type("layers.1.mlp.fc1")
    first = view.key("Return").selection
    assert (first["site"], first["step"]) == ("layers.1.mlp.fc1", 0)
    assert view.key("F3").selection != first
    assert view.key("shift+F3").selection == first

    view.key("ctrl+f")
    view.type("all-reduce")
    shown = view.key("Return").shown
    assert "collective on rank 1" in shown["timeline.selected"]
    assert shown["timeline.members"] == "2"

    view.key("ctrl+f")
    view.type("no such thing")
    assert view.key("Return").shown["timeline.note"] == "No match"


def test_a_wait_names_the_rank_that_came_late(viewer, trace_of):
    view = viewer(trace_of("--tp 2 --steps 1 --inject delay@final_norm,rank=1,value=300"))
    view.key("Home", "slash")
    view.type("final_norm")
    view.key("Return", "Down")
    state = view.key("Return", "z")
    view.click("timeline.run")
    texts = [
        view.hover("timeline.rank.0", x=share / 8).shown.get("timeline.tooltip", "")
        for share in range(1, 8)
    ]
    assert any("waiting for rank 1" in text for text in texts), texts

    nested = view.click("timeline.nest_all")
    assert nested.shown["timeline.boxes"] != state.shown["timeline.boxes"]
