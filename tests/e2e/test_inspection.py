"""`info`, `dump`, and what every command does with bad input."""

import json
from collections import Counter

import pytest

from bench.accuracy.harness import rankscope


def dump(trace, *filters):
    result = rankscope("dump", trace, *filters)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_info_counts_what_dump_lists(trace_of):
    trace = trace_of("--tp 2")
    info = json.loads(rankscope("info", trace, "--json").stdout)
    records = dump(trace)
    types = Counter(record["type"] for record in records)
    assert (info["ranks"], info["steps"]) == (2, 2)
    assert (info["tensors"], info["launches"]) == (types["tensor"], types["launch"])
    assert min(info["tensors"], info["launches"], types["collective"], types["decision"]) > 0
    assert info["events"] == sum(r["stream"] != 0 and r["type"] != "values" for r in records)
    assert "2 ranks (tp 2), 2 steps" in rankscope("info", trace).stdout


def test_dump_gives_the_exact_token_ids(tmp_path, trace_of):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"input_ids": list(range(3, 203))}) + "\n")
    records = dump(trace_of(f"--data-path {data}"), "--site", "batch", "--step", 0, "--rank", 0)
    tokens = next(r for r in records if r.get("tensor", {}).get("name") == "tokens")
    values = next(r for r in records if r["type"] == "values" and r["id"] == tokens["id"])
    assert values["elements"] == list(range(3, 51))
    assert tokens["tensor"]["fingerprint"]["sum"] == sum(range(3, 51))


def test_a_trace_holds_no_mark_of_an_injection(trace_of):
    def shape(trace):
        return [(r["rank"], r["type"], r["site"]) for r in dump(trace) if r["stream"] != 0]

    faulty = trace_of("--tp 2 --inject scale@layers.2.attn.rope,value=1.001")
    assert shape(faulty) == shape(trace_of("--tp 2"))
    text = rankscope("dump", faulty).stdout
    assert "inject" not in text
    assert "scale@" not in text


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (command, name)
        for command in ("info", "dump", "explain", "profile")
        for name in ("missing", "empty", "file")
        if (command, name) != ("explain", "file")  # which reads it as a log
    ],
)
def test_what_is_no_trace_gets_one_line(tmp_path, command, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("step 1 loss 2.0\n")
    result = rankscope(command, tmp_path / name)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert str(tmp_path / name) in line


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("frobnicate", "no command"),
        ("diff TRACE", "two traces"),
        ("diff TRACE --ranks 0,9", "no rank 9"),
        ("diff TRACE --ranks 1,1", "two different ranks"),
        ("explain TRACE --jsno", "--jsno"),
        ("dump TRACE --type tensr", "tensr"),
    ],
)
def test_bad_usage_gets_one_line(trace_of, words, cause):
    result = rankscope(*(trace_of("--tp 2") if word == "TRACE" else word for word in words.split()))
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
