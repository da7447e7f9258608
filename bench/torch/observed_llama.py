"""Trains a Llama under one observer. Takes a step for each line that it reads, and times it."""

import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

Observer = Callable[[], contextlib.AbstractContextManager[Any]]


def hook_everything(model: Any, observe: Callable[[Any], object]) -> None:
    """Each module's output, that output's gradient, and each parameter's gradient."""

    def on_gradient(gradient: Any) -> None:
        observe(gradient)

    def on_output(module: Any, inputs: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        if isinstance(tensor, torch.Tensor):
            observe(tensor.detach())
            if tensor.requires_grad:
                tensor.register_hook(on_gradient)

    for module in model.modules():
        module.register_forward_hook(on_output)
    for parameter in model.parameters():
        parameter.register_hook(on_gradient)


def statistics_hooks(model: Any, folder: Path) -> Observer:
    def write(tensor: Any) -> None:
        numbers = tensor.min(), tensor.max(), tensor.mean(), tensor.norm(), tensor.isnan().any()
        lines.append(" ".join(str(number.item()) for number in numbers))

    @contextlib.contextmanager
    def step() -> Iterator[None]:
        yield
        with (folder / "statistics.txt").open("a") as file:
            file.write("\n".join(lines))
        lines.clear()

    lines: list[str] = []
    hook_everything(model, write)
    return step


def saving_hooks(model: Any, folder: Path) -> Observer:
    numbers = itertools.count()
    hook_everything(model, lambda tensor: torch.save(tensor, folder / f"{next(numbers)}.pt"))
    return contextlib.nullcontext


def msprobe(model: Any, folder: Path) -> Observer:
    from msprobe.pytorch import PrecisionDebugger  # type: ignore[import-not-found]

    debugger = PrecisionDebugger(task="statistics", dump_path=str(folder), level="L0")

    @contextlib.contextmanager
    def step() -> Iterator[None]:
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    return step


OBSERVERS: dict[str, Callable[[Any, Path], Observer]] = {
    "none": lambda *_: contextlib.nullcontext,
    "statistics": statistics_hooks,
    "save": saving_hooks,
    "anomaly": lambda *_: functools.partial(torch.autograd.set_detect_anomaly, True),
    "msprobe": msprobe,
}


def time_the_recorder() -> list[float]:
    """Collects the length of each call into the recorder, if this process is recorded."""
    lengths: list[float] = []
    if (module := sys.modules.get("rankscope.hooks.context")) is None:
        return lengths
    run = module.Context.run

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        result = run(*args)
        lengths.append(time.perf_counter() - start)
        return result

    module.Context.run = timed
    return lengths


def main() -> None:
    # Observers print too.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.manual_seed(0)
    config = transformers.LlamaConfig.from_json_file(Path(__file__).parents[1] / "llama.json")
    model = transformers.LlamaForCausalLM(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    observed = OBSERVERS[sys.argv[1]](model, Path(sys.argv[2]))
    recording = time_the_recorder()
    for _ in sys.stdin:
        recording.clear()
        batch = torch.randint(config.vocab_size, (1, config.max_position_embeddings))
        start = time.perf_counter()
        with observed():
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(time.perf_counter() - start, loss.item(), sum(recording), file=answers)


if __name__ == "__main__":
    main()
