"""JUnit, HTML and the profile, through the real programs."""

import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

SMALL = "--hidden-size 32 --ffn-hidden-size 48 --num-layers 2 --seq-length 32 --steps 3 --quiet"
SITE = "layers.1.attn.rope"


def rankscope(*words, cwd):
    return subprocess.run(
        ["rankscope", *map(str, words)], capture_output=True, text=True, timeout=240, cwd=cwd
    )


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    for name, flags in {
        "one": "",
        "two": "--tp 2",
        "scaled": f"--tp 2 --inject scale@{SITE},rank=1,value=1.01",
        "slow": f"--tp 2 --inject delay@{SITE},rank=1,value=30",
    }.items():
        result = rankscope("train", *f"{SMALL} {flags} --trace {name}".split(), cwd=folder)
        assert result.returncode == 0, result.stderr
    return folder


def junit(traces, tmp_path, other):
    result = rankscope("diff", "one", other, "--junit", tmp_path / "junit.xml", cwd=traces)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    return (result.returncode, suite.get("failures"), suite.get("errors")), suite.find("testcase")


def test_junit_passes_equivalent_runs(traces, tmp_path):
    outcome, case = junit(traces, tmp_path, "two")
    assert outcome == (0, "0", "0")
    assert [child.tag for child in case] == ["system-out"]


def test_junit_fails_a_divergence(traces, tmp_path):
    outcome, case = junit(traces, tmp_path, "scaled")
    assert outcome == (1, "1", "0")
    assert case.find("failure").get("type") == "divergence"
    assert SITE in case.find("failure").text


def test_junit_errs_on_a_missing_rank(traces, tmp_path):
    partial = shutil.copytree(traces / "two", tmp_path / "partial")
    sorted(partial.glob("*.rseg"))[-1].unlink()
    outcome, case = junit(traces, tmp_path, partial)
    assert outcome == (2, "0", "1")
    assert "rank 1" in case.find("error").text
    assert rankscope("profile", partial, cwd=traces).returncode == 2


def test_junit_keeps_no_earlier_success_and_stays_valid(traces, tmp_path):
    junit(traces, tmp_path, "two")
    outcome, case = junit(traces, tmp_path, "<a&b>]]>\x1b\uffff")
    assert outcome == (2, "0", "1")
    assert case.find("error").get("message") == r"<a&b>]]>\x1b\uffff does not exist"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("explain one", ["Loss", "Gradient norm"]),
        ("diff one scaled", [SITE, "at fault", "Relative error of each tensor"]),
        ("diff two --ranks 0,1", ["bit for bit"]),
        ("profile two", ["Kernels", "Live memory"]),
        ("profile one two", ["What changed"]),
    ],
)
def test_html_is_self_contained(traces, tmp_path, words, expected):
    result = rankscope(*words.split(), "--html", tmp_path / "report.html", cwd=traces)
    assert result.returncode in (0, 1), result.stderr
    html = (tmp_path / "report.html").read_text()
    text = " ".join(ElementTree.fromstring(html).itertext())
    assert [phrase for phrase in expected if phrase not in text] == []
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", html)


def test_profile_finds_a_planted_delay(traces):
    result = rankscope("profile", "slow", "--json", cwd=traces)
    report = json.loads(result.stdout)
    first = report["findings"][0]
    assert (result.returncode, report["verdict"]) == (1, "failed")
    assert (first["kind"], first["ranks"], first["site"]) == ("straggler", [1], SITE)


def test_profile_passes_a_healthy_run(traces):
    result = rankscope("profile", "two", "--json", cwd=traces)
    report = json.loads(result.stdout)
    assert (result.returncode, report["schema"], report["verdict"]) == (0, 1, "ok")
    run = report["runs"][0]
    assert sum(site["seconds"] for site in run["sites"]) + run["other"] == pytest.approx(
        run["seconds"]
    )


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("explain one --html absent/report.html", "its folder does not exist"),
        ("profile one --html two", "it is a folder"),
        ("explain one --html /dev/full", "No space left"),
        ("diff one two --junit one/new.rseg", "a trace's file"),
        ("diff one two --junit same --html ./same", "the same file"),
        ("profile absent", "does not exist"),
        ("explain .", "holds no trace and no log"),
        ("explain one --bogus", "--bogus"),
    ],
)
def test_bad_input_is_one_line(traces, words, reason):
    result = rankscope(*words.split(), "--json", cwd=traces)
    assert (result.returncode, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1
    assert reason in result.stderr
