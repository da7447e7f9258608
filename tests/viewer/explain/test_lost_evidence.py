"""A run that went wrong, whose trace lacks a part: what is left must not get the blame."""

import re
import shutil

import pytest

from bench.accuracy.harness import headline, report

SCALE = "--inject scale@layers.1.mlp.act,step=1,value=1.1,rank="


@pytest.fixture
def without(trace_of, tmp_path):
    def copy(flags, pattern):
        trace = shutil.copytree(trace_of(flags), tmp_path / "trace")
        files = list(trace.glob(pattern))
        assert files
        for path in files:
            path.unlink()
        return trace

    return copy


def suspects(finding):
    return finding["ranks"] or finding["evidence"]["candidate_ranks"]


@pytest.mark.parametrize(
    ("reference", "layout", "culprit", "lost"),
    [
        ("", "--tp 2", 1, 1),
        ("", "--tp 2", 1, 0),
        ("--tp 2", "--tp 2", 1, 1),
        ("", "--pp 2", 0, 0),
        ("", "--dp 2", 1, 1),
    ],
)
def test_diff_blames_no_rank_for_what_it_received(
    trace_of, without, reference, layout, culprit, lost
):
    trace = without(f"{layout} {SCALE}{culprit}", f"rank{lost}.*")
    result = report("diff", trace_of(reference), trace)
    first = result["findings"][0]
    assert result["verdict"] == "diverged"
    assert first["confidence"] != "proven", headline(result)
    assert first["ranks"] in ([], [culprit]), headline(result)
    assert culprit in suspects(first)
    assert "inputs that agree" not in str(first)


@pytest.mark.parametrize(
    ("reference", "layout", "culprit"), [("--tp 2", "--tp 2", 1), ("", "--pp 2", 0)]
)
def test_diff_still_proves_a_fault_whose_inputs_it_saw(
    trace_of, without, reference, layout, culprit
):
    trace = without(f"{layout} {SCALE}{culprit}", f"rank{1 - culprit}.*")
    findings = report("diff", trace_of(reference), trace)["findings"]
    errors = [
        (one["ranks"], one["site"], one["confidence"])
        for one in findings
        if one["severity"] == "error"
    ]
    assert errors == [([culprit], "layers.1.mlp.act", "proven")]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_segment_cut_at_any_chunk_leads_to_no_false_cause(trace_of, tmp_path, rank):
    trace = shutil.copytree(trace_of(f"--tp 2 {SCALE}1"), tmp_path / "trace")
    (segment,) = trace.glob(f"rank{rank}.*")
    whole = segment.read_bytes()
    for chunk in list(re.finditer(b"\x89RSCK", whole))[1:]:
        segment.write_bytes(whole[: chunk.start()])
        result = report("diff", trace_of(), trace)
        first = result["findings"][0]
        assert result["verdict"] != "ok"
        if first["severity"] == "error":
            assert first["kind"] == "divergence", headline(result)
            assert first["ranks"] in ([], [1]), headline(result)
            assert first["site"] == "layers.1.mlp.act" or first["confidence"] != "proven"


@pytest.mark.parametrize(
    ("fault", "lost"), [("kill", "rank1.*"), ("kill", "rank1.*.ring"), ("hang", "rank1.*")]
)
def test_explain_points_to_the_rank_whose_end_is_missing(without, fault, lost):
    timeout = "--timeout 2" if fault == "hang" else ""
    trace = without(f"--tp 2 {timeout} --inject {fault}@layers.1.mlp.act,rank=1,step=1", lost)
    first = report("explain", trace)["findings"][0]
    assert (first["confidence"], suspects(first)) == ("unknown", [1])
    assert "how rank 1 ended" in first["message"]
    assert "No rank failed" not in first["advice"]
