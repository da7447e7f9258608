"""Finds and runs what is built only where there is a CUDA Toolkit."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

BUILD = Path(shutil.which("rankscope") or "missing/bin/rankscope").resolve().parents[1]


def built(name):
    path = BUILD / name
    if not path.exists():
        pytest.skip(f"needs {path.name}, which is built only with the CUDA Toolkit")
    return path


def run(*words, **environment):
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    return subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=900, env=environment
    )
