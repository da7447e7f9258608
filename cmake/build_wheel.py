"""Hatchling's build hook: adds the programs and librankscope to the wheel. See docs/install.md."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The parts of the C library, which must be those of the machine that runs the wheel.
_GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|util|resolv|mvec))\.so")


def _output_of(*words: str | Path) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.check_output(words, env=environment, text=True)


def _compile(source: Path, build: Path) -> None:
    if shutil.which("cmake") is None:
        raise RuntimeError("building Rankscope needs CMake and the packages in docs/install.md")
    options = [f"-DRANKSCOPE_BUILD_{part}=OFF" for part in ("RUNTIME", "VIEWER", "TESTS")]
    # Unlike a RUNPATH, an RPATH also serves the libraries' libraries, and beats LD_LIBRARY_PATH.
    options.append(
        f"-DCMAKE_EXE_LINKER_FLAGS={os.environ.get('LDFLAGS', '')} -Wl,--disable-new-dtags"
    )
    options += ["-DCMAKE_INSTALL_LIBDIR=lib", *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
    defaults = {"CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0)))}
    if shutil.which("ninja"):
        defaults["CMAKE_GENERATOR"] = "Ninja"
    for words in (["-S", source, "-B", build, *options], ["--build", build, "-t", "programs"]):
        subprocess.run(["cmake", *map(str, words)], env={**defaults, **os.environ}, check=True)


class _Build:
    """A finished CMake build, with the tools that made it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        cache = (folder / "CMakeCache.txt").read_text()
        self._cache = dict(re.findall(r"^(\w+):\w+=(.*)$", cache, re.MULTILINE))

    def run(self, tool: str, *words: str | Path) -> str:
        return _output_of(self._cache[f"CMAKE_{tool}"], *words)

    def set_search_path(self, binary: Path, *folders: str) -> None:
        """Makes it look for libraries beside itself and in `folders`, not in the build's."""
        if re.search(r"\((RPATH|RUNPATH)\)", self.run("READELF", "--dynamic", binary)):
            with tempfile.NamedTemporaryFile("w", suffix=".cmake") as script:
                print('file(RPATH_SET FILE "${file}" NEW_RPATH "${path}")', file=script, flush=True)
                path = ":".join(("$ORIGIN", *folders))
                self.run("COMMAND", f"-Dfile={binary}", f"-Dpath={path}", "-P", script.name)

    def glibc_needed(self, binary: Path) -> int:
        versions = re.findall(r"Name: GLIBC_2\.(\d+)", self.run("READELF", "-V", binary))
        return max(map(int, versions), default=0)


def _libraries_of(program: Path) -> dict[str, str]:
    libraries = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", _output_of("ldd", program), re.M)
    if missing := [name for name, path in libraries if path == "not found"]:
        raise RuntimeError(f"{program} cannot find {', '.join(missing)}")
    return {name: path for name, path in libraries if not _GLIBC.match(Path(name).name)}


def _stage(build: _Build, stage: Path) -> list[Path]:
    """Fills bin/ and lib/.

    What the programs load goes beside them, where nothing that lib/ brings into a job can find it.
    """
    build.run("COMMAND", "--install", build.folder, "--prefix", stage, "--component", "wheel")
    for program in list((stage / "bin").iterdir()):
        for name, path in _libraries_of(build.folder / "bin" / program.name).items():
            shutil.copyfile(path, stage / "bin" / name)
    binaries = sorted(stage.glob("*/*"))
    for binary in binaries:
        build.run("STRIP", "--strip-debug", binary)
        # A CUDA build of PyTorch has loaded its own CUPTI. Other programs get the Toolkit's.
        needed = _libraries_of(build.folder / "lib" / binary.name) if "cupti" in binary.name else {}
        toolkit = [str(Path(path).parent) for name, path in needed.items() if "cupti" in name]
        build.set_search_path(binary, *toolkit)
    return binaries


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise RuntimeError("Rankscope runs on Linux only")
        if version == "editable":
            raise RuntimeError("an editable install would have no programs; use ./dev run instead")
        root = Path(self.root)
        finished = os.environ.get("RANKSCOPE_BUILD_DIR")
        folder = Path(finished or root / "build/wheel").resolve()
        if not finished:
            _compile(root, folder)
        build = _Build(folder)
        self._stage = tempfile.TemporaryDirectory()
        stage = Path(self._stage.name)
        binaries = _stage(build, stage)
        for binary in binaries:
            build_data["force_include"][str(binary)] = f"rankscope/{binary.relative_to(stage)}"
        # With this tag, pip refuses a machine whose C library is too old.
        glibc = max(map(build.glibc_needed, binaries))
        system = f"manylinux_2_{glibc}" if glibc else "linux"
        build_data.update(pure_python=False, tag=f"py3-none-{system}_{platform.machine()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._stage.cleanup()
