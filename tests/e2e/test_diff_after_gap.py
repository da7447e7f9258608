"""The step after deleted ones cannot prove a bug between two layouts, and must not hide one."""

import pytest

from bench.accuracy.harness import headline, report
from tests.e2e.test_size_limit import MODEL, TRIMMED, gaps


@pytest.mark.parametrize(
    ("site", "before", "value"), [("layers.1.mlp.fc1", 0, 1.5), ("optimizer", 4, 3)]
)
def test_a_bug_in_the_gap_or_right_after_it_is_no_all_clear(trace_of, site, before, value):
    ((_, last),) = gaps(report("explain", trace_of(TRIMMED)))
    buggy = trace_of(f"{TRIMMED} --inject scale@{site},step={last + 1 - before},value={value}")
    result = report("diff", trace_of(MODEL), buggy)
    assert result["verdict"] != "ok", headline(result)
