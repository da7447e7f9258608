"""`rankscope explain` against `grep -c Error` on large logs of several kinds, in the page cache.

Times are CPU seconds, the best of alternating rounds. Pass a size in MB; the default is 1,000.
"""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROUNDS = 3
LAST = "[rank3]: KeyError: 'the last line'\n"


def megatron(i: int) -> str:
    return (
        f" [2025-03-01 10:00:{i % 60:02}] iteration {i:8}/ 9000000 | consumed samples: {i * 8:9} | "
        f"elapsed time per iteration (ms): {800 + i % 97}.4 | learning rate: 1.000000E-05 | global "
        f"batch size: 8 | lm loss: 2.{i % 9973:06}E+00 | loss scale: 1.0 | grad norm: 1.{i % 991} "
        "| number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def trainer(i: int) -> str:
    return (
        f"\r {i % 100}%|██   | {i}/9000000 [10:{i % 60:02}<99:00, 1.2s/it]{{'loss': 1.{i % 9973}, "
        f"'grad_norm': 0.{i % 991}, 'learning_rate': 1e-05, 'epoch': 0.{i}}}\n"
    )


def nccl(i: int) -> str:
    return (
        f"node{i % 8}:{900 + i % 64}:{990 + i % 64} [{i % 8}] NCCL INFO AllReduce: opCount {i:x} "
        f"sendbuff 0x7f{i * 4096:010x} count {i % 9973} datatype 9 op 0 root 0 [nranks=64]\n"
    )


def tracebacks(i: int) -> str:
    frame = '  File "/opt/env/site-packages/torch/nn/modules/module.py", line 1750, in _call_impl'
    lines = ["Traceback (most recent call last):", *[frame, "    return call(*args)"] * 10]
    return "".join(f"[rank{i % 64}]: {line}\n" for line in [*lines, f"ValueError: bad sample {i}"])


def assertions(i: int) -> str:
    return (
        f"/src/aten/native/cuda/Indexing.cu:1289: indexSelectLargeIndex: block: [{i // 128},0,0], "
        f"thread: [{i % 128},0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
    )


def errors(i: int) -> str:
    messages = [
        f"[E301 10:00:{i % 60:02}.{i:09} ProcessGroupNCCL.cpp:632] [Rank {i % 64}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={i}, OpType=ALLREDUCE, NumelIn=8) ran out",
        " RuntimeError: CUDA error: an illegal memory access was encountered",
        f" RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.{i % 250}]:{i % 60000}",
    ]
    return f"[rank{i % 64}]:{messages[i % 3]}\n"


def different_errors(i: int) -> str:
    words = "".join(random.Random(i).choices("abcdefghijklmnopqrstuvwxyz ", k=70))
    return f"[rank{i % 64}]: ValueError: {words}\n"


KINDS: dict[str, Callable[[int], str]] = {
    "Megatron steps": megatron,
    "Trainer steps and bars": trainer,
    "NCCL_DEBUG lines": nccl,
    "tracebacks": tracebacks,
    "kernel assertions": assertions,
    "an error on each line": errors,
    "errors that all differ": different_errors,
    "lines of 20 MB": lambda i: (megatron(i) + tracebacks(i)).replace("\n", " "),
}


def write(path: Path, line: Callable[[int], str], size: int) -> None:
    piece = bytearray()
    count = 0
    while len(piece) < 20_000_000:
        count += 1
        piece += line(count).encode()
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(piece + b"\n")
        file.write(LAST.encode())


def measure(*command: str | Path) -> tuple[float, float, bytes]:
    """CPU seconds, peak megabytes and output. grep would stop early if that went to /dev/null."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, output


def main() -> None:
    size = int(sys.argv[1] if len(sys.argv) > 1 else 1000) * 1_000_000
    print(f"{size // 1_000_000:>5} MB of{'grep -c':>24}{'explain':>10}{'ratio':>8}{'memory':>10}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.log"
        for name, line in KINDS.items():
            # A child's peak memory starts at its parent's, so the parent stays small.
            if os.fork() == 0:
                write(path, line, size)
                os._exit(0)
            os.wait()
            rounds = [
                (measure("grep", "-c", "Error", path), measure("rankscope", "explain", path))
                for _ in range(ROUNDS)
            ]
            grep = min(theirs[0] for theirs, _ in rounds)
            seconds, memory, output = min(ours for _, ours in rounds)
            if not output.startswith(b"failed"):
                raise SystemExit(f"{name}: the error on the last line was missed")
            print(
                f"{name:<26}{grep:>7.2f} s{seconds:>8.2f} s{seconds / grep:>8.1f}{memory:>7.0f} MB"
            )


if __name__ == "__main__":
    main()
