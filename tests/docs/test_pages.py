"""The manual stays true: its links lead somewhere, its flags exist, and its sessions are real."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.docs.commands import FLAG, all_commands, built_commands, flags_of, help_of

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    broken = []
    for page in PAGES:
        for link in links(page):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(README)}
    assert set(PAGES) - listed - {README} == set()


def test_the_manual_stays_short():
    """Words are counted as `wc -w docs/*.md` counts them."""
    assert len(MANUAL) <= 15
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 24_000


def test_pages_that_the_sources_name_exist():
    missing = []
    for folder in ("formats", "kernels", "recorder", "runtime", "viewer", "cmake", "bench"):
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and path.suffix != ".pyc":
                names = re.findall(r"\bdocs/[\w-]+\.md", path.read_text(errors="replace"))
                missing += [f"{path}: {name}" for name in names if not (ROOT / name).exists()]
    assert missing == []


def test_the_page_of_commands_lists_them_all():
    first_section = (ROOT / "docs/commands.md").read_text().partition("\n## ")[0]
    rows = re.findall(r"^\| `([a-z]+)[ `]", first_section, re.M)
    assert set(rows) - {"rankscope"} == set(all_commands())


def invocations(text):
    """Each `rankscope COMMAND`, with its words up to another program's."""
    joined = text.replace("\\\n", " ")
    return re.findall(
        r"(?<![\w/-])(?<!build )rankscope ([a-z]+)((?:(?! -- | \| | #)[^\n`])*)", joined
    )


def test_every_command_and_flag_that_is_shown_exists():
    texts = {f"{command} --help": help_of(command) for command in built_commands()}
    for page in PAGES:
        blocks = [body for kind, body in BLOCK.findall(page.read_text()) if kind != "cmake"]
        texts[page.name] = "\n".join([*blocks, *re.findall(r"`([^`]*)`", prose(page))])
    wrong, seen = [], 0
    for name, text in texts.items():
        for command, words in invocations(text):
            if command not in all_commands():
                wrong.append(f"{name}: {command}")
            # `check` takes any framework's flags.
            elif command in built_commands() and command != "check":
                flags = set(re.findall(FLAG, words))
                seen += len(flags)
                wrong += [f"{name}: {command} {flag}" for flag in flags - flags_of(command)]
    assert wrong == []
    assert seen > 80


def sessions(page):
    """A `console` block's commands, each with the lines shown below it."""
    blocks = [body for kind, body in BLOCK.findall(page.read_text()) if kind == "console"]
    for entry in re.split(r"^\$ ", "".join(blocks).replace("\\\n", ""), flags=re.M)[1:]:
        command, *shown = entry.splitlines()
        yield command, shown


@pytest.mark.parametrize("page", [p for p in PAGES if any(sessions(p))], ids=lambda p: p.name)
def test_a_session_prints_what_it_shows(page, tmp_path):
    """Three dots stand for any text, and lines may be left out."""
    for command, shown in sessions(page):
        result = subprocess.run(
            ["bash", "-c", command],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
            check=False,
        )
        assert shown or result.returncode == 0, f"{command}\n{result.stdout}"
        rest = " ".join(result.stdout.split())
        for part in (part for line in shown for part in line.split("...")):
            words = " ".join(part.split())
            assert words in rest, f"{command}\n{result.stdout}"
            rest = rest[rest.index(words) + len(words) :]
