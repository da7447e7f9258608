"""A whole training step against Hugging Face's Llama in PyTorch eager, and the cost of tracing it.

Both get the same shapes and threads, in alternating rounds. Each figure is the best round's median.
"""

import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

HIDDEN, FFN, LAYERS, HEADS, GROUPS, TOKENS, VOCABULARY = 512, 1408, 4, 8, 4, 1024, 4096
THREADS = len(os.sched_getaffinity(0))
STEPS, ROUNDS = 6, 3


def rankscope_step(folder: Path, level: str | None) -> float:
    sizes = {
        "hidden-size": HIDDEN,
        "ffn-hidden-size": FFN,
        "num-layers": LAYERS,
        "num-attention-heads": HEADS,
        "num-query-groups": GROUPS,
        "kv-channels": HIDDEN // HEADS,
        "vocab-size": VOCABULARY,
        "seq-length": TOKENS,
        "global-batch-size": 1,
        "steps": STEPS,
        "threads": THREADS,
        "data-path": folder / "data.jsonl",
        "metrics": folder / "metrics.jsonl",
    }
    flags = [f"--{name}={value}" for name, value in sizes.items()]
    if level is not None:
        flags += [f"--trace={folder / 'trace'}", f"--level={level}"]
    subprocess.run(["rankscope", "train", "--quiet", "--overwrite", *flags], check=True)
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return statistics.median(float(json.loads(line)["seconds"]) for line in lines[1:])


def pytorch_trainer(ids: list[int]) -> Callable[[], float]:
    config = transformers.LlamaConfig(
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    batch = torch.tensor([ids[:TOKENS]])

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return time.perf_counter() - start

    return lambda: statistics.median([step() for _ in range(STEPS)][1:])


def main() -> None:
    torch.set_num_threads(THREADS)
    # One document fills every pack, so that both sides attend over all 1,024 tokens.
    ids = random.Random(0).choices(range(VOCABULARY), k=TOKENS * (STEPS + 1))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data.jsonl").write_text(json.dumps({"input_ids": ids}) + "\n")
        contenders: dict[str, Callable[[], float]] = {
            "pytorch": pytorch_trainer(ids),
            "plain": lambda: rankscope_step(folder, None),
            "events": lambda: rankscope_step(folder, "events"),
            "fingerprint": lambda: rankscope_step(folder, "fingerprint"),
        }
        rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in contenders}
    print(f"whole step, fp32, hidden {HIDDEN}, {LAYERS} layers, {TOKENS} tokens, {THREADS} threads")
    print(f"  PyTorch eager {best['pytorch'] * 1e3:5.0f} ms")
    speed = best["pytorch"] / best["plain"]
    print(f"  Rankscope     {best['plain'] * 1e3:5.0f} ms  {speed:.2f} times as fast")
    for level in ("events", "fingerprint"):
        cost = best[level] / best["plain"]
        print(f"  {level:13} {best[level] * 1e3:5.0f} ms  {cost:.3f} times the untraced step")


if __name__ == "__main__":
    main()
