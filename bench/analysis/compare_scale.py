"""`explain` and `diff` on generated traces, against only decompressing them.

The runs are healthy, so every step is examined. The reference of the diff has the same batch on
half as many ranks. The full size is `--ranks 1024 --events 1e8`, which needs 45 GB of disk.
"""

import argparse
import tempfile
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from bench.analysis.measure import Measurement, expect_ok, measure

MICROBATCHES = 4
ROUNDS = 3


def generate(folder: Path, ranks: int, microbatches: int, events: float) -> Path:
    """One from an earlier call is used again."""
    trace = folder / f"healthy-{ranks}-ranks-{microbatches}-microbatches-{events:.0f}-events"
    if not trace.exists():
        measure("generate_trace", trace, ranks, events, microbatches, "none")
    return trace


def against_decompressing(command: str, traces: list[Path]) -> tuple[Measurement, Measurement]:
    """They alternate, so that both meet the same page cache. Each side's fastest run counts."""
    analyses, passes = [], []
    for _ in range(ROUNDS):
        passes.append(measure("decompress_trace", *traces))
        analyses.append(expect_ok(measure("rankscope", command, *traces, "--json")))
    seconds = attrgetter("seconds")
    peak = max(each.peak_bytes for each in analyses)
    return replace(min(analyses, key=seconds), peak_bytes=peak), min(passes, key=seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=float, default=1e7, help="in each trace")
    parser.add_argument("--ranks", type=int, default=128)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the traces for next time")
    options = parser.parse_args()
    print(
        f"{options.ranks} ranks      events  seconds  decompressing  ratio  CPU ratio  cores     GB"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        for command in ("explain", "diff"):
            seconds = []
            for events in (options.events / 10, options.events):
                traces = [generate(folder, options.ranks, MICROBATCHES, events)]
                if command == "diff":
                    traces.insert(0, generate(folder, options.ranks // 2, 2 * MICROBATCHES, events))
                own, base = against_decompressing(command, traces)
                seconds.append(own.seconds)
                print(
                    f"{command:<10}{events:>12.0e}{own.seconds:>9.2f}{base.seconds:>15.2f}"
                    f"{own.seconds / base.seconds:>7.2f}{own.cpu_seconds / base.cpu_seconds:>11.2f}"
                    f"{own.cpu_seconds / own.seconds:>7.2f}{own.peak_bytes / 1e9:>7.2f}",
                    flush=True,
                )
            print(
                f"{command}: 10 times the events take {seconds[1] / seconds[0]:.1f} times as long"
            )


if __name__ == "__main__":
    main()
