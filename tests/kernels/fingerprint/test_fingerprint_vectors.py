"""Derives vectors.txt from docs/trace-format.md, sharing no code with any back end.

Every back end is tested against that file, so it pins sketch version 1.
"""

import struct
from pathlib import Path

SEED = 0x52414E4B53434F50
GOLDEN = 0x9E3779B1
M32 = 2**32 - 1
M64 = 2**64 - 1

# Row role, row extent, first row key, rows, column extent, first column, columns.
CASES = [
    ("row", 1, 0, 1, 1, 0, 1),
    ("row", 300, 170, 9, 100, 7, 70),
    ("token", 48, (3 << 52) + (11 << 28) + 5, 20, 1100, 0, 1100),
]


def mix32(x):
    x = (x ^ x >> 16) * 0x85EBCA6B & M32
    x = (x ^ x >> 13) * 0xC2B2AE35 & M32
    return x ^ x >> 16


def mix64(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & M64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & M64
    return x ^ x >> 31


def weight(h):
    return (-1 if h >> 31 else 1) * (758 / 1024 + (h >> 8 & 0x3FFFFF) / 2**23)


def element(i, j):
    """Exact in fp32, bf16 and fp16."""
    return ((i * 31 + j * 17 + 3) % 201 - 100) / 8


def vector(role, row_extent, first_row, rows, column_extent, first_column, columns):
    sketch, row_profile, column_profile, total = [0.0] * 256, [0.0] * 128, [0.0] * 64, 0
    for i in range(rows):
        r = first_row + i
        a = mix64(r + SEED & M64)
        b = mix64(a + 1 & M64)
        if role == "token":
            band = (r >> 28) % 8 * 16 + min(15, r % 2**28 * 16 // row_extent)
        else:
            band = r * 128 // row_extent
        for j in range(columns):
            c, x = first_column + j, element(i, j)
            g = mix32(c * GOLDEN + SEED & M32)
            h = mix32((a + c // 16 * GOLDEN & M32) ^ a >> 32)
            sketch[(h & 0xF0) + (h + c) % 16] += weight(h) * weight(g) * x
            column_profile[c * 64 // column_extent] += weight(h) * weight(g) * x
            row_profile[band] += weight(b >> 32) * weight(g) * x
            (word,) = struct.unpack("<I", struct.pack("<f", x))
            total += word * (mix32(g ^ SEED >> 32) | 1) * (b | 1)
    case = f"{role} {row_extent} {first_row} {rows} {column_extent} {first_column} {columns}"
    lines = [" ".join(f"{v:.9g}" for v in part) for part in (sketch, row_profile, column_profile)]
    return "\n".join([f"{case} {total & M64}", *lines]) + "\n"


def test_vectors_follow_the_specification():
    stored = Path(__file__).with_name("vectors.txt").read_text()
    assert stored == "".join(vector(*case) for case in CASES)
