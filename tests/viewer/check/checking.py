"""What the tests of `rankscope check` share."""

import struct

import numpy as np

from bench.accuracy import harness

MODEL = "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 4096 --bf16"
DTYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def check(*words):
    """Strings are split at blanks; paths are kept whole."""
    split = [part for word in words for part in (word.split() if type(word) is str else [word])]
    return harness.report("check", *split)


def check_script(folder, text, *words):
    script = folder / "train.sh"
    script.write_text(text)
    return check(script, *words)


def messages(report, severity="error"):
    return [found["message"] for found in report["findings"] if found["severity"] == severity]


def write_indexed(prefix, sequences, dtype="int32"):
    arrays = [np.asarray(sequence, dtype) for sequence in sequences]
    lengths = np.array([len(array) for array in arrays], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    count = len(arrays)
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[dtype], count, count + 1))
        index.writelines(part.tobytes() for part in (lengths, offsets, np.arange(count + 1)))
    with prefix.with_suffix(".bin").open("wb") as data:
        data.writelines(array.tobytes() for array in arrays)
    return prefix
