"""Runs clang-tidy on the files named on standard input.

Nearly all of its time goes into parsing, so the headers that the build precompiles are precompiled
for clang too, and a file is skipped if it has passed with the same contents, headers and flags.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The environment files stand for the versions of the tools and of the libraries' headers.
SETTINGS = (".clang-tidy", ".ci/tidy.py", "environment.yml", "environment-test.yml")
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankscope-lint"


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: tuple[str, ...]
    precompiled: str | None


def read_unit(entry: dict[str, str]) -> Unit:
    words = iter(shlex.split(entry["command"])[1:])
    flags = []
    precompiled = None
    for word in words:
        if word in ("-o", "-c"):
            next(words)
        elif word == "-include":
            precompiled = next(words)
        elif word != "-Werror":
            flags.append(word)
    return Unit(Path(entry["file"]), tuple(flags), precompiled)


def read_units(build: Path) -> dict[Path, Unit]:
    units: dict[Path, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"])
        if path.name.endswith(".cu.cpp"):
            # CUDA kernels are checked as the simulator compiles them.
            units[ROOT / "kernels/cuda" / path.stem] = read_unit(entry)
        elif path.suffix != ".cu":
            units.setdefault(path, read_unit(entry))
    return units


@functools.cache
def contents(path: Path) -> bytes:
    return path.read_bytes()


def own_files(unit: Unit) -> list[Path]:
    """The source, and every header under the checkout that it may include, libraries aside."""
    after = zip(unit.flags, unit.flags[1:], strict=False)
    folders = [Path(flag[2:]) for flag in unit.flags if flag.startswith("-I")]
    folders += [Path(b) for a, b in after if a == "-isystem" and b.endswith("/generated")]
    found = {unit.source}
    waiting = [unit.source]
    while waiting:
        path = waiting.pop()
        for name in INCLUDE.findall(contents(path)):
            candidates = {folder / name.decode() for folder in (path.parent, *folders)}
            new = {candidate.resolve() for candidate in candidates if candidate.is_file()} - found
            found |= new
            waiting += new
    return sorted(found)


def stamp(unit: Unit) -> Path:
    digest = hashlib.sha256(" ".join(unit.flags).replace(str(ROOT), "").encode())
    for path in [ROOT / name for name in SETTINGS] + own_files(unit):
        digest.update(contents(path).replace(bytes(ROOT), b""))
    return PASSED / digest.hexdigest()


def run(command: list[str]) -> bool:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        print(done.stdout, end="", flush=True)
    return done.returncode == 0


def precompile(owner: Unit, extra: list[str], folder: Path) -> list[str]:
    header = str(owner.source.with_suffix(""))
    output = str(folder / hashlib.sha256(header.encode()).hexdigest())
    flags = [flag for flag in owner.flags if flag not in ("-x", "c++-header")]
    command = ["clang++-22", *flags, *extra, "-fpch-instantiate-templates", "-x", "c++-header"]
    return ["-include-pch", output] if run([*command, header, "-o", output]) else []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("extra", nargs=argparse.REMAINDER, help="further compiler flags")
    options = parser.parse_args()
    units = read_units(options.build)

    stamps = {}
    for name in sys.stdin.read().splitlines():
        unit = units.get(ROOT / name)
        if unit is None:
            print(f"clang-tidy: skipped {name}, which this build does not compile")
        elif not (path := stamp(unit)).exists():
            stamps[unit] = path
    PASSED.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        shared = {
            header: precompile(units[Path(header + ".cxx")], options.extra, Path(folder))
            for header in {unit.precompiled for unit in stamps if unit.precompiled}
        }

        def check(unit: Unit) -> bool:
            flags = [*unit.flags, *options.extra, *shared.get(unit.precompiled or "", [])]
            config = f"--config-file={ROOT / '.clang-tidy'}"
            passed = run(["clang-tidy", "--quiet", config, str(unit.source), "--", *flags])
            if passed:
                stamps[unit].touch()
            return passed

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return 0 if all(list(pool.map(check, stamps))) else 1


if __name__ == "__main__":
    sys.exit(main())
