"""What the programs' help says, for the tests of help, completion, docs and compatibility."""

import functools
import re
import shutil

from bench.accuracy.harness import rankscope

SIBLINGS = ("train", "record", "view", "replay", "selftest")
FLAG = r"(?<![\w-])--[a-z][\w-]*"


@functools.cache
def help_of(*command):
    result = rankscope(*command, "--help")
    assert result.returncode == 0, result.stderr
    return result.stdout


def all_commands():
    return re.findall(r"^  ([a-z]+)  ", re.split("(?i)subcommands:", help_of())[1], re.M)


def is_built(command):
    """The viewer needs Dear ImGui, and the self-test the CUDA Toolkit."""
    return command not in SIBLINGS or shutil.which(f"rankscope-{command}") is not None


def built_commands():
    return [command for command in all_commands() if is_built(command)]


def flags_of(command):
    """Those that begin a row of the help, and not those that its prose mentions."""
    rows = re.findall(r"^ {2,20}(-[\w-]+(?:, *-[\w-]+)*)", help_of(command), re.M)
    return set(re.findall(r"-[\w-]+", " ".join(rows)))
