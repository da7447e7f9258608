"""Each sample fails as its report did and is explained rightly; with --fixed, it is healthy."""

import os
import subprocess
from pathlib import Path

import pytest

from bench.accuracy.harness import report

SAMPLES = Path(__file__).resolve().parents[2] / "samples"


def run_sample(command, folder):
    """A sample checks the exit code of every command that it shows."""
    script, *arguments = command.split()
    result = subprocess.run(
        [SAMPLES / script, *arguments],
        env={**os.environ, "RANKSCOPE_SAMPLE_FOLDER": str(folder)},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_demo_finds_its_bug(tmp_path):
    output = run_sample("demo.sh", tmp_path)
    assert "are equivalent" in output
    assert "layers.2.attn.rope on rank 1 (tp 1, cp 0) is 1.010 times the reference" in output


CASES = {
    "no_backend.sh": ("no-backend", "layers.0.attn.core", [0], "flash: bf16 needs"),
    "rope_under_cp.sh": ("contract", "batch", [0, 1], "grid.y"),
    "wrong_tokenizer.sh": ("index-out-of-range", "embedding", [0, 1], "Token id 50256 at sample 1"),
    "moe_finetune.sh empty-shard": ("contract", "loss", [], "no counted token on ranks 4, 5"),
    "moe_finetune.sh local-mean": ("non-finite", "loss", [4, 5], "0/0"),
    "moe_finetune.sh mask": ("contract", "loss", [5], "last valid at batch"),
    "moe_finetune.sh padding": ("non-finite", "layers.2.attn.core", [4], "padded positions"),
    "moe_finetune.sh crash": ("crash", "layers.2.moe.experts", [5], "SIGSEGV"),
}


@pytest.mark.parametrize("command", CASES)
def test_a_founding_case_is_explained(tmp_path, command):
    kind, site, ranks, words = CASES[command]
    output = run_sample(command, tmp_path)
    cause = report("explain", tmp_path / "trace")["findings"][0]
    assert (cause["kind"], cause["site"], cause["ranks"]) == (kind, site, ranks)
    assert words in " ".join(output.split())


# The other variants of the fine-tuning case are fixed by the very run that `empty-shard` shows.
@pytest.mark.parametrize("command", list(CASES)[:4])
def test_a_fixed_case_has_no_finding(tmp_path, command):
    run_sample(f"{command} --fixed", tmp_path)
    assert report("explain", tmp_path / "trace")["findings"] == []
