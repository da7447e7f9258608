"""`diff` of two layouts, against loading full dumps of both and comparing them in NumPy.

NumPy has the easier job: its dumps hold whole tensors, already put together from their shards,
and starting Python is not counted. Both read from the page cache. Each time is the best of five.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.analysis.measure import expect_ok, measure

MODEL = Path(__file__).parents[1] / "llama.json"
TOKENS = 1024
LAYOUTS = {"a": "--tp=1", "b": "--tp=2"}
ROUNDS = 5


def rankscope(*words: object) -> None:
    subprocess.run(["rankscope", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def record(folder: Path, name: str, steps: int) -> None:
    flags = [f"--model={MODEL}", LAYOUTS[name], f"--steps={steps}", f"--seq-length={TOKENS}"]
    flags += ["--global-batch-size=1", f"--data-path={folder}/data.jsonl"]
    rankscope("train", *flags, "--trace", folder / name)
    rankscope("train", *flags, "--trace", folder / "full", "--level=full", "--overwrite")
    rankscope("export", folder / "full", "--format=npy", "-o", folder / f"{name}-dump")


def pair_dumps(folder: Path) -> list[tuple[Path, Path]]:
    """Each tensor of the reference with the same one after any reduction."""
    pairs = []
    for path in sorted((folder / "a-dump").glob("*.npy")):
        names = (path.name, f"{path.stem}-after.npy")
        others = [other for name in names if (other := folder / "b-dump" / name).exists()]
        if others and "+" not in path.name:
            pairs.append((path, others[0]))
    return pairs


def compare_in_numpy(pairs: list[tuple[Path, Path]]) -> float:
    start = time.perf_counter()
    for first, second in pairs:
        a, b = np.load(first), np.load(second)
        _ = np.linalg.norm(b - a) <= 1e-3 * np.linalg.norm(a)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        vocabulary = json.loads(MODEL.read_text())["vocab_size"]
        draw = random.Random(0)
        with (folder / "data.jsonl").open("w") as data:
            for _ in range(options.steps):
                ids = [draw.randrange(vocabulary) for _ in range(TOKENS + 1)]
                print(json.dumps({"input_ids": ids}), file=data)
        for name in LAYOUTS:
            record(folder, name, options.steps)
        pairs = pair_dumps(folder)
        diffs, numpy_seconds = [], []
        for _ in range(ROUNDS):
            diffs.append(
                expect_ok(measure("rankscope", "diff", folder / "a", folder / "b", "--json"))
            )
            numpy_seconds.append(compare_in_numpy(pairs))
        dumped = sum(path.stat().st_size for pair in pairs for path in pair)
        traced = sum(path.stat().st_size for name in LAYOUTS for path in (folder / name).iterdir())
    own = min(diffs, key=lambda each: each.seconds)
    print(f"{options.steps} steps   tensors        MB  seconds")
    print(f"NumPy   {len(pairs):>10}{dumped / 1e6:>10.1f}{min(numpy_seconds):>9.3f}")
    print(f"diff    {own.output['compared']:>10}{traced / 1e6:>10.1f}{own.seconds:>9.3f}")
    print(f"diff is {min(numpy_seconds) / own.seconds:.0f} times as fast")


if __name__ == "__main__":
    main()
