"""The archive of `./dev package`, unpacked elsewhere and run with no build environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    build = Path(shutil.which("rankscope")).parents[1]
    subprocess.run(
        [sys.executable, "-m", "cmake.build_archive", build, folder], cwd=ROOT, check=True
    )
    (archive,) = folder.iterdir()
    unpacked = folder / "unpacked"
    unpacked.mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", unpacked, "--strip-components=1"], check=True)
    return unpacked


def test_the_demo_runs_and_loads_nothing_from_the_checkout(prefix, tmp_path):
    environment = {
        "PATH": f"{prefix}/bin:/usr/bin:/bin",
        "HOME": str(tmp_path),
        "RANKSCOPE_SAMPLE_FOLDER": str(tmp_path / "demo"),
        "LD_DEBUG": "files",
        "LD_DEBUG_OUTPUT": str(tmp_path / "loaded"),
    }
    demo = subprocess.run(
        [ROOT / "samples/demo.sh"], env=environment, capture_output=True, text=True, timeout=600
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "1.010 times the reference" in demo.stdout
    loaded = "".join(path.read_text() for path in tmp_path.glob("loaded.*"))
    assert "libmpi.so" in loaded
    assert str(ROOT) not in loaded


def test_an_outside_program_records_through_find_package(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\n"
        "project(outside C)\n"
        "find_package(rankscope 0.1 REQUIRED)\n"
        f'add_executable(outside "{ROOT}/tests/recorder/example.c")\n'
        "target_link_libraries(outside rankscope::rankscope)\n"
    )
    for command in (
        ["cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["cmake", "--build", "build"],
        ["build/outside", "trace"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    dump = subprocess.check_output(
        [prefix / "bin/rankscope", "dump", tmp_path / "trace"], text=True
    )
    assert "layers.0.mlp.fc1" in dump
