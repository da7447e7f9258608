"""This rank's groups, one for each parallel dimension."""

from collections.abc import Mapping, Sequence

from .._conventions import LayoutKeys
from .._interface import Host
from ..layout import Section, Value

DIMENSIONS = ("tp", "cp", "dp", "pp", "ep")


class Grid:
    def __init__(self, host: Host, groups: Mapping[str, Sequence[int]]) -> None:
        self.rank = host.rank
        self.groups = {name: tuple(ranks) for name, ranks in groups.items() if len(ranks) > 1}
        self._host = host

    def size(self, name: str) -> int:
        return len(self.groups.get(name, ())) or 1

    def index(self, name: str) -> int:
        return self.groups[name].index(self.rank) if name in self.groups else 0

    def names(self, *wanted: str) -> str:
        """Those with more than one member, in the form that a placement takes."""
        return ",".join(name for name in wanted if name in self.groups)

    def name_of(self, ranks: Sequence[int], otherwise: str) -> str:
        """The name of the group with these members, which is declared if it is new."""
        for name, members in self.groups.items():
            if set(members) == set(ranks):
                return name
        while otherwise in self.groups:
            otherwise += "+"
        self.groups[otherwise] = tuple(ranks)
        self._host.declare_group(otherwise, ranks)
        return otherwise

    def describe(self, settings: Mapping[str, Value]) -> None:
        for name, ranks in self.groups.items():
            self._host.declare_group(name, ranks)
        sizes = {name: self.size(name) for name in DIMENSIONS}
        settings = {**sizes, LayoutKeys.SAMPLE_ORDER: LayoutKeys.LOCAL, **settings}
        self._host.describe(Section.LAYOUT, settings)
        self._host.describe(Section.COORDINATES, {name: self.index(name) for name in DIMENSIONS})


def groups_in_order(sizes: Sequence[tuple[str, int]], rank: int) -> dict[str, list[int]]:
    """A rank's groups where the first dimension varies fastest."""
    groups = {}
    stride = 1
    for name, size in sizes:
        first = rank - rank // stride % size * stride
        groups[name] = [first + i * stride for i in range(size)]
        stride *= size
    return groups
