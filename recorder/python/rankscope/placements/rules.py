"""Reads a rules file, which describes hand-written parallel code. See docs/placements.md.

Nothing here imports PyTorch, so that `rankscope record` can check the file before the job starts.
"""

from __future__ import annotations

import codecs
import math
import re
import sys
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 1 << 20

_FORMS = {
    "ranks": "ranks tp=2 cp=2 dp=*",
    "sequence": "sequence zigzag|contiguous|striped [in-model]",
    "layers": "layers SITE [local]",
    "column": "column SITE [2:1:1]",
    "row": "row SITE [partial]",
    "vocabulary": "vocabulary SITE [partial]",
}


class RulesError(ValueError):
    """The file is malformed, or does not fit the job."""


class SiteRule(NamedTuple):
    kind: str
    pattern: str
    where: str
    blocks: tuple[int, ...] = (1,)
    # `partial`, or for layers `local`.
    flag: bool = False


@dataclass
class Rules:
    # The dimension that varies fastest comes first. None takes the ranks that are left.
    ranks: list[tuple[str, int | None]] = field(default_factory=list)
    ranks_line: str = ""
    sequence: str = ""
    split_in_model: bool = False
    sites: list[SiteRule] = field(default_factory=list)

    def sizes(self, world_size: int) -> list[tuple[str, int]]:
        """One process has every size 1, so that the reference run can share the file."""
        if world_size == 1:
            return []
        given = math.prod(size or 1 for _, size in self.ranks)
        is_open = any(size is None for _, size in self.ranks)
        if world_size % given != 0 or not (is_open or given == world_size):
            hint = "" if world_size % given != 0 else "; add dp=* if the rest is data parallel"
            raise RulesError(
                f"{self.ranks_line}: the sizes multiply to {given}, "
                f"but the job has {world_size} ranks{hint}"
            )
        return [(name, size or world_size // given) for name, size in self.ranks]

    def match(self, site: str) -> SiteRule | None:
        """The last line that matches holds."""
        return next((r for r in reversed(self.sites) if fnmatchcase(site, r.pattern)), None)

    def check_sites(self, sites: list[str]) -> None:
        for rule in self.sites:
            if any(fnmatchcase(site, rule.pattern) for site in sites):
                continue
            families = sorted({re.sub(r"(?<![^.])\d+(?![^.])", "*", site) for site in sites})
            raise RulesError(
                f"{rule.where}: no module of the model is named {rule.pattern!r}"
                + _suggestion(rule.pattern, families)
            )


def _suggestion(word: str, choices: list[str]) -> str:
    close = get_close_matches(word, choices, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _read(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise RulesError(f"cannot read the rules file {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise RulesError(f"{path} is over 1 MiB, so it is no rules file")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments have a reason to hold other than ASCII.
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _number(text: str) -> int:
    """0 unless it is a plain number of a sensible size."""
    return int(text) if re.fullmatch(r"[0-9]{1,7}", text) else 0


def _parse_ranks(words: list[str], where: str) -> list[tuple[str, int | None]]:
    sizes: dict[str, int | None] = {}
    for word in words:
        name, _, size = word.partition("=")
        if name not in ("tp", "cp", "dp", "pp"):
            raise RulesError(f"{where}: {name!r} is not one of tp, cp, dp and pp")
        if name in sizes:
            raise RulesError(f"{where}: {name} is given twice")
        if size != "*" and _number(size) == 0:
            raise RulesError(f"{where}: {name} needs a positive size or *, as in {name}=2")
        sizes[name] = _number(size) or None
    if list(sizes.values()).count(None) > 1:
        raise RulesError(f"{where}: only one size can be *")
    return list(sizes.items())


def _parse_line(rules: Rules, keyword: str, words: list[str], where: str) -> None:
    if keyword not in _FORMS:
        raise RulesError(
            f"{where}: unknown rule {keyword[:40]!r}"
            + (_suggestion(keyword, list(_FORMS)) or f"; the rules are {', '.join(_FORMS)}")
        )
    malformed = RulesError(f"{where}: expected `{_FORMS[keyword]}`")
    if not words:
        raise malformed
    if {"ranks": rules.ranks_line, "sequence": rules.sequence}.get(keyword):
        raise RulesError(f"{where}: there is a `{keyword}` line already")
    first, *options = words
    if keyword == "ranks":
        rules.ranks, rules.ranks_line = _parse_ranks(words, where), where
    elif keyword == "sequence":
        if first not in ("zigzag", "contiguous", "striped") or options not in ([], ["in-model"]):
            raise malformed
        rules.sequence, rules.split_in_model = first, bool(options)
    elif keyword == "column":
        blocks = tuple(_number(part) for part in (options or ["1"])[0].split(":"))
        if len(options) > 1 or 0 in blocks:
            raise malformed
        rules.sites.append(SiteRule(keyword, first, where, blocks))
    elif options in ([], ["local" if keyword == "layers" else "partial"]):
        rules.sites.append(SiteRule(keyword, first, where, flag=bool(options)))
    else:
        raise malformed


def load(path: str) -> Rules:
    """Raises RulesError, with the file and line, for anything that it does not understand."""
    rules = Rules()
    for number, line in enumerate(_read(path).splitlines(), 1):
        if words := line.partition("#")[0].split():
            _parse_line(rules, words[0], words[1:], f"{path}:{number}")
    if not rules.ranks:
        raise RulesError(f"{path} needs a line such as `{_FORMS['ranks']}`")
    listed = dict(rules.ranks)
    kinds = {rule.kind for rule in rules.sites}
    for name, described, line in (
        ("cp", bool(rules.sequence), "sequence"),
        ("pp", "layers" in kinds, "layers"),
    ):
        if listed.get(name, 1) != 1 and not described:
            raise RulesError(f"{rules.ranks_line}: {name} needs a line `{_FORMS[line]}`")
        if described and name not in listed:
            raise RulesError(f"{rules.ranks_line}: a `{line}` line needs {name} among the ranks")
    if kinds - {"layers"} and "tp" not in listed:
        raise RulesError(f"{rules.ranks_line}: split weights need tp among the ranks")
    return rules


if __name__ == "__main__":
    try:
        load(sys.argv[1])
    except RulesError as complaint:
        print(f"rankscope: {complaint}", file=sys.stderr)
        sys.exit(2)
