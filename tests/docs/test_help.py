"""Every program tells its version, and every command's help has examples."""

import re
import shutil
import subprocess
from pathlib import Path

from tests.docs.commands import built_commands, help_of

ROOT = Path(__file__).resolve().parents[2]


def test_every_program_tells_the_projects_version():
    version = re.search(r"rankscope VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    programs = list(Path(shutil.which("rankscope")).parent.glob("rankscope*"))
    assert len(programs) >= 4
    answers = {
        program.name: subprocess.run(
            [program, "--version"], capture_output=True, text=True, check=False
        ).stdout
        for program in programs
    }
    pattern = rf"rankscope\S* {re.escape(version)}\n"
    assert {name: text for name, text in answers.items() if not re.fullmatch(pattern, text)} == {}


def test_every_command_has_examples():
    def has_examples(command):
        examples = help_of(command).partition("Examples:")[2]
        return re.search(rf"^ *rankscope {command}\b", examples, re.M)

    assert {"info", "train", "check", "completion"} <= set(built_commands())
    assert [command for command in built_commands() if not has_examples(command)] == []
    assert "Examples:" in help_of()
