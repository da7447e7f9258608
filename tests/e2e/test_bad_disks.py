"""A full, read-only or slow disk costs records, and never a bit of the training."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.accuracy.harness import report
from tests.runtime import training

ROOT = Path(__file__).resolve().parents[2]
FLAGS = f"{training.SMALL} --steps 24 --tp 2 --quiet"
PYTORCH_JOB = "from tests.pytorch import tiny; tiny.STEPS = 24; print(tiny.plain())"
# A process's rings take 8.1 MiB.
DISKS = {
    "read-only": ("ro", "Read-only file system"),
    "full at the start": ("size=4k", "No space left on device"),
    "full later": ("size={}m", "No space left on device"),
}


def on_disk(folder, options):
    """Words that run a command with a private disk at `disk`, and then copy its trace to `kept`."""
    (folder / "disk").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    probe = shutil.which("unshare") and subprocess.run([*mount, "mount -t tmpfs x /tmp"])
    if not probe or probe.returncode != 0:
        pytest.skip("needs user namespaces, to mount a small disk")
    return [*mount, f'mount -t tmpfs -o {options} x disk && "$@" && cp -r disk kept', "sh"]


def slow_disk(milliseconds):
    library = Path(shutil.which("rankscope")).parents[1] / "test-bin" / "libslow_disk.so"
    assert library.exists(), "build the target slow_disk"
    sanitizer = f"ASAN_OPTIONS={os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0"
    return ["env", f"LD_PRELOAD={library}", f"SLOW_DISK_MS={milliseconds}", sanitizer]


def train(folder, *flags, prefix=()):
    result = training.run(FLAGS, *flags, "--metrics metrics.jsonl", prefix=prefix, cwd=folder)
    assert result.returncode == 0, result.stderr
    rows = training.read_metrics(folder / "metrics.jsonl")
    return [(row["loss"], row["grad_norm"]) for row in rows], result.stderr


@pytest.fixture(scope="module")
def unrecorded(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"))[0]


@pytest.mark.parametrize("disk", DISKS)
def test_the_trainer_goes_on_and_each_rank_warns_once(tmp_path, unrecorded, disk):
    options, reason = DISKS[disk]
    prefix = on_disk(tmp_path, options.format(17))
    metrics, errors = train(tmp_path, "--trace disk/trace", prefix=prefix)
    assert metrics == unrecorded
    assert [reason in line for line in errors.splitlines()] == [True, True]
    if disk == "full later":
        result = report("explain", tmp_path / "kept" / "trace")
        assert result["verdict"] == "inconclusive"
        assert "writing the trace failed" in result["findings"][0]["message"]


def test_the_trainer_loses_nothing_to_a_slow_disk(tmp_path, unrecorded):
    # The limit makes the rings small enough to fill.
    flags = "--trace trace --max-bytes 16M"
    assert train(tmp_path, flags, prefix=slow_disk(30)) == (unrecorded, "")
    assert report("explain", tmp_path / "trace")["verdict"] == "ok"


def run_pytorch(folder, *prefix):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    words = [*prefix, sys.executable, "-c", PYTORCH_JOB]
    result = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def unrecorded_pytorch():
    return run_pytorch(ROOT).stdout


@pytest.mark.long
@pytest.mark.parametrize("disk", DISKS)
def test_a_pytorch_job_goes_on(tmp_path, unrecorded_pytorch, disk):
    options, reason = DISKS[disk]
    prefix = on_disk(tmp_path, options.format(9))
    result = run_pytorch(tmp_path, *prefix, "rankscope", "record", "-o", "disk/trace", "--")
    assert result.stdout == unrecorded_pytorch
    assert result.stderr.count(reason) == 1


@pytest.mark.long
def test_a_pytorch_job_does_not_wait_for_a_slow_disk(tmp_path, unrecorded_pytorch):
    words = ["rankscope", "record", "-o", "trace", "--max-bytes", "4M", "--"]
    assert run_pytorch(tmp_path, *words, *slow_disk(2000)).stdout == unrecorded_pytorch
    result = report("explain", tmp_path / "trace")
    assert result["verdict"] == "inconclusive"
    assert "the disk did not keep up" in result["findings"][0]["message"]
