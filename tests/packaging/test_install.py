"""Installs Rankscope with pip, beside a PyTorch of the environment's own, outside the checkout."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.packaging import outside
from tests.packaging.outside import ROOT


def outside_the_checkout():
    """This process's environment, less what ./dev adds to it."""
    folders = [part for part in os.environ["PATH"].split(":") if ROOT not in Path(part).parents]
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return kept | {"PATH": ":".join(folders)}


class Installation:
    def __init__(self, folder, *source, **variables):
        self.folder = folder
        self.bin = folder / "an env/bin"
        venv.create(self.bin.parent, system_site_packages=True, symlinks=True)
        pip = [self.bin / "python", "-m", "pip", "install", "--no-compile", "--verbose"]
        subprocess.run(
            [*pip, *source], env=outside_the_checkout() | variables, cwd=folder, check=True
        )
        (self.package,) = self.bin.parent.glob("lib/python*/site-packages/rankscope")
        shutil.copy(Path(__file__).with_name("job.py"), folder)

    def run(self, program, *words, code=0, **variables):
        result = subprocess.run(
            [self.bin / program, *words],
            env={"PATH": f"{self.bin}:/usr/bin:/bin", **variables},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout

    def record(self, trace, factor):
        """Returns the files that the job had loaded."""
        words = ["record", "-o", trace, "--", "python", "job.py", factor]
        return [Path(name) for name in json.loads(self.run("rankscope", *words))]

    def report(self, *words, code=0):
        return json.loads(self.run("rankscope", *words, "--json", code=code))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder],
        env=os.environ | {"RANKSCOPE_BUILD_DIR": str(outside.build_folder())},
        cwd=ROOT,
        check=True,
    )
    (path,) = folder.glob("rankscope-*-py3-none-manylinux_*.whl")
    return path


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.long)])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "git":
        # Builds the last commit as docs/install.md says: with the system's compiler and packages,
        # and two from conda-forge.
        create = ["micromamba", "create", "--yes", "--no-deps", "-c", "conda-forge"]
        subprocess.run([*create, "-p", folder / "deps", "simdutf=8.2", "libabseil"], check=True)
        options = f"-DCMAKE_PREFIX_PATH={folder / 'deps'}"
        return Installation(folder, f"git+{ROOT.as_uri()}", CMAKE_ARGS=options)
    return Installation(folder, "--no-index", request.getfixturevalue("wheel"))


def test_the_demo_runs_from_the_wheel_in_a_fresh_environment(wheel, tmp_path):
    # The tests' own Python lies in the checkout.
    python = shutil.which("python3", path="/usr/bin:/bin")
    if python is None:
        pytest.skip("needs the system's python3")
    folder = tmp_path / "an env"
    subprocess.run([python, "-m", "venv", "--without-pip", folder], env={}, check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    install = [*pip, "install", "--no-index", "--no-compile", wheel]
    subprocess.run(install, env=outside_the_checkout(), cwd=tmp_path, check=True)
    outside.check_the_demo(folder / "bin", tmp_path)


def test_it_carries_the_licences(installed):
    outside.check_the_licences(installed.package)
    (metadata,) = installed.package.parent.glob("rankscope-*.dist-info")
    assert "License-Expression: MIT" in (metadata / "METADATA").read_text()
    assert "The Rankscope authors" in (metadata / "licenses/LICENSE").read_text()


@pytest.fixture(scope="module")
def loaded_by_a_healthy_job(installed):
    return installed.record("healthy", "1")


@pytest.mark.usefixtures("loaded_by_a_healthy_job")
def test_record_explain_diff_and_load(installed):
    installed.record("broken", "nan")
    assert installed.report("explain", "healthy")["verdict"] == "ok"
    cause = installed.report("explain", "broken", code=1)["findings"][0]
    assert (cause["kind"], cause["site"], cause["step"]) == ("non-finite", "1", 0)
    assert installed.report("diff", "healthy", "healthy")["compared"] > 20
    assert installed.report("diff", "healthy", "broken", code=1)["findings"][0]["site"] == "1"
    probe = "import rankscope; print(rankscope.load('healthy').info['steps'])"
    assert installed.run("python", "-c", probe, PATH="") == "2\n"


def test_a_job_loads_librankscope_and_nothing_else_of_ours(installed, loaded_by_a_healthy_job):
    ours = [path for path in loaded_by_a_healthy_job if installed.package in path.parents]
    assert ours == [installed.package / "lib/librankscope.so.1"]


def test_only_the_c_library_comes_from_the_machine(installed):
    # The viewer also takes OpenGL from it, and the programs for GPUs cuBLAS and NCCL.
    names = ("bin/rankscope", "bin/rankscope-record", "lib/librankscope.so.1")
    binaries = [installed.package / name for name in names]
    binaries += installed.package.glob("bin/rankscope-train")
    binaries += installed.package.glob("libexec/rankscope/bin/*")
    for binary in binaries:
        listing = subprocess.check_output(["ldd", binary], text=True)
        foreign = {
            name
            for name, path in re.findall(r"(\S+)\.so\S* => (.*)", listing)
            if not path.startswith(str(installed.package)) and "ld-linux" not in name
        }
        assert "libc" in foreign
        assert foreign <= {"libc", "libm", "libdl", "librt", "libpthread", "libutil"}, listing


def test_a_clusters_library_path_does_not_replace_the_bundled_libraries(installed, tmp_path):
    libraries = list(installed.package.glob("libexec/rankscope/lib/*.so*"))
    assert libraries
    for library in libraries:
        (tmp_path / library.name).write_text("another version")
    program = installed.package / "bin/rankscope"
    assert "--level" in installed.run(program, "record", "--help", LD_LIBRARY_PATH=str(tmp_path))


def test_a_job_does_not_inherit_the_signals_that_python_ignores(installed):
    words = ["record", "-o", "signals", "--", "grep", "SigIgn", "/proc/self/status"]
    ignored = int(installed.run("rankscope", *words).split()[1], 16)
    assert ignored & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1) == 0
