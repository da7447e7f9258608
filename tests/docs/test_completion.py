"""Completion, by pressing Tab in real shells."""

import os
import pty
import select
import shutil
import subprocess

import pytest

from bench.accuracy.harness import rankscope
from tests.docs.commands import all_commands, built_commands, flags_of, help_of

# What is typed before Tab, and the line after it.
CASES = {
    "expl": "explain",
    "--vers": "--version",
    "diff a b --jun": "diff a b --junit",
    "train --tensor": "train --tensor-model-parallel-size",
    "train --cp-comm-type a": "train --cp-comm-type a2a",
    "train --level=ev": "train --level=events",
    "record --level fu": "record --level full",
    "replay run --phase b": "replay run --phase backward",
    "check --world": "check --world-size",
    "export run --format saf": "export run --format safetensors",
    "completion z": "completion zsh",
    "explain slu": "explain slurm-4711.out",
    "diff --exact slu": "diff --exact slurm-4711.out",
    "check --config slu": "check --config slurm-4711.out",
    "record -o run -- python slu": "record -o run -- python slurm-4711.out",
}

SHELLS = {
    "bash": (["--norc", "--noprofile", "-i"], "source <(rankscope completion bash)"),
    "zsh": (["-f", "-i"], "autoload compinit; compinit -u -D; source <(rankscope completion zsh)"),
    "fish": (["--no-config", "-i"], "rankscope completion fish | source"),
}


def offered(*words):
    lines = rankscope("__complete", *words).stdout.splitlines()
    return dict(line.split("\t") for line in lines)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_values_and_files(shell, tmp_path):
    if shutil.which(shell) is None:
        pytest.skip(f"needs {shell}")
    options, loading = SHELLS[shell]
    (tmp_path / "slurm-4711.out").touch()
    keyboard, terminal = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", "--wait", shell, *options],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TERM": "xterm"},
    )

    def enter(keys):
        """Ctrl+A goes to the start of the line, and Ctrl+E to its end."""
        os.write(keyboard, f"{keys}\x05; printf 'do%s' ne\n".encode())
        screen = b""
        while b"done" not in screen:
            assert select.select([keyboard], [], [], 60)[0], screen
            screen += os.read(keyboard, 4096)

    try:
        enter(loading)
        for typed in CASES:
            enter(f"rankscope {typed}\t >> lines\x01echo ")
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    expected = [f"rankscope {line}" for line in CASES.values()]
    assert (tmp_path / "lines").read_text().splitlines() == expected


def test_every_command_and_flag_is_offered():
    assert list(offered("")) == all_commands()
    assert len(offered("train", "-")) > 60
    for command in built_commands():
        flags = offered(command, "-")
        assert set(flags) == flags_of(command), help_of(command)
        assert all(flags.values()), flags


def test_a_word_that_is_no_command_is_never_run(tmp_path):
    assert offered(f"diff; touch {tmp_path}/ran", "-") == {}
    assert not (tmp_path / "ran").exists()
