"""Runs Rankscope's programs, and draws random valid layouts, for the campaigns and their tests."""

import json
import random
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Report = dict[str, Any]


def rankscope(*words: object, timeout: float = 900) -> subprocess.CompletedProcess[str]:
    command = ["rankscope", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)


def train(trace: Path, *flags: object) -> subprocess.CompletedProcess[str]:
    """Training may fail, as a planted fault asks; refusing the flags is the caller's mistake."""
    result = rankscope("train", *flags, "--trace", trace, "--overwrite", "--quiet")
    if result.returncode == 2:
        raise ValueError(result.stderr)
    return result


def records(trace: Path, kind: str | None = None) -> list[dict[str, Any]]:
    """All records, or those of one type, as `rankscope dump` prints them."""
    lines = rankscope("dump", trace, *(["--type", kind] if kind else [])).stdout.splitlines()
    return [json.loads(line) for line in lines]


def report(*words: object) -> Report:
    """The JSON report of a command, checked against its exit code."""
    result = rankscope(*words, "--json")
    if not result.stdout:
        raise RuntimeError(result.stderr)
    parsed: Report = json.loads(result.stdout)
    if result.returncode != {"ok": 0, "inconclusive": 2}.get(parsed["verdict"], 1):
        raise RuntimeError(f"exit code {result.returncode} for verdict {parsed['verdict']}")
    return parsed


def headline(result: Report) -> str:
    if not result["findings"]:
        return str(result["verdict"])
    first = result["findings"][0]
    place = f"ranks {first['ranks']} step {first['step']} {first['phase']} {first['site']}"
    return f"{result['verdict']}: {first['kind']}, {place}: {first['message']}"


@dataclass(frozen=True)
class Layout:
    """Valid for the presets: 4 layers, 8 heads, 4 query groups, 8 experts."""

    moe: bool = False
    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    micro_batch: int = 1
    switches: tuple[str, ...] = ()

    @property
    def world(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    def model(self) -> list[str]:
        return ["--model", "tiny-moe" if self.moe else "tiny-dense"]

    def flags(self) -> list[str]:
        sizes = {"tp": self.tp, "cp": self.cp, "dp": self.dp, "pp": self.pp, "ep": self.ep}
        sizes["micro-batch-size"] = self.micro_batch
        named = [f"--{name}={size}" for name, size in sizes.items() if size > 1]
        return [*self.model(), *named, *self.switches]


def random_layout(
    rng: random.Random, most_ranks: int, global_batch: int, moe: bool | None = None
) -> Layout:
    if moe is None:
        moe = rng.random() < 0.5
    while True:
        tp, cp, dp, pp = (rng.choice(sizes) for sizes in _SIZES)
        micro_batch = rng.choice([1, 1, 2])
        if 1 < tp * cp * dp * pp <= most_ranks and global_batch % (dp * micro_batch) == 0:
            break
    ep = rng.choice([size for size in (1, 2, 4, 8) if tp * cp * dp % size == 0]) if moe else 1
    wanted = {
        "--sp": tp > 1 and (moe or rng.random() < 0.5),
        "--cp-comm-type=a2a": cp > 1 and 4 % (tp * cp) == 0 and rng.random() < 0.5,
        "--use-distributed-optimizer": dp * cp > 1 and rng.random() < 0.4,
        "--recompute-granularity=full": rng.random() < 0.25,
    }
    switches = tuple(switch for switch, chosen in wanted.items() if chosen)
    return Layout(moe, tp, cp, dp, pp, ep, micro_batch, switches)


_SIZES: Sequence[Sequence[int]] = ([1, 2, 2, 4], [1, 1, 2, 2, 3, 4], [1, 1, 2, 4], [1, 1, 2, 4])
