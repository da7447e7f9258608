"""A rules file, which describes hand-written parallel code, and the layout that follows it."""

import codecs
import math
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from .._abi import sites_match
from .._interface import Framework, Host, Model, Wrapping
from .._torch_private import children_of, own_parameters
from ..layout import Axis, AxisRole, ModuleCall, Placed, Placement
from ..placements.activations import Split, is_output
from ..placements.axes import local_piece, split_blocks, split_sequence
from ..placements.batch import Batch
from ..placements.dtensor import local_of
from ..placements.grid import groups_in_order
from ..placements.names import is_within
from .pytorch import Cuts, TorchLayout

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
        return next((r for r in reversed(self.sites) if sites_match(r.pattern, site)), None)

    def check_sites(self, sites: list[str]) -> None:
        for rule in self.sites:
            if any(sites_match(rule.pattern, site) for site in sites):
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
    try:
        sites_match(first, "")
    except ValueError as error:
        raise RulesError(f"{where}: {error}") from None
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


class RulesLayout(TorchLayout):
    precedence = 1

    @staticmethod
    def fits(host: Host, root: nn.Module) -> bool:
        return bool(host.settings.rules)

    def __init__(self, host: Host, root: nn.Module) -> None:
        super().__init__(host, root)
        self._rules = load(host.settings.rules)
        # Containers of a pipeline's layers, whose inputs and outputs differ from stage to stage.
        self._around_stages: set[int] = set()

    def add_model(self, root: nn.Module) -> Model:
        first = not self._source
        sites, named = super().add_model(root)
        if self._placer.grid.size("pp") > 1:
            for _, site in sites:
                if (rule := self._rules.match(site)) and rule.kind == "layers":
                    self._around_stages.update(id(m) for m, up in sites if is_within(site, up))
        elif first:
            self._rules.check_sites([site for _, site in sites])
        return sites, named

    def _find_groups(self, wrapping: Wrapping) -> tuple[str, dict[str, list[int]]]:
        return "rules", groups_in_order(self._rules.sizes(self._host.world_size), self._host.rank)

    def _rename(self, site: str, container: nn.Module, key: str, child: nn.Module) -> str:
        rule = self._rules.match(site)
        if rule is None or rule.kind != "layers" or not rule.flag or not key.isdigit():
            return key
        return str(int(key) + self._placer.grid.index("pp") * len(children_of(container)))

    def _find_split(self, module: nn.Module, site: str, wrapping: Wrapping) -> Cuts:
        rule, weight = self._rules.match(site), own_parameters(module).get("weight")
        if rule is None or rule.kind == "layers" or id(weight) in wrapping.tensor_dimension:
            return super()._find_split(module, site, wrapping)
        if weight is None or weight.ndim != 2:
            raise RulesError(f"{rule.where}: {site} has no matrix named `weight` of its own")
        transposed = self._is_transposed(module)
        cut = 0 if rule.kind == "vocabulary" else int((rule.kind == "column") == transposed)
        unit, rest = divmod(weight.shape[cut], sum(rule.blocks))
        if rest != 0:
            raise RulesError(
                f"{rule.where}: the {weight.shape[cut]} local features of {site} do not divide "
                f"into blocks of {':'.join(map(str, rule.blocks))}"
            )
        axis = split_blocks([unit * block for block in rule.blocks], *self._placer.scatter)
        self._placer.splits[id(module)] = Split(rule.kind, axis, partial=rule.flag)
        return {"weight": {cut: axis}, "bias": {0: axis} if rule.kind == "column" else {}}

    def _positions(self, length: int) -> Axis:
        count, rules = self._placer.grid.size("cp"), self._rules
        if count == 1:
            return super()._positions(length)
        whole = length if rules.split_in_model else length * count
        ranges = split_sequence(rules.sequence, 0, whole, count, self._placer.grid.index("cp"))
        if ranges is None:
            raise RulesError(
                f"{rules.ranks_line}: a sequence of {whole} tokens cannot be cut "
                f"{rules.sequence} for {count} ranks"
            )
        return Axis(AxisRole.POSITION, whole, ranges)

    def activation(self, call: ModuleCall, name: str, tensor: Tensor) -> Placed | None:
        if id(call.module) in self._around_stages:
            grid = self._placer.grid
            edge = grid.size("pp") - 1 if is_output(name) else 0
            if grid.index("pp") != edge and (is_output(name) or tensor.is_floating_point()):
                return None
        return super().activation(call, name, tensor)

    def _place_whole_sequence(self, batch: Batch, tensor: Tensor) -> Placed:
        """Before the model splits the sequence, every rank of the CP group holds all of it."""
        extent = batch.positions.extent if batch.positions else 0
        whole = Axis(AxisRole.POSITION, extent, ((0, extent),))
        form = batch._replace(positions=whole, length=extent).form(tensor.shape, False)
        if form is None or tensor.ndim > 3 or not self._rules.split_in_model:
            return local_piece(tensor)
        groups = self._placer.grid.names("tp", "cp")
        return self._placer.piece(tensor, form).with_placement(replicated_over=groups)

    def activation_gradient(
        self, call: ModuleCall, name: str, forward: Placement, gradient: Tensor
    ) -> Placed:
        split = self._placer.splits.get(id(call.module))
        # Whether these are reduced yet depends on where the program does that.
        enters_column = split and split.kind == "column" and not is_output(name)
        if enters_column or "cp" in forward.replicated_over.split(","):
            return local_piece(local_of(gradient))
        return super().activation_gradient(call, name, forward, gradient)


FRAMEWORK = Framework(layouts=(RulesLayout,))
