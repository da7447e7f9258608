"""Opening, following, remembering, and what happens when things go wrong."""

import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import time

import pytest

from tests.viewer.gui.desktop import drop
from tests.viewer.gui.driver import NAN, SAMPLES, Viewer


def view_once(environment, *words):
    command = ["rankscope", "view", *map(str, words)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=120, check=False
    )


@pytest.fixture
def runs(tmp_path, trace_of):
    """A folder with the traces `good` and `坏 run`."""
    shutil.copytree(trace_of(), tmp_path / "runs" / "good")
    shutil.copytree(trace_of(NAN), tmp_path / "runs" / "坏 run")
    return tmp_path / "runs"


def test_without_a_display_one_line_points_to_html(runs):
    blind = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    result = view_once(blind, runs / "good", runs / "坏 run")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert f"rankscope diff {runs}/good '{runs}/坏 run' --html report.html" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing", "missing does not exist"),
        ("good --ranks 0", "--ranks"),
        ("good good --ranks 0,1", "excludes"),
        ("good --size 10x10", "--size is 10x10"),
        ("good --scale nan", "--scale must be"),
        ("good --tab diff", "needs two traces"),
        ("good --screenshot notes.txt", "must end in .png"),
        ("good --screenshot nowhere/a.png", "its folder does not exist"),
        ("good --ranks 0,7 --screenshot a.png", "rank 7"),
        (". --screenshot a.png", "trace"),
    ],
)
def test_bad_arguments_get_one_line(desktop, runs, monkeypatch, words, message):
    monkeypatch.chdir(runs)
    result = view_once(desktop, *words.split())
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not (runs / "a.png").exists()


def test_a_screenshot_is_of_the_loaded_view_at_any_scale(desktop, runs, tmp_path):
    picture, probe = tmp_path / "shot.png", tmp_path / "probe.json"
    words = ["--screenshot", picture, "--size", "1280x720", "--scale", 2]
    result = view_once({**desktop, "RANKSCOPE_VIEW_PROBE": str(probe)}, runs / "坏 run", *words)
    assert (result.returncode, result.stderr) == (0, "")
    data = picture.read_bytes()
    assert (data[1:4], struct.unpack(">II", data[16:24])) == (b"PNG", (2560, 1440))
    assert len(data) > 100_000, "a blank picture compresses to a tenth of that"
    shown = json.loads(probe.read_text())
    assert (shown["font_size"], shown["selection"]["site"]) == (30, "layers.1.attn.core")
    assert not any(text.startswith("Reading") for text in shown["shown"].values())
    assert not (tmp_path / "config").exists()


def test_the_dialog_opens_and_compares_and_all_is_remembered(viewer, runs, monkeypatch):
    monkeypatch.chdir(runs.parent)
    view = viewer()
    view.click("welcome.open")
    view.click("dialog.entry.runs", times=2)
    state = view.click("dialog.entry.good", times=2)
    assert (state.title, state.shown["status.verdict"]) == ("good - Rankscope", "ok")
    assert (state.tab, state.cursor["step"]) == ("plots", 1)

    view.key("ctrl+o")
    view.type("absent")
    state = view.key("Return")
    assert "absent" in state.shown["status.error"]
    assert state.title == "good - Rankscope", "what is open stays open"

    view.click("menu.File")
    view.click("menu.Compare with…")
    view.click("dialog.entry.坏 run")
    before = view.click("dialog.open")
    assert before.title == "good vs 坏 run - Rankscope"
    assert "status.error" not in before.shown

    moved = view.drag("split.left", 100)
    assert moved.targets["pane.findings"][2] == pytest.approx(
        before.targets["pane.findings"][2] + 100, abs=3
    )
    assert view.key("t").theme == "light"
    assert view.quit() == 0

    view = viewer(size=None)
    state = view.state
    assert (state.theme, state.size) == ("light", [1280, 720])
    assert (state.shown["recent.0"], state.shown["recent.1"]) == ("good vs 坏 run", "good")
    assert view.click("recent.0").targets["pane.findings"] == moved.targets["pane.findings"]


def test_dropped_folders_are_opened_and_compared(viewer, runs, display):
    view = viewer()
    window = int(view.xdotool("search", "--onlyvisible", "--name", "^Rankscope$"))
    drop(display, window, next((runs / "坏 run").glob("*.rseg")))
    assert view.wait(lambda state: state.title == "坏 run - Rankscope").selection["rank"] == 1
    drop(display, window, runs / "good", runs / "坏 run")
    view.wait(lambda state: state.title == "good vs 坏 run - Rankscope")


def test_help_maximising_zooming_and_rest(viewer, runs, tmp_path):
    settings = tmp_path / "config" / "rankscope" / "viewer.json"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"zoom": "large", "left_split": 1e99, "recent": [7, {"a": []}]}')
    view = viewer(runs / "坏 run")
    assert view.state.font_size == 15
    assert "Shift+Right: Next microbatch" in view.key("F1").shown["help"]
    assert view.key("t").theme == "dark", "the overlay holds the keys"
    assert "help" not in view.key("Escape").shown
    assert view.key("ctrl+equal").font_size > 15
    assert view.key("ctrl+0").font_size == 15

    view.hover("pane.ranks", y=0.95)
    assert "pane.findings" not in view.key("f").targets
    assert "pane.findings" in view.key("f").targets

    # That nothing happens can only be seen by watching for a while.
    frame = view.point(640, 3).frame
    time.sleep(1)
    assert view.state.frame <= frame + 2


def test_a_damaged_trace_opens_and_says_what_is_missing(viewer, trace_of, tmp_path):
    trace = shutil.copytree(trace_of("--tp 2 --pp 2"), tmp_path / "copy")
    files = sorted(trace.glob("*.rseg"))
    files[-1].unlink()
    files[0].write_bytes(files[0].read_bytes()[: files[0].stat().st_size // 2])
    view = viewer(trace)
    state = view.state
    findings = " ".join(text for name, text in state.shown.items() if "findings.row" in name)
    assert state.shown["status.verdict"] == "inconclusive"
    assert "nothing from rank 3" in findings
    assert "damaged" in findings
    assert "3" in state.shown["ranks.no trace"]
    for key in "134567":
        view.key(key)

    # The rest of the copy arrives.
    shutil.copytree(trace_of("--tp 2 --pp 2"), trace, dirs_exist_ok=True)
    view.wait(lambda state: state.shown["status.verdict"] == "ok")


def test_a_running_job_is_followed_until_it_dies(viewer, tmp_path):
    trace = tmp_path / "live"
    flags = "--steps 100000 --seq-length 16 --global-batch-size 1 --num-layers 1 --quiet"
    slow = ["--inject", "delay@embedding,value=200"]
    job = subprocess.Popen(["rankscope", "train", *flags.split(), *slow, "--trace", trace])
    try:
        while not any(trace.glob("*.rseg")):
            assert job.poll() is None
            time.sleep(0.02)
        view = viewer(trace, settle=False)
        first = view.wait(
            lambda state: state.shown["status.following"] and state.cursor["step"] >= 0, False
        )
        view.wait(lambda state: state.cursor["step"] > first.cursor["step"], False)
        job.kill()
        state = view.wait(lambda state: state.shown["status.verdict"] == "failed", False)
        assert state.selection["finding"] == 0
    finally:
        job.kill()
        job.wait()


def test_a_profiler_trace_opens_and_leaves_no_scratch_behind(viewer, desktop, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    desktop["TMPDIR"] = str(scratch)
    event = {"ph": "X", "pid": 1, "tid": 1}
    link = {"correlation": 1}
    launch = {**link, "device": 0, "stream": 7, "grid": [1, 60000, 1], "block": [128, 1, 1]}
    events = [
        {**event, "cat": "user_annotation", "name": "ProfilerStep#3", "ts": 0, "dur": 900},
        {**event, "cat": "cpu_op", "name": "注意力 %s ##1", "ts": 100, "dur": 700},
        {
            **event,
            "cat": "cuda_runtime",
            "name": "cudaLaunchKernel",
            "ts": 110,
            "dur": 5,
            "args": link,
        },
        {**event, "cat": "kernel", "name": "gemm", "tid": 7, "ts": 120, "dur": 50, "args": launch},
    ]
    file = tmp_path / "rank0.json"
    file.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    view = viewer(file)
    assert (view.state.tab, view.state.cursor["step"]) == ("profile", 3)
    assert view.click("replay.scrubber").selection["site"] == "注意力 %s ##1"
    # The file names no architecture, and the grid's limits are those of any.
    assert view.key("3").shown["launches.row.0"].endswith("grid.y 60,000 of 65,535")
    assert "rankscope record" in view.key("1").shown["inspector.empty"]
    assert any(scratch.iterdir())
    view.process.terminate()
    assert view.process.wait() == -signal.SIGTERM
    assert not any(scratch.iterdir())


def test_at_a_terminal_the_demo_ends_in_the_viewer(desktop, tmp_path):
    ours, theirs = pty.openpty()
    environment = {**desktop, "RANKSCOPE_SAMPLE_FOLDER": str(tmp_path)}
    view = Viewer([SAMPLES / "demo.sh"], environment, tmp_path / "probe.json", stdout=theirs)
    try:
        state = view.wait()
        assert (state.title, state.selection["rank"]) == ("one-rank vs buggy - Rankscope", 1)
        assert view.quit() == 0
    finally:
        view.kill()
        os.close(ours)
        os.close(theirs)
