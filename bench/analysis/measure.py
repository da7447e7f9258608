"""Times a program, for the benchmarks of the analyses."""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: dict[str, Any]


def measure(*words: object) -> Measurement:
    """The program must print JSON."""
    start = time.perf_counter()
    with subprocess.Popen([str(word) for word in words], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - start
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Measurement(seconds, cpu_seconds, usage.ru_maxrss * 1024, json.loads(output))


def expect_ok(measurement: Measurement) -> Measurement:
    """An analysis that stops at a finding has not done all of the work."""
    if measurement.output["verdict"] != "ok":
        raise SystemExit(f"a healthy run is not ok: {measurement.output['summary']}")
    return measurement
