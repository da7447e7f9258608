"""The viewer and `explain` on a generated trace, against the same on a tenth of it.

The full size is `--ranks 1024 --events 1e8`, which needs 18 GB in the temporary folder.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


def run(*words: object) -> Figures:
    output = subprocess.run([str(word) for word in words], stdout=subprocess.PIPE, check=True)
    figures: Figures = json.loads(output.stdout)
    return figures


def measure(events: float, options: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace"
        made = run("generate_trace", trace, options.ranks, events, options.microbatches, "nan")
        viewer = run("time_viewer", trace, *options.size.split("x"))
        explain = run("time_explain", trace)
    planted = {"ranks": [made["rank"]], "step": made["step"], "site": made["site"]}
    for answer in ("first_cause", "confirmed_cause"):
        if viewer[answer] != planted:
            sys.exit(f"{answer} is {viewer[answer]}, but the fault is at {planted}")
    return {"made": made, "viewer": viewer, "explain": explain}


def worst_frame(figures: Figures, key: str) -> float:
    return float(max(zoom[key] for zoom in figures["viewer"]["frames"]))


ROWS: dict[str, Callable[[Figures], float]] = {
    "million events": lambda f: f["made"]["events"] / 1e6,
    "root cause named, s": lambda f: f["viewer"]["named_seconds"],
    "and drawn in the timeline, s": lambda f: f["viewer"]["shown_seconds"],
    "every step drawn, s": lambda f: f["viewer"]["read_seconds"],
    "root cause confirmed, s": lambda f: f["viewer"]["confirmed_seconds"],
    "median frame at the slowest zoom, ms": lambda f: worst_frame(f, "median_ms"),
    "slowest frame, ms": lambda f: worst_frame(f, "worst_ms"),
    "viewer's peak memory, GB": lambda f: f["viewer"]["peak_bytes"] / 1e9,
    "explain, CPU s": lambda f: f["explain"]["explain_cpu_seconds"],
    "explain over decompressing, CPU": lambda f: (
        f["explain"]["explain_cpu_seconds"] / f["explain"]["decompress_cpu_seconds"]
    ),
    "explain's peak memory, GB": lambda f: f["explain"]["peak_bytes"] / 1e9,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=float, default=1e7)
    parser.add_argument("--ranks", type=int, default=128)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--size", default="1280x720")
    options = parser.parse_args()
    tenth, whole = (measure(options.events / part, options) for part in (10, 1))
    print(f"{f'{options.ranks} ranks':<38}{'a tenth':>9}{'whole':>9}{'ratio':>7}")
    for name, figure in ROWS.items():
        small, large = figure(tenth), figure(whole)
        print(f"{name:<38}{small:>9.2f}{large:>9.2f}{large / small:>7.2f}")


if __name__ == "__main__":
    main()
