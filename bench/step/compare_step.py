"""A whole training step against Hugging Face's Llama in PyTorch eager.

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

MODEL = Path(__file__).parents[1] / "llama.json"
CONFIG = transformers.LlamaConfig.from_json_file(MODEL)
TOKENS = CONFIG.max_position_embeddings
THREADS = len(os.sched_getaffinity(0))
STEPS, ROUNDS = 6, 3


def rankscope_step(folder: Path) -> float:
    options = {
        "model": MODEL,
        "seq-length": TOKENS,
        "global-batch-size": 1,
        "steps": STEPS,
        "threads": THREADS,
        "data-path": folder / "data.jsonl",
        "metrics": folder / "metrics.jsonl",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(["rankscope", "train", "--quiet", "--overwrite", *flags], check=True)
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return statistics.median(float(json.loads(line)["seconds"]) for line in lines[1:])


def pytorch_trainer(ids: list[int]) -> Callable[[], float]:
    model = transformers.LlamaForCausalLM(CONFIG).train()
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
    # One document fills every pack, so that both sides attend over all the tokens.
    ids = random.Random(0).choices(range(CONFIG.vocab_size), k=TOKENS * (STEPS + 1))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data.jsonl").write_text(json.dumps({"input_ids": ids}) + "\n")
        pytorch_step = pytorch_trainer(ids)
        rounds = [(pytorch_step(), rankscope_step(folder)) for _ in range(ROUNDS)]
    theirs, ours = map(min, zip(*rounds, strict=True))
    print(f"whole step of bench/{MODEL.name}, fp32, {TOKENS} tokens, {THREADS} threads")
    print(f"  PyTorch eager {theirs * 1e3:5.0f} ms")
    print(f"  Rankscope     {ours * 1e3:5.0f} ms  {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
