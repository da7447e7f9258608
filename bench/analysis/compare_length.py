"""`explain` on a long run of the trainer, against one of a tenth of the steps.

The model is tiny, so whatever grows with the steps shows. `--steps 100000` needs 8 GB of disk.
"""

import argparse
import tempfile
from pathlib import Path

from bench.accuracy.harness import train
from bench.analysis.measure import expect_ok, measure

MODEL = (
    "--num-layers 1 --hidden-size 16 --ffn-hidden-size 16 --num-attention-heads 1 "
    "--num-query-groups 1 --kv-channels 16 --seq-length 8 --global-batch-size 1 --lr 1e-5"
)
ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="of the longer run")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the traces for next time")
    options = parser.parse_args()
    print("    steps  seconds  CPU seconds       MB")
    with tempfile.TemporaryDirectory() as scratch:
        figures = []
        for steps in (options.steps // 10, options.steps):
            trace = (options.keep or Path(scratch)) / f"healthy-{steps}-steps"
            if not trace.exists():
                train(
                    trace, *MODEL.split(), "--threads=1", "--max-bytes=unlimited", "--steps", steps
                )
            runs = [
                expect_ok(measure("rankscope", "explain", trace, "--json")) for _ in range(ROUNDS)
            ]
            seconds = min(run.seconds for run in runs)
            cpu_seconds = min(run.cpu_seconds for run in runs)
            megabytes = max(run.peak_bytes for run in runs) / 1e6
            figures.append((seconds, cpu_seconds, megabytes))
            print(f"{steps:>9,}{seconds:>9.2f}{cpu_seconds:>13.2f}{megabytes:>9.1f}", flush=True)
    time, cpu, memory = (long / short for short, long in zip(*figures, strict=True))
    print(f"    ratio{time:>9.2f}{cpu:>13.2f}{memory:>9.2f}")


if __name__ == "__main__":
    main()
