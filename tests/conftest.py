import os
from pathlib import Path

import pytest

from bench.accuracy import harness

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not os.environ.get("RANKSCOPE_TEST_LONG"):
        pytest.skip("long; set RANKSCOPE_TEST_LONG=1 to run it")
    # ASan sees the heap of a Python that loads librankscope only if it was loaded first.
    if preload := os.environ.get("RANKSCOPE_SANITIZER_PRELOAD"):
        os.environ["LD_PRELOAD"] = preload if item.nodeid.startswith("tests/pytorch/") else ""


@pytest.fixture(autouse=True)
def _no_sanitizer_report():
    yield
    folder = os.environ.get("RANKSCOPE_SANITIZER_REPORTS")
    reports = ""
    for path in Path(folder).iterdir() if folder else []:
        reports += path.read_text(errors="replace")
        path.unlink()
    if "SUMMARY: " in reports:
        pytest.fail(reports, pytrace=False)


@pytest.fixture(scope="session")
def public_dataset():
    """Finds a public indexed dataset beside the checkout, or skips the test."""

    def find(name):
        prefix = SHARED / "data" / "indexed" / name
        if not prefix.with_suffix(".idx").exists():
            pytest.skip(f"needs the public dataset ../shared/data/indexed/{name}")
        return prefix

    return find


@pytest.fixture(scope="session")
def trace_of(tmp_path_factory):
    """Trains a small model with extra flags, once a session. Copy a trace before changing it."""
    known = {}

    def record(flags=""):
        if flags not in known:
            known[flags] = tmp_path_factory.mktemp("trace")
            small = {"--steps": 2, "--seq-length": 48, "--global-batch-size": 4}
            sizes = [f"{flag}={size}" for flag, size in small.items() if flag not in flags]
            harness.train(known[flags], *sizes, *flags.split())
        return known[flags]

    return record
