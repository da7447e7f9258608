"""Makes installed binaries independent of the environment that built them."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from pathlib import Path

# The parts of the C library, which must be those of the machine that runs the programs.
_GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|util|resolv|mvec))\.so")


def _output_of(*words: str | Path) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.check_output(words, env=environment, text=True)


class Build:
    """A finished CMake build, with the tools that made it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        text = (folder / "CMakeCache.txt").read_text()
        self.cache: dict[str, str] = dict(re.findall(r"^(\w+):\w+=(.*)$", text, re.MULTILINE))

    def run(self, tool: str, *words: str | Path) -> str:
        return _output_of(self.cache[f"CMAKE_{tool}"], *words)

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


def libraries_of(program: Path) -> dict[str, str]:
    libraries = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", _output_of("ldd", program), re.M)
    if missing := [name for name, path in libraries if path == "not found"]:
        raise RuntimeError(f"{program} cannot find {', '.join(missing)}")
    return {name: path for name, path in libraries if not _GLIBC.match(Path(name).name)}
