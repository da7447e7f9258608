"""The viewer on a generated trace, against the same on a tenth of it.

The full size is `--ranks 1024 --events 1e8`, which needs 20 GB of disk.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
OPENINGS = 3


def run(*words: object) -> Figures:
    output = subprocess.run([str(word) for word in words], stdout=subprocess.PIPE, check=True)
    figures: Figures = json.loads(output.stdout)
    return figures


def generate(trace: Path, ranks: int, events: float) -> Figures:
    """Says what the trace holds. One from an earlier call is used again."""
    note = trace.with_suffix(".json")
    if not note.exists():
        note.write_text(json.dumps(run("generate_trace", trace, ranks, events, 4, "nan")))
    made: Figures = json.loads(note.read_text())
    return made


def drop_from_cache(trace: Path) -> None:
    for path in trace.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder: Path, events: float, options: argparse.Namespace) -> dict[str, float]:
    trace = folder / f"{options.ranks}-ranks-{events:.0f}-events"
    made = generate(trace, options.ranks, events)
    command = ["time_viewer", trace, *options.size.split("x")]
    drop_from_cache(trace)
    cold, *warm = (run(*command, "opening") for _ in range(1 + OPENINGS))
    full = run(*command, "unexamined") if options.unexamined else run(*command)

    planted = {"ranks": [made["rank"]], "step": made["step"], "site": made["site"]}
    for cause in [full["last_cause"], *(each["first_cause"] for each in [cold, *warm])]:
        if cause != planted:
            sys.exit(f"the viewer blames {cause}, but the fault is at {planted}")
    rows = {"million events": made["events"] / 1e6}
    for key, name in (("named", "root cause named"), ("shown", "and drawn in the timeline")):
        rows[f"{name}, s"] = statistics.median(each[f"{key}_seconds"] for each in warm)
        rows[f"{name}, cold disk, s"] = cold[f"{key}_seconds"]
    rows["every step drawn, s"] = full["read_seconds"]
    if not options.unexamined:
        rows["every step examined, s"] = full["confirmed_seconds"]
    rows["slowest frame while loading, ms"] = full["loading_worst_ms"]
    for layout, zooms in full["frames"].items():
        rows[f"{layout}: slowest zoom's median, ms"] = max(zoom["median_ms"] for zoom in zooms)
        rows[f"{layout}: slowest frame, ms"] = max(zoom["worst_ms"] for zoom in zooms)
    rows["peak memory, GB"] = full["peak_bytes"] / 1e9
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=float, default=1e7)
    parser.add_argument("--ranks", type=int, default=128)
    parser.add_argument("--size", default="1280x720")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the traces for next time")
    parser.add_argument("--unexamined", action="store_true", help="cancel after the first guess")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        tenth, whole = (measure(folder, options.events / part, options) for part in (10, 1))
    print(f"{f'{options.ranks} ranks':<42}{'a tenth':>9}{'whole':>9}{'ratio':>7}")
    for name, small in tenth.items():
        print(f"{name:<42}{small:>9.2f}{whole[name]:>9.2f}{whole[name] / small:>7.2f}")


if __name__ == "__main__":
    main()
