"""Packs a build, with the libraries and the Open MPI of its conda environment, to run anywhere."""

import argparse
import platform
import re
import shutil
import tarfile
import tempfile
from pathlib import Path

from cmake.bundling import Build, libraries_of

# A prefix of its own, where nothing that lib/ brings into a job can find it.
PRIVATE = "libexec/rankscope"
# These must match the machine's graphics driver, display server and font settings.
DESKTOP = re.compile(r"lib(GL|OpenGL|EGL|X|xcb|fontconfig)")


def stage(build: Build, prefix: Path) -> None:
    build.run("COMMAND", "--install", build.folder, "--prefix", prefix)
    launcher = Path(build.cache["MPIEXEC_EXECUTABLE"])
    environment = launcher.parents[1]
    private = prefix / PRIVATE
    (private / "bin").mkdir(parents=True)
    (private / "lib").mkdir()
    launchers = [launcher.with_name(name) for name in ("mpirun", "prterun", "prted")]
    for path in launchers:
        shutil.copy(path, private / "bin")
    for folder in ("share/openmpi", "share/prte", "share/pmix", "lib/pmix"):
        shutil.copytree(environment / folder, private / folder)

    programs = list((prefix / "bin").iterdir())
    for original in [*launchers, *(build.folder / "bin" / path.name for path in programs)]:
        for name, found in libraries_of(original).items():
            if environment in Path(found).resolve().parents and not DESKTOP.match(name):
                shutil.copyfile(found, private / "lib" / name)
    for binary in (*programs, *(private / "lib").glob("*.so*")):
        build.run("STRIP", "--strip-debug", binary)
    for program in programs:
        build.set_search_path(program, "$ORIGIN/../lib", f"$ORIGIN/../{PRIVATE}/lib")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("output", type=Path, help="the folder for the archive")
    options = parser.parse_args()
    build = Build(options.build)
    name = f"rankscope-{build.cache['CMAKE_PROJECT_VERSION']}-linux-{platform.machine()}"
    options.output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        stage(build, Path(folder))
        with tarfile.open(options.output / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
            for path in sorted(Path(folder).iterdir()):
                archive.add(path, f"{name}/{path.name}")


if __name__ == "__main__":
    main()
