"""Counts how often `explain` names a planted spike's step and cause, or blames a healthy run.

Each seed gives one run. The job's own log decides whether it is fit: a fault that gives no evident
spike is drawn again, and so is a job that does not learn or has a spike of its own.
"""

import argparse
import dataclasses
import functools
import json
import random
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.accuracy.harness import headline, report
from tests.pytorch import launch
from tests.pytorch.spikes import cases, truth

COLUMNS = ("exact", "cause", "step", "culprit", "site", "recovered")


def _train(*arguments):
    from tests.pytorch.spikes import job  # In a rank, so that this process imports no framework.

    return job.train(*arguments)


def _download():
    import huggingface_hub

    from tests.pytorch.spikes.data import PRETRAINED

    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(PRETRAINED, name)


def train(job, fault, steps, trace=None):
    if trace:
        shutil.rmtree(trace, ignore_errors=True)
    ended = launch.run(_train, job, fault, steps, ranks=job.ranks, trace=trace, stalled=30)
    return truth.Log(ended.results)


@dataclasses.dataclass
class Case:
    seed: int
    job: cases.Job
    fault: cases.Fault | None
    truth: truth.Truth | None
    redraws: list  # The reason for each.
    losses: list
    norms: list

    def save(self, folder):
        (folder / "case.json").write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def load(cls, folder):
        saved = json.loads((folder / "case.json").read_text())
        for name, kind in (("job", cases.Job), ("fault", cases.Fault), ("truth", truth.Truth)):
            saved[name] = saved[name] and kind(**saved[name])
        return cls(**saved)


def record_case(campaign, seed, trace):
    """None if the job needs a model that cannot be downloaded."""
    rng, redraws = random.Random(f"{campaign} {seed}"), []
    while len(redraws) < 100:
        try:
            if campaign == "spikes":
                job, fault = cases.draw_spike(rng, seed)
                # Most unfit draws show in a cheap trial. The recorded run has the last word.
                trial = job if fault.cause == "rank" else job.on_one_rank()
                truth.judge(train(trial, fault, truth.steps_to_judge(job, fault)), job, fault)
                log = train(job, fault, job.steps, trace)
                happened = truth.judge(log, job, fault)
            else:
                job, fault, happened = cases.draw_healthy(rng, seed), None, None
                if job.task == "pretrained" and any(launch.run(_download, check=False).codes):
                    return None
                log = train(job, None, job.steps, trace)
                log.check_healthy(job.steps)
            return Case(seed, job, fault, happened, redraws, log.losses, log.norms)
        except truth.UnfitError as reason:
            redraws.append(str(reason))
    raise RuntimeError(f"seed {seed} has no fit run: {Counter(redraws)}")


def _nested(site, other):
    return f"{site}.".startswith(f"{other}.") or f"{other}.".startswith(f"{site}.")


def score_spike(case, result):
    """Whether the first finding is right, for each of the columns that apply."""
    fault, happened = case.fault, case.truth
    first = result["findings"][0] if result["findings"] else {}
    first = first if first.get("kind") == "spike" else {}
    evidence = first.get("evidence", {})
    last = happened.broke + 3 if fault.cause in cases.GRADUAL else fault.step
    ranks = [] if fault.rank is None else [fault.rank]
    right = {
        "cause": evidence.get("cause") == fault.cause,
        "step": first.get("step") in range(fault.step, last + 1),
        "culprit": first.get("ranks") == ranks and fault.sample in (None, evidence.get("sample")),
    }
    right["exact"] = all(right.values())
    if fault.site:
        right["site"] = _nested(first.get("site"), fault.site)
    if happened.recovered is not None:
        expected = (1, "warning") if happened.recovered else (0, "error")
        right["recovered"] = (evidence.get("recovered"), first.get("severity")) == expected
    return right


def complaints(result):
    """What a report on a healthy run should not have."""
    found = {finding["severity"] for finding in result["findings"]} - {"note"}
    return found | {"ok": set(), "inconclusive": {"inconclusive"}}.get(result["verdict"], {"error"})


def _print_miss(case, result, what):
    evidence = result["findings"][0].get("evidence") if result["findings"] else ""
    planted = f"\n  {case.fault}\n  {case.truth}" if case.fault else ""
    print(f"seed {case.seed}: {', '.join(what)}\n  {case.job}{planted}")
    print(f"  {headline(result)} {evidence}", flush=True)


def tally_spikes(outcomes):
    """Prints the misses and a table, and returns whether the campaign passed."""
    right, asked = defaultdict(Counter), defaultdict(Counter)
    for case, result in outcomes:
        score = score_spike(case, result)
        if wrong := [f"wrong {name}" for name in COLUMNS[1:] if not score.get(name, True)]:
            _print_miss(case, result, wrong)
        for row in (case.fault.cause, "all"):
            right[row].update(score)
            asked[row].update(list(score))
    print(f"{'':10}", *(f"{name:>9}" for name in COLUMNS))
    for row in (*cases.CAUSES, "all"):
        print(f"{row:10}", *(f"{right[row][n]:d}/{asked[row][n]}".rjust(9) for n in COLUMNS))
    return right["all"]["exact"] >= 0.95 * asked["all"]["exact"]


def tally_healthy(outcomes):
    """Likewise."""
    counts = Counter(dict.fromkeys(("runs", "error", "warning", "inconclusive"), 0))
    for case, result in outcomes:
        if found := complaints(result):
            _print_miss(case, result, sorted(found))
        counts.update(["runs", *found])
    for name, count in counts.items():
        print(f"{count:4} {name}")
    return not counts["error"] and counts["warning"] <= 0.02 * counts["runs"]


def _run_seed(arguments, seed):
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.judge or arguments.keep or Path(scratch)) / str(seed)
        if arguments.judge:
            case = Case.load(folder)
        elif case := record_case(arguments.campaign, seed, folder / "trace"):
            case.save(folder)
        else:
            print(f"seed {seed} is SKIPPED: its model cannot be downloaded", flush=True)
            return None
        return case, report("explain", folder / "trace")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("campaign", choices=["spikes", "healthy"])
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    folders = parser.add_mutually_exclusive_group()
    folders.add_argument("--keep", type=Path, metavar="DIR", help="keeps SEED/{trace,case.json}")
    folders.add_argument("--judge", type=Path, metavar="DIR", help="scores kept seeds again")
    arguments = parser.parse_args(words)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    if arguments.judge:
        seeds = [seed for seed in seeds if (arguments.judge / str(seed) / "case.json").exists()]
    if not seeds:
        parser.error("there is no run with these seeds")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = list(filter(None, pool.map(functools.partial(_run_seed, arguments), seeds)))
    passed = (tally_spikes if arguments.campaign == "spikes" else tally_healthy)(outcomes)
    redraws = Counter(reason for case, _ in outcomes for reason in case.redraws)
    print(
        f"{redraws.total():4} redraws", *(f"{n} for {why}" for why, n in redraws.items()), sep="; "
    )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
