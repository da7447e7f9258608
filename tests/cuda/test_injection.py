"""`rankscope record` on a CUDA program that knows nothing of it, on the simulated GPU."""

import json

import pytest

from bench.accuracy.harness import rankscope, report
from tests.cuda.built import built, run


def record(trace, *arguments, **environment):
    program = built("test-bin/simulated-program")
    return run("rankscope", "record", "-o", trace, "--", program, *arguments, **environment)


def test_kernels_and_copies_are_recorded_under_the_programs_ranges(tmp_path):
    assert record(tmp_path).returncode == 0
    dump = [json.loads(line) for line in rankscope("dump", tmp_path).stdout.splitlines()]
    launches = [(line["site"], line["launch"]["kernel"]) for line in dump if "launch" in line]
    assert launches == [
        ("main", "captured(float*)"),
        ("lookup", "gather(float*)"),
        ("rotary", "rope(float*)"),
        ("projection", "matmul(float*)"),
        ("forward", "cudaMemcpyAsync"),
    ]
    ends = [line["completion"] for line in dump if "completion" in line]
    assert [end["registers"] for end in ends] == [40, 40, 40, 0]


def test_a_refused_launch_is_named_with_its_geometry(tmp_path):
    assert record(tmp_path, 70000).returncode == 1
    cause = report("explain", tmp_path)["findings"][0]
    assert (cause["kind"], cause["site"]) == ("launch-config", "rotary")
    assert "grid.y is 70000" in cause["message"].replace(",", "")


@pytest.mark.parametrize(
    ("setting", "doubt"),
    [
        ({}, None),
        ({"CUDA_LAUNCH_BLOCKING": 1}, None),
        ({"SIMULATED_NO_START_TIMES": 1}, "one of 2 unfinished kernels"),
    ],
)
def test_a_fault_is_charged_to_its_kernel_and_not_to_the_copy_that_noticed(
    tmp_path, setting, doubt
):
    assert record(tmp_path, SIMULATED_FAULT="rope", **setting).returncode == 1
    cause = report("explain", tmp_path)["findings"][0]
    assert (cause["kind"], cause["site"]) == ("crash", "rotary")
    assert cause["evidence"]["kernel"] == "rope(float*)"
    assert doubt in cause["message"] if doubt else "to be sure" not in cause["message"]


def test_it_steps_aside_for_another_profiler(tmp_path):
    result = record(tmp_path, SIMULATED_OTHER_PROFILER=1)
    assert result.returncode == 0
    assert "another profiler holds CUPTI" in result.stderr
    assert report("explain", tmp_path)["verdict"] == "inconclusive"


def test_dropped_records_are_counted(tmp_path):
    assert record(tmp_path, SIMULATED_DROPPED_RECORDS=7).returncode == 0
    result = report("explain", tmp_path)
    assert result["verdict"] == "inconclusive"
    assert "7 records" in result["findings"][0]["message"]
