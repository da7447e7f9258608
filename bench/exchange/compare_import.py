"""Imports made-up profiler traces of two sizes, beside Python's json.load of the smaller one."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

KERNELS_A_STEP = 5000


def write_trace(path: Path, steps: int) -> None:
    """Operators, then launches, then kernels, as the profiler orders them."""
    kernel = {"device": 0, "stream": 7, "grid": [512, 1, 1], "block": [256, 1, 1]}
    kinds: list[tuple[str, str, int, int, Mapping[str, object]]] = [
        ("cpu_op", "aten::addmm", 0, 15, {"Input Dims": [[4096], [8192, 1024], [1024, 4096]]}),
        ("cuda_runtime", "cudaLaunchKernel", 5, 5, {"cbid": 211}),
        ("kernel", "void gemm_kernel<float, 128, 64>(float const*, float*, int)", 12, 18, kernel),
    ]
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n')
        for category, name, delay, length, args in kinds:
            event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": "%d"}
            key = "External id" if category == "cpu_op" else "correlation"
            text = json.dumps({**event, "dur": length, "args": {**args, key: "%d"}}, indent=1)
            text = text.replace('"%d"', "%d") + ",\n"
            file.writelines(text % (20 * i + delay, i + 1) for i in range(steps * KERNELS_A_STEP))
        length = 20 * KERNELS_A_STEP
        mark = {"ph": "X", "cat": "user_annotation", "tid": 1, "dur": length}
        marks = [{**mark, "name": f"ProfilerStep#{i}", "ts": i * length} for i in range(steps)]
        file.write(json.dumps(marks)[1:] + "}")


def measure(*command: str | Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "trace.json"
        for steps in (40, 200):
            write_trace(path, steps)
            size = path.stat().st_size / 1e6
            seconds, peak = measure("rankscope", "import", path, "-o", f"{scratch}/{steps}")
            print(
                f"import of {size:.0f} MB: {size / seconds:.0f} MB a CPU second, peak {peak:.0f} MB"
            )
            if steps == 40:
                load = "import json, sys; json.load(open(sys.argv[1]))"
                theirs, their_peak = measure(sys.executable, "-c", load, path)
                ratios = f"{seconds / theirs:.2f}x the time, {peak / their_peak:.2f}x the memory"
                print(f"  against json.load alone: {ratios}")


if __name__ == "__main__":
    main()
