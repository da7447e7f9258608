"""The archive of `./dev package`, unpacked elsewhere and run with no build environment."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.packaging import outside
from tests.packaging.outside import ROOT


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    command = [sys.executable, "-m", "cmake.build_archive", outside.build_folder(), folder]
    subprocess.run(command, cwd=ROOT, check=True)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def prefix(archive, tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("unpacked")
    subprocess.run(["tar", "-xf", archive, "-C", unpacked, "--strip-components=1"], check=True)
    return unpacked


def test_it_is_under_64_mib(archive):
    assert archive.stat().st_size < 64 << 20


def test_the_demo_runs_and_loads_nothing_from_the_checkout(prefix, tmp_path):
    outside.check_the_demo(prefix / "bin", tmp_path)


def test_the_viewer_draws(prefix, trace_of, tmp_path):
    if not (prefix / "bin/rankscope-view").exists() or not shutil.which("xvfb-run"):
        pytest.skip("needs the viewer and Xvfb")
    view = [prefix / "bin/rankscope", "view", trace_of(), "--screenshot", "view.png"]
    subprocess.run(
        [*outside.hiding_the_checkout(), "xvfb-run", "--auto-servernum", *view],
        env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)},
        cwd=tmp_path,
        timeout=600,
        check=True,
    )
    assert (tmp_path / "view.png").stat().st_size > 20_000


def test_it_carries_the_licences(prefix):
    assert {"openmpi", "libopenblas"} <= set(outside.check_the_licences(prefix))


def test_it_carries_the_completions(prefix):
    script = (
        'source "$0"; COMP_WORDS=(rankscope train --tensor); COMP_CWORD=2; _rankscope rankscope'
    )
    bash = prefix / "share/bash-completion/completions/rankscope"
    offered = subprocess.check_output(
        ["bash", "-c", script + "; echo $COMPREPLY", bash], env={"PATH": f"{prefix}/bin:/bin"}
    )
    assert offered == b"--tensor-model-parallel-size\n"
    assert (prefix / "share/zsh/site-functions/_rankscope").read_text().startswith("#compdef")
    assert "complete -c" in (prefix / "share/fish/vendor_completions.d/rankscope.fish").read_text()


def test_outside_programs_in_c_and_cpp_record_through_find_package(prefix, tmp_path):
    for source in ("tests/recorder/example.c", "tests/packaging/outside.cpp"):
        shutil.copy(ROOT / source, tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\n"
        "project(outside C CXX)\n"
        "find_package(rankscope 0.1 REQUIRED)\n"
        "link_libraries(rankscope::rankscope)\n"
        "add_executable(in_c example.c)\n"
        "add_executable(in_cpp outside.cpp)\n"
        "target_compile_features(in_cpp PRIVATE cxx_std_20)\n"
    )
    # The machine's own compiler, if it has one.
    system = {"PATH": "/usr/bin:/bin"}
    tools = all(shutil.which(tool, path=system["PATH"]) for tool in ("cmake", "make", "c++"))
    generator = [] if tools else ["-G", "Ninja"]
    for command in (
        ["cmake", "-B", "build", *generator, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["cmake", "--build", "build"],
        ["build/in_c", "c-trace"],
        ["build/in_cpp"],
    ):
        subprocess.run(command, cwd=tmp_path, env=system if tools else None, check=True)

    def run(*words):
        command = [prefix / "bin/rankscope", *words]
        return subprocess.run(
            command, cwd=tmp_path, env={}, capture_output=True, check=False
        ).stdout

    assert b"layers.0.mlp.fc1" in run("dump", "c-trace")
    cause = json.loads(run("explain", "trace", "--json"))["findings"][0]
    assert (cause["kind"], cause["site"]) == ("non-finite", "layers.0.norm")
