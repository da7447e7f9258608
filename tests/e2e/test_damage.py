"""What the commands say of a trace that is incomplete, mixed, damaged or too new."""

import random
import shutil
import struct

import pytest

from bench.accuracy.harness import rankscope, report

# An empty chunk of major version 2, with its frame hash.
NEWER_CHUNK = b"\x89RSCK\r\n\x1a" + struct.pack("<H22xQ", 2, 0x81FBCEBEC7B2406)


@pytest.fixture
def trace(trace_of, tmp_path):
    return shutil.copytree(trace_of("--tp 2"), tmp_path / "trace")


def refusals(trace):
    for words in (["info"], ["explain"], ["profile"], ["dump"], ["diff", trace]):
        result = rankscope(*words, trace)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        yield result.stderr


def test_a_missing_rank_is_named(trace, trace_of):
    next(trace.glob("rank1.*")).unlink()
    for words in (["info"], ["explain"], ["profile"], ["diff", trace_of("--tp 2")]):
        result = rankscope(*words, trace)
        assert result.returncode == 2
        assert "nothing from rank 1 of 2" in result.stdout


def test_two_runs_in_one_folder_are_refused(trace, trace_of):
    shutil.copytree(trace_of(), trace, dirs_exist_ok=True)
    assert all("mixes two runs" in message for message in refusals(trace))


def test_a_newer_format_is_refused(trace):
    (trace / "new.rseg").write_bytes(NEWER_CHUNK)
    assert all("use a newer Rankscope" in message for message in refusals(trace))


@pytest.mark.parametrize("rounds", [8, pytest.param(300, marks=pytest.mark.long)])
def test_a_healthy_run_that_is_cut_or_flipped_is_neither_cleared_nor_blamed(trace, rounds):
    rng = random.Random(9)
    for number in range(rounds):
        segment = rng.choice(sorted(trace.iterdir()))
        whole = segment.read_bytes()
        at = rng.randrange(len(whole))
        flipped = bytes([whole[at] ^ rng.randrange(1, 256)]) + whole[at + 1 :]
        segment.write_bytes(whole[:at] + (flipped if number % 2 else b""))
        result = report("explain", trace)
        assert result["verdict"] == "inconclusive", (number, at, result["findings"][0])
        assert any(finding["kind"] == "damaged-trace" for finding in result["findings"])
        segment.write_bytes(whole)
