"""Dependencies point one way, and the reading side knows nothing of planted faults."""

import re
import shutil
import subprocess
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PRODUCT = ("formats", "kernels", "recorder", "runtime", "viewer")

# What each folder includes directly. It may also include what those may. A file belongs to the
# longest folder listed that holds it.
BELOW = {
    "formats/base": [],
    "formats/trace": ["formats/base"],
    "formats/dataset": ["formats/base"],
    "formats/checkpoint": ["formats/base"],
    "kernels/core": ["formats/base"],
    "kernels/ops": ["kernels/core"],
    "kernels/fingerprint": ["kernels/core"],
    "kernels/reference": ["kernels/core"],
    "kernels/cpu": ["kernels/ops"],
    "kernels/cuda": ["kernels/ops", "kernels/fingerprint"],
    "recorder/include": [],
    "recorder/storage": ["recorder/include", "formats/trace", "kernels/fingerprint"],
    "recorder/process": ["recorder/storage"],
    "recorder/gpu": ["recorder/include", "formats/trace", "kernels/cuda"],
    "recorder/api": ["recorder/process", "recorder/gpu"],
    "recorder/launch": ["formats/trace"],
    "runtime": [
        *("formats/trace", "formats/dataset", "formats/checkpoint", "recorder/include"),
        *("kernels/cpu", "kernels/cuda", "kernels/reference"),
    ],
    "viewer/findings": ["formats/base"],
    "viewer/model/backends": ["formats/base"],
    "viewer/model/collectives": ["viewer/findings", "formats/trace"],
    "viewer/model": ["viewer/model/collectives"],
    "viewer/resume": ["viewer/model"],
    "viewer/explain": ["viewer/profile", "viewer/resume"],
    "viewer/diff/measure": ["viewer/model"],
    "viewer/diff/align": ["viewer/diff/measure"],
    "viewer/diff/noise": ["viewer/diff/measure"],
    "viewer/diff/describe": ["viewer/diff/noise", "viewer/resume"],
    "viewer/diff": ["viewer/diff/align", "viewer/diff/describe", "viewer/explain"],
    "viewer/profile": ["viewer/model"],
    "viewer/logs": ["viewer/model/backends", "viewer/model/collectives"],
    "viewer/check": ["viewer/findings", "viewer/model/backends", "formats/dataset"],
    "viewer/import": ["viewer/model/collectives"],
    "viewer/export": ["viewer/explain", "formats/checkpoint"],
    "viewer/report": ["viewer/profile"],
    "viewer/cli": [
        *("viewer/diff", "viewer/logs", "viewer/check"),
        *("viewer/import", "viewer/export", "viewer/report"),
    ],
    "viewer/gui/data": ["viewer/diff", "viewer/import", "viewer/report", "kernels/core"],
    "viewer/gui/widgets": ["viewer/gui/data"],
    "viewer/gui/panes": ["viewer/gui/widgets"],
    "viewer/gui/app": ["viewer/gui/panes"],
}


def sources(*folders):
    found = [
        path
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".hpp", ".cpp", ".cu", ".cuh")
    ]
    assert found
    return found


def layer_of(name):
    if name.startswith("rankscope/"):
        return "recorder/include"
    return max((layer for layer in BELOW if name.startswith(f"{layer}/")), key=len, default=None)


def reachable(layer):
    return {layer}.union(*map(reachable, BELOW[layer]))


def test_the_layers_have_no_cycle():
    assert set(TopologicalSorter(BELOW).static_order()) == set(BELOW)


@pytest.mark.parametrize("top", PRODUCT)
def test_a_layer_includes_only_those_below_it(top):
    ours = tuple(f"{folder}/" for folder in (*PRODUCT, "tests", "bench", "rankscope"))
    wrong = []
    for path in sources(top):
        name = str(path.relative_to(ROOT))
        assert layer_of(name), f"{name} is in no layer"
        wrong += [
            f"{name}: {header}"
            for quote, header in re.findall(r'#\s*include\s*(["<])([^">]+)', path.read_text())
            if (quote == '"' or header.startswith(ours))
            and layer_of(header) not in reachable(layer_of(name))
        ]
    assert wrong == []


def test_the_reading_side_does_not_mention_injection():
    for path in sources("viewer", "formats"):
        assert "inject" not in path.read_text().lower(), path


def test_rankscope_links_no_mpi_cuda_or_gl():
    libraries = subprocess.run(
        ["ldd", shutil.which("rankscope")], capture_output=True, text=True, check=True
    ).stdout
    assert "libc.so" in libraries
    assert not re.search(r"lib(mpi|cuda|cublas|nccl|GL|glfw|openblas)", libraries)
