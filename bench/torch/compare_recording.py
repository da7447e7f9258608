"""What recording costs a PyTorch step, beside other ways of seeing inside one.

Each contender is a process of its own. They take one step each in a shuffled order, and a ratio is
the median over those rounds. Outside its turn a process is stopped, so that work in the background,
such as compressing a trace, counts against its owner.
"""

import argparse
import contextlib
import importlib.util
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WARM_UP = 2
PLAIN, RECORDED, SAVED = "plain", "rankscope", "torch.save hooks"
# The observer within the job, and the level at which the job is recorded.
CONTENDERS = {
    PLAIN: ("none", None),
    "plain again": ("none", None),
    "rankscope, events": ("none", "events"),
    RECORDED: ("none", "fingerprint"),
    "statistics hooks": ("statistics", None),
    SAVED: ("save", None),
    "detect_anomaly": ("anomaly", None),
    "msprobe": ("msprobe", None),
}


class Contender:
    def __init__(self, name: str, folder: Path, threads: int):
        observer, level = CONTENDERS[name]
        self._output, self._log = folder / "output", folder / "log"
        self._output.mkdir(mode=0o750, parents=True)
        command = [sys.executable, Path(__file__).with_name("observed_llama.py")]
        if level is not None:
            command = ["rankscope", "record", "-o", self._output, "--level", level, "--", *command]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*map(str, command), observer, self._output],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": str(threads)},
                start_new_session=True,
            )
        self.seconds: list[float] = []
        self.losses: list[str] = []
        self.recording: list[float] = []
        self._deleted_bytes = 0

    def step(self) -> None:
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        os.killpg(process.pid, signal.SIGCONT)
        print(file=process.stdin, flush=True)
        answer = process.stdout.readline().split()
        if not answer:
            raise RuntimeError(self._log.read_text())
        os.killpg(process.pid, signal.SIGSTOP)
        self.seconds.append(float(answer[0]))
        self.losses.append(answer[1])
        self.recording.append(float(answer[2]))
        # Otherwise writing them back would slow the next contender.
        for path in self._output.glob("*.pt"):
            self._deleted_bytes += path.stat().st_size
            path.unlink()

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGCONT)
        self._process.communicate()

    def bytes_a_step(self) -> float:
        kept = sum(path.stat().st_size for path in self._output.rglob("*") if path.is_file())
        return (kept + self._deleted_bytes) / len(self.seconds)


def race(names: list[str], folder: Path, rounds: int, threads: int) -> dict[str, Contender]:
    contenders = {}
    order = random.Random(0)
    with contextlib.ExitStack() as stack:
        for number, name in enumerate(names):
            contenders[name] = Contender(name, folder / str(number), threads)
            stack.callback(contenders[name].close)
        for _ in range(WARM_UP + rounds):
            for name in order.sample(names, len(names)):
                contenders[name].step()
    return contenders


def print_table(contenders: dict[str, Contender]) -> None:
    plain = contenders[PLAIN]
    print(f"  {'':18} {'ms':>6} {'ratio':>6} {'quartiles':>13} {'MB a step':>10}")
    for name, contender in contenders.items():
        ratios = [a / b for a, b in zip(contender.seconds, plain.seconds, strict=True)][WARM_UP:]
        low, middle, high = statistics.quantiles(ratios)
        milliseconds = statistics.median(contender.seconds[WARM_UP:]) * 1e3
        print(
            f"  {name:18} {milliseconds:6.0f} {middle:6.3f} {low:7.3f} {high:5.3f}"
            f" {contender.bytes_a_step() / 1e6:10.2f}"
        )
    # Two processes can differ by more than the recorder costs; one step against itself cannot.
    steps = list(zip(contenders[RECORDED].seconds, contenders[RECORDED].recording, strict=True))
    inside = statistics.median(own for _, own in steps[WARM_UP:])
    ratio = statistics.median(whole / (whole - own) for whole, own in steps[WARM_UP:])
    print(f"  The hooks take {inside * 1e3:.0f} ms: a step is {ratio:.3f} times the rest of it.")
    if contenders[RECORDED].losses != plain.losses:
        raise SystemExit("recording changed the losses")
    print("  The losses are bit-identical with and without recording.")
    if SAVED in contenders:
        factor = contenders[SAVED].bytes_a_step() / contenders[RECORDED].bytes_a_step()
        print(f"  The trace is {factor:.0f} times smaller than the saved tensors.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--alone", action="store_true", help="leave out the other tools")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    names = [PLAIN, "plain again", RECORDED] if options.alone else list(CONTENDERS)
    print(f"PyTorch step of bench/llama.json, fp32, {options.threads} threads")
    if "msprobe" in names and importlib.util.find_spec("msprobe") is None:
        names.remove("msprobe")
        print("  msprobe is left out: put PyPI's mindstudio-probe on PYTHONPATH to include it.")
    with tempfile.TemporaryDirectory() as folder:
        print_table(race(names, Path(folder), options.rounds, options.threads))


if __name__ == "__main__":
    main()
