"""Times each kernel, forward and backward, beside PyTorch eager, and prints the ratios.

Both sides get the same fp32 inputs and threads, and must give the same results. They take
turns, and each side's time is its fastest run.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Workload = Callable[[], Sequence[Tensor]]

TURN_SECONDS = 0.2
# PyTorch's threads spin for up to 0.2 s after their last work, which would slow the other side.
SETTLE_SECONDS = 0.25


class Inputs:
    """Makes the same values as the class of this name in time_kernels.cpp."""

    def __init__(self) -> None:
        self._counter = 0

    def uniform(self, rows: int, columns: int, bound: float = 1) -> Tensor:
        values = (self._next(rows * columns) >> 8).astype(np.float32) * 2.0**-23 - 1
        return (torch.from_numpy(values).view(rows, columns) * bound).requires_grad_()

    def integers(self, count: int, end: int) -> Tensor:
        return torch.from_numpy((self._next(count) % end).astype(np.int64))

    def _next(self, count: int) -> NDArray[np.uint32]:
        x = np.arange(self._counter, self._counter + count, dtype=np.uint32)
        self._counter += count
        x *= 0x9E3779B1
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x ^= x >> shift
            x *= factor
        return x


def with_gradients(y: Tensor, inputs: Sequence[Tensor], grad_y: Tensor) -> list[Tensor]:
    return [y, *torch.autograd.grad(y, inputs, grad_y.view_as(y), allow_unused=True)]


def rope(inputs: Inputs, heads: int, head_size: int, *lengths: int) -> Workload:
    """As Hugging Face writes it, with each token's cosines and sines looked up beforehand."""
    x = inputs.uniform(sum(lengths), heads * head_size)
    grad_y = inputs.uniform(*x.shape)
    positions = torch.cat([torch.arange(length) for length in lengths])
    angles = positions[:, None] * 1e4 ** (-torch.arange(0, head_size, 2) / head_size)
    cos, sin = angles.repeat(1, 2).cos()[:, None], angles.repeat(1, 2).sin()[:, None]

    def run() -> list[Tensor]:
        by_head = x.view(-1, heads, head_size)
        first, second = by_head.chunk(2, dim=-1)
        return with_gradients(by_head * cos + torch.cat((-second, first), -1) * sin, [x], grad_y)

    return run


def cross_entropy(inputs: Inputs, tokens: int, vocabulary: int) -> Workload:
    logits = inputs.uniform(tokens, vocabulary, 4)
    labels = inputs.integers(tokens, vocabulary)
    one = torch.ones(())
    return lambda: with_gradients(
        functional.cross_entropy(logits, labels, reduction="sum"), [logits], one
    )


def attention(inputs: Inputs, heads: int, kv_heads: int, head_size: int, *lengths: int) -> Workload:
    """A loop over the sequences, each through PyTorch's own flash kernel."""
    tokens = sum(lengths)
    q = inputs.uniform(tokens, heads * head_size, 2)
    k = inputs.uniform(tokens, kv_heads * head_size, 2)
    v = inputs.uniform(tokens, kv_heads * head_size)
    grad_out = inputs.uniform(*q.shape)

    def sequences(x: Tensor) -> list[Tensor]:
        parts = torch.split(x.view(1, tokens, -1, head_size), list(lengths), dim=1)
        return [part.transpose(1, 2) for part in parts]

    def run() -> list[Tensor]:
        outputs = [
            functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
            for qkv in zip(sequences(q), sequences(k), sequences(v), strict=True)
        ]
        out = torch.cat([output.transpose(1, 2) for output in outputs], dim=1)
        return with_gradients(out, [q, k, v], grad_out)

    return run


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def moe(inputs: Inputs, tokens: int, hidden: int, width: int, experts: int, k: int) -> Workload:
    """Sorts the tokens once, which is faster than the usual mask and gather for each expert."""
    x = inputs.uniform(tokens, hidden)
    grad_y = inputs.uniform(tokens, hidden)
    router = inputs.uniform(experts, hidden, 0.1)
    matrices = [
        (inputs.uniform(2 * width, hidden, 0.1), inputs.uniform(hidden, width, 0.1))
        for _ in range(experts)
    ]
    leaves = [x, router, *(matrix for pair in matrices for matrix in pair)]

    def run() -> list[Tensor]:
        top, choices = functional.linear(x, router).topk(k)
        order = choices.flatten().argsort(stable=True)
        sources = order // k
        counts = choices.flatten().bincount(minlength=experts).tolist()
        groups = torch.split(x.index_select(0, sources), counts)
        results = [
            functional.linear(gated(functional.linear(rows, fc1)), fc2)
            for rows, (fc1, fc2) in zip(groups, matrices, strict=True)
        ]
        weighted = torch.cat(results) * top.softmax(-1).flatten()[order, None]
        y = torch.zeros_like(x).index_add_(0, sources, weighted)
        return with_gradients(y, leaves, grad_y)[:5]

    return run


def linear(inputs: Inputs, rows: int, width_in: int, width_out: int) -> Workload:
    x = inputs.uniform(rows, width_in)
    weight = inputs.uniform(width_out, width_in)
    grad_y = inputs.uniform(rows, width_out)
    return lambda: with_gradients(functional.linear(x, weight), [x, weight], grad_y)


def rms_norm(inputs: Inputs, rows: int, columns: int) -> Workload:
    x = inputs.uniform(rows, columns)
    weight = inputs.uniform(1, columns)
    grad_y = inputs.uniform(rows, columns)
    return lambda: with_gradients(
        functional.rms_norm(x, [columns], weight.view(-1), 1e-5), [x, weight], grad_y
    )


def swiglu(inputs: Inputs, rows: int, columns: int) -> Workload:
    gate_up = inputs.uniform(rows, 2 * columns, 4)
    grad_y = inputs.uniform(rows, columns)
    return lambda: with_gradients(gated(gate_up), [gate_up], grad_y)


def adamw(inputs: Inputs, parameters: int) -> Workload:
    weight = inputs.uniform(1, parameters, 0.01)
    weight.grad = inputs.uniform(1, parameters).detach()
    optimizer = torch.optim.AdamW([weight], lr=0.01, weight_decay=0.1, fused=True)

    def run() -> list[Tensor]:
        optimizer.step()
        return [weight]

    return run


@dataclass(frozen=True)
class Case:
    workload: Callable[..., Workload]
    sizes: tuple[int, ...]
    description: str
    target: float | None = None


PACK = (384, 301, 212, 127)
CASES = (
    Case(rope, (8, 64, *PACK), "1,024 tokens, 8 heads of 64", 3),
    Case(rope, (32, 128, *PACK * 4), "4,096 tokens, 32 heads of 128", 3),
    Case(cross_entropy, (1024, 4096), "1,024 tokens, 4,096 ids", 2),
    Case(cross_entropy, (1024, 32000), "1,024 tokens, 32,000 ids", 2),
    Case(moe, (1024, 512, 1408, 8, 2), "1,024 x 512, top 2 of 8 experts of 1,408", 1.5),
    Case(moe, (1024, 512, 192, 64, 8), "1,024 x 512, top 8 of 64 experts of 192", 1.5),
    Case(attention, (8, 4, 64, *PACK), "1,024 tokens in 4, 8/4 heads of 64", 1),
    Case(attention, (8, 2, 128, 4096), "4,096 tokens in 1, 8/2 heads of 128", 1),
    Case(linear, (1024, 512, 512), "1,024 x 512 to 512"),
    Case(linear, (1024, 512, 4096), "1,024 x 512 to 4,096"),
    Case(rms_norm, (1024, 512), "1,024 x 512"),
    Case(swiglu, (1024, 1408), "1,024 x 1,408"),
    Case(adamw, (16_000_000,), "16 million parameters"),
)


class Program:
    """A running time_kernels."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def ask(self, *words: object) -> list[float]:
        assert self._process.stdin
        assert self._process.stdout
        print(*words, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            sys.exit(f"time_kernels stopped at the request {words}")
        return [float(word) for word in answer.split()]


def checksum(tensor: Tensor) -> float:
    values = tensor.detach().flatten().abs().double()
    return float(values @ (1 + torch.arange(len(values)) % 7).double())


def fastest_run(workload: Workload) -> float:
    fastest = math.inf
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end:
        workload()
        fastest = min(fastest, time.perf_counter() - start)
    return fastest


def compare(program: Program, case: Case, turns: int) -> None:
    name = case.workload.__name__
    workload = case.workload(Inputs(), *case.sizes)
    _, *checksums = program.ask(name, *case.sizes)
    for index, (ours, result) in enumerate(zip(checksums, workload(), strict=True)):
        if not math.isclose(ours, checksum(result), rel_tol=1e-5):
            sys.exit(f"{name}: result {index} has checksum {ours}, PyTorch's {checksum(result)}")

    ours = theirs = math.inf
    for _ in range(turns):
        theirs = min(theirs, fastest_run(workload))
        time.sleep(SETTLE_SECONDS)
        ours = min(ours, *program.ask("time", TURN_SECONDS))
    ratio = theirs / ours
    verdict = ""
    if case.target is not None:
        verdict = f"  target {case.target:g}x {'met' if ratio >= case.target else 'MISSED'}"
    figures = f"{ours * 1e3:9.2f}{theirs * 1e3:12.2f}{ratio:7.2f}x"
    print(f"{name:14}{case.description:42}{figures}{verdict}", flush=True)


def show_attention_memory(program: Program) -> None:
    print("\nPeak memory of attention, inputs and results included (one head of 64)")
    for tokens in (1024, 4096, 16384, 65536):
        peak, *_ = program.ask("attention", 1, 1, 64, tokens)
        print(f"{tokens:7,} tokens{peak / 2**20:8.1f} MiB{peak / tokens:8,.0f} bytes a token")


def main() -> None:
    names = [*dict.fromkeys(case.workload.__name__ for case in CASES), "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    command = ["time_kernels", str(arguments.threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        program = Program(run)
        print(f"Kernels against PyTorch {torch.__version__}, threads: {arguments.threads}")
        print(f"{'':56}{'ours, ms':>9}{'PyTorch, ms':>12}{'ratio':>8}")
        for case in CASES:
            if case.workload.__name__ in arguments.only:
                compare(program, case, arguments.turns)
        if "memory" in arguments.only:
            show_attention_memory(program)


if __name__ == "__main__":
    main()
