"""Runs rankscope-train, and makes and reads its files."""

import json
import random
import struct
import subprocess
from pathlib import Path

import numpy as np

PROGRAM = "rankscope-train"
SEQ_LENGTH = 32
SMALL = f"--hidden-size 32 --ffn-hidden-size 48 --num-layers 2 --seq-length {SEQ_LENGTH}"


def command(*flags):
    """Strings are split at blanks; paths and numbers are single words."""
    # Loading UCX would otherwise take longer than most of these runs.
    words = ["env", "UCX_MEM_EVENTS=no", PROGRAM]
    for flag in flags:
        words += flag.split() if isinstance(flag, str) else [str(flag)]
    return words


def run(*flags, prefix=(), **options):
    return subprocess.run(
        [*prefix, *command(*flags)], capture_output=True, text=True, timeout=240, **options
    )


def read_metrics(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def train(folder, *flags):
    """Trains in `folder`, expects success, and returns the metrics without the times."""
    folder.mkdir(exist_ok=True)
    result = run(*flags, "--metrics metrics.jsonl", cwd=folder)
    assert (result.returncode, result.stderr) == (0, "")
    rows = read_metrics(folder / "metrics.jsonl")
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def only_error(result, exit_code):
    assert result.returncode == exit_code, result.stderr
    lines = result.stderr.splitlines()
    assert len(lines) == 1, result.stderr
    assert lines[0].startswith("rankscope train: ")
    return lines[0]


def read_safetensors(path):
    data = Path(path).read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        assert entry["dtype"] == "F32"
        begin, end = (8 + length + offset for offset in entry["data_offsets"])
        tensors[name] = np.frombuffer(data[begin:end], "<f4").reshape(entry["shape"]).copy()
    return tensors


def relative_error(actual, expected):
    difference = np.linalg.norm(np.asarray(actual, np.float64) - expected)
    return 0.0 if difference == 0 else difference / np.linalg.norm(expected)


def worst_error(actual, expected):
    """The largest relative error over two dictionaries of tensors, and the tensor's name."""
    assert actual.keys() == expected.keys()
    return max((relative_error(actual[name], expected[name]), name) for name in expected)


def write_documents(path, packs, vocab_size, seed=0):
    """Writes fine-tuning data of ragged documents, and returns each pack's documents.

    A pack opens with a document that is too long for the room left in the one before, so the
    packs are known here without imitating the packer.
    """
    rng = random.Random(seed)
    result = []
    for _ in range(packs):
        lengths = [rng.randint(12, 20)]
        while sum(lengths) <= SEQ_LENGTH - 12:
            lengths.append(rng.randint(1, 11))
        documents = []
        for length in lengths:
            # The last id is the one next to the vocabulary's padding.
            ids = [rng.choice([rng.randrange(vocab_size), vocab_size - 1]) for _ in range(length)]
            prompt = rng.randrange(length // 2 + 1)
            documents.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
        result.append(documents)
    path.write_text("".join(json.dumps(document) + "\n" for pack in result for document in pack))
    return result
