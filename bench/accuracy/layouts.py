"""Random valid layouts in fp32 must each diff as equivalent to one rank."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from bench.accuracy.harness import Report, headline, random_layout, report, train

SIXTY_FOUR_RANKS = "--tp 4 --pp 4 --cp 2 --dp 2 --ep 8 --sp --cp-comm-type a2a"


def against_one_rank(folder: Path, settings: list[str], layout: list[str]) -> Report:
    train(folder / "one", *settings)
    train(folder / "many", *settings, *layout)
    return report("diff", folder / "one", folder / "many")


def random_case(seed: int, most_ranks: int) -> tuple[list[str], list[str]]:
    """The settings that both runs share, and the layout's own flags."""
    rng = random.Random(seed)
    layout = random_layout(rng, most_ranks, global_batch=4 if most_ranks <= 4 else 8)
    settings = [
        *layout.model(),
        "--steps=2",
        f"--seed={seed}",
        f"--global-batch-size={4 if most_ranks <= 4 else 8}",
        f"--seq-length={rng.choice([37, 64, 90])}",
        f"--vocab-size={rng.choice([256, 257, 1000])}",
    ]
    return settings, layout.flags()[2:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    cases = [random_case(seed, most_ranks=16) for seed in seeds]
    wide = "--model=tiny-moe --steps=2 --num-attention-heads=16 --num-query-groups=8"
    cases.append((wide.split(), SIXTY_FOUR_RANKS.split()))
    equivalent = 0
    with tempfile.TemporaryDirectory() as folder:
        for settings, layout in cases:
            result = against_one_rank(Path(folder), settings, layout)
            equivalent += result["verdict"] == "ok"
            worst = max((step["worst_error"] for step in result["steps"]), default=0)
            outcome = f"ok {worst:.0e}" if result["verdict"] == "ok" else headline(result)
            print(f"{outcome}  {' '.join(settings + layout)}", flush=True)
    print(f"{equivalent} of {len(cases)} layouts are equivalent to one rank")
    return 0 if equivalent == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
