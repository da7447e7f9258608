"""Hatchling's build hook: adds the programs and librankscope to the wheel. See docs/install.md."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

if TYPE_CHECKING:
    from cmake.binaries import Build
    from cmake.bundling import LICENCES, install_bundled
else:
    # Hatchling loads this file by its path, where `cmake` may name another package.
    sys.modules["rankscope_packaging"] = types.ModuleType("rankscope_packaging")
    sys.modules["rankscope_packaging"].__path__ = [str(Path(__file__).parent)]
    from rankscope_packaging.binaries import Build
    from rankscope_packaging.bundling import LICENCES, install_bundled

# The package is itself a prefix. It leaves out what only C and C++ programs need.
_CONTENTS = ("bin/*", "lib/*.so*", "libexec/**/*", f"{LICENCES}/**/*")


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
        build = Build(folder)
        self._stage = tempfile.TemporaryDirectory()
        stage = Path(self._stage.name)
        binaries = install_bundled(build, stage)
        for path in (path for pattern in _CONTENTS for path in sorted(stage.glob(pattern))):
            if path.is_file() and not path.is_symlink():
                build_data["force_include"][str(path)] = f"rankscope/{path.relative_to(stage)}"
        # With this tag, pip refuses a machine whose C library is too old.
        glibc = max(map(build.glibc_needed, binaries))
        system = f"manylinux_2_{glibc}" if glibc else "linux"
        build_data.update(pure_python=False, tag=f"py3-none-{system}_{platform.machine()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._stage.cleanup()
