"""Packs a build, with the libraries and the Open MPI of its conda environment, to run anywhere."""

import argparse
import platform
import tarfile
import tempfile
from pathlib import Path

from .binaries import Build, output_of
from .bundling import install_bundled, movable_mpi

# Where each shell looks below a prefix.
COMPLETIONS = {
    "bash": "share/bash-completion/completions/rankscope",
    "zsh": "share/zsh/site-functions/_rankscope",
    "fish": "share/fish/vendor_completions.d/rankscope.fish",
}


def stage(build: Build, prefix: Path) -> None:
    install_bundled(build, prefix)
    for shell, name in COMPLETIONS.items():
        (prefix / name).parent.mkdir(parents=True)
        (prefix / name).write_text(output_of(prefix / "bin/rankscope", "completion", shell))


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("output", type=Path, help="the folder for the archive")
    options = parser.parse_args()
    build = Build(options.build)
    if movable_mpi(build) is None:
        parser.error("the archive needs a build with conda-forge's Open MPI; use ./dev package")
    name = f"rankscope-{build.cache['CMAKE_PROJECT_VERSION']}-linux-{platform.machine()}"
    options.output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        stage(build, Path(folder))
        with tarfile.open(options.output / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
            for path in sorted(Path(folder).iterdir()):
                archive.add(path, f"{name}/{path.name}", filter=without_owner)


if __name__ == "__main__":
    main()
