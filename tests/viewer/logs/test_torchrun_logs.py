"""Logs of real jobs. Each costs an import of PyTorch for every rank, so most are long tests."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("failing_job.py")


def run_job(fault, ranks):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if fault == "mismatch":
        environment["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    return subprocess.run(
        [*launcher, JOB, fault],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=300,
        check=False,
    ).stdout


@pytest.mark.parametrize(
    ("fault", "ranks", "kind"),
    [
        ("token", 2, "index-out-of-range"),
        ("segv", 2, "crash"),
        ("hang", 2, "hang"),
        pytest.param("raise", 2, "exception", marks=pytest.mark.long),
        pytest.param("kill", 2, "crash", marks=pytest.mark.long),
        pytest.param("exit", 2, "crash", marks=pytest.mark.long),
        pytest.param("mismatch", 3, "collective-mismatch", marks=pytest.mark.long),
    ],
)
def test_the_faulty_rank_is_named(explain, fault, ranks, kind):
    log = run_job(fault, ranks)
    findings = explain(log)["findings"]
    assert [(found["kind"], found["ranks"]) for found in findings] == [(kind, [1])], log.decode()
    assert 0 in findings[0]["victims"]


@pytest.mark.long
def test_a_healthy_job_is_ok(explain):
    assert explain(run_job("none", 2))["verdict"] == "ok"
