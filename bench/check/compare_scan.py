"""Times `rankscope check` on 1 GiB datasets against reading the same files with `cat`."""

import os
import resource
import struct
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

SIZE = 1 << 30
VOCABULARY = 50_000


def write_dataset(prefix: Path, dtype: str, length: int) -> list[Path]:
    block = np.random.default_rng(0).integers(VOCABULARY, size=1 << 20).astype(dtype)
    count = SIZE // block.itemsize // length
    files = [prefix.with_suffix(".bin"), prefix.with_suffix(".idx")]
    with files[0].open("wb") as data:
        data.writelines([block.tobytes()] * (SIZE // block.nbytes))
        os.fsync(data.fileno())
    with files[1].open("wb") as index:
        code = {"int32": 4, "uint16": 8}[dtype]
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, 2))
        index.write(np.full(count, length, "<i4").tobytes())
        index.write((np.arange(count) * length * block.itemsize).tobytes())
        index.write(struct.pack("<qq", 0, count))
        os.fsync(index.fileno())
    return files


def seconds(command: Sequence[object], evicted: Sequence[Path]) -> float:
    """Wall time from the disk if files are evicted from the page cache, and CPU time otherwise."""
    for path in evicted:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def clock() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter() if evicted else usage.ru_utime + usage.ru_stime

    start = clock()
    subprocess.run([str(word) for word in command], stdout=subprocess.DEVNULL, check=True)
    return clock() - start


def main() -> None:
    for dtype, length in [("int32", 2048), ("uint16", 2048), ("uint16", 256)]:
        with tempfile.TemporaryDirectory() as folder:
            files = write_dataset(Path(folder, "corpus"), dtype, length)
            check = ["rankscope", "check", "--vocab-size", VOCABULARY, "--data-path", files[0]]
            for source, evicted in [("disk, wall", files), ("cache, CPU", [])]:
                pairs = [
                    (seconds(["cat", *files], evicted), seconds(check, evicted)) for _ in range(3)
                ]
                read, scan = map(min, zip(*pairs, strict=True))
                times = f"cat {read:.2f} s, check {scan:.2f} s, ratio {scan / read:.2f}"
                print(f"{dtype:6} x {length:4}  {source}: {times}")


if __name__ == "__main__":
    main()
