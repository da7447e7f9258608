"""Site names that are the same in every layout."""

from collections.abc import Callable, Collection, Iterator

from torch import nn

from .._torch_private import children_of

# Takes a container's site, the container, and a child's key and module; gives the child's key.
Rename = Callable[[str, nn.Module, str, nn.Module], str]
# A module, its site and its parent.
Member = tuple[nn.Module, str, nn.Module | None]


def class_names(module: nn.Module | None) -> set[str]:
    return {cls.__name__ for cls in type(module).__mro__}


def walk(root: nn.Module, rename: Rename, wrappers: Collection[str]) -> list[Member]:
    """Every module once, parents first. A wrapper adds no name."""
    seen = set()

    def visit(module: nn.Module | None, site: str, parent: nn.Module | None) -> Iterator[Member]:
        if module is None or id(module) in seen:
            return
        seen.add(id(module))
        yield module, site, parent
        classes = class_names(module)
        for key, child in children_of(module).items():
            if any(f"{kind}.{key}" in wrappers for kind in classes):
                yield from visit(child, site, module)
            else:
                name = rename(site, module, key, child)
                yield from visit(child, f"{site}.{name}" if site else name, module)

    return list(visit(root, "", None))


def is_within(site: str, ancestor: str) -> bool:
    return not ancestor or site == ancestor or site.startswith(ancestor + ".")
