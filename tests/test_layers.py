"""Dependencies point one way, and the reading side knows nothing of planted faults."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

# What each folder may include, besides itself. The longest matching folder decides.
ALLOWED = {
    "formats": [],
    "kernels": [],
    "recorder": ["formats", "kernels", "rankscope"],
    "runtime": ["formats", "kernels", "recorder", "rankscope"],
    "viewer/analysis": ["formats"],
    "viewer/profile": ["formats", "viewer/analysis"],
    "viewer/report": ["formats", "viewer/analysis", "viewer/profile"],
    "viewer/backends": [],
    "viewer/logs": ["formats", "viewer/analysis", "viewer/backends"],
    "viewer/check": ["formats", "viewer/analysis", "viewer/backends"],
    "viewer/import": ["formats"],
    "viewer/export": ["formats", "viewer/analysis", "viewer/profile"],
    "viewer/timeline": ["formats", "viewer/analysis", "viewer/profile"],
    "viewer/inspect": ["formats", "viewer/analysis"],
    "viewer/tables": ["formats", "kernels", "viewer/analysis"],
    "viewer/gui": ["formats", "viewer"],
    "viewer/cli": ["formats", "viewer"],
}


def sources(folder):
    found = [
        path
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".hpp", ".cpp", ".cu", ".cuh")
    ]
    assert found
    return found


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_layer_includes_only_those_below_it(folder):
    allowed = tuple(f"{name}/" for name in [folder, *ALLOWED[folder]])
    ours = ("formats/", "kernels/", "recorder/", "runtime/", "viewer/", "tests/", "rankscope/")
    wrong = [
        f"{path.relative_to(ROOT)}: {header}"
        for path in sources(folder)
        for quote, header in re.findall(r'#\s*include\s*(["<])([^">]+)', path.read_text())
        if (quote == '"' or header.startswith(ours)) and not header.startswith(allowed)
    ]
    assert wrong == []


def test_every_folder_of_the_viewer_has_a_rule():
    folders = {f"viewer/{path.name}" for path in (ROOT / "viewer").iterdir() if path.is_dir()}
    assert folders <= set(ALLOWED)


def test_the_reading_side_does_not_mention_injection():
    for path in sources("viewer") + sources("formats"):
        assert "inject" not in path.read_text().lower(), path


def test_rankscope_links_no_mpi_cuda_or_gl():
    libraries = subprocess.run(
        ["ldd", shutil.which("rankscope")], capture_output=True, text=True, check=True
    ).stdout
    assert "libc.so" in libraries
    assert not re.search(r"lib(mpi|cuda|cublas|nccl|GL|glfw|openblas)", libraries)
