"""Site names that are the same in every layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

# The attribute under which each kind of wrapper holds the module that it wraps.
_HIDDEN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_WRAPPERS = {
    "DistributedDataParallel",
    "DataParallel",
    "_BaseDataParallel",
    "Float16Module",
    "MegatronFSDP",
    "DeepSpeedEngine",
}

# Takes a container's site, the container, and a child's key and module; gives the child's key.
Rename = Callable[[str, Any, str, Any], str]


def class_names(module: Any) -> set[str]:
    return {cls.__name__ for cls in type(module).__mro__}


def walk(root: Any, rename: Rename) -> Iterator[tuple[Any, str, Any]]:
    """Every module once, with its site and its parent, parents first. A wrapper adds no name."""
    seen = set()

    def visit(module: Any, site: str, parent: Any) -> Iterator[tuple[Any, str, Any]]:
        if module is None or id(module) in seen:
            return
        seen.add(id(module))
        yield module, site, parent
        wraps = not class_names(module).isdisjoint(_WRAPPERS)
        for key, child in module._modules.items():
            if key in _HIDDEN or (wraps and key == "module"):
                yield from visit(child, site, module)
            else:
                name = rename(site, module, key, child)
                yield from visit(child, f"{site}.{name}" if site else name, module)

    return visit(root, "", None)


def is_within(site: str, ancestor: str) -> bool:
    return not ancestor or site == ancestor or site.startswith(ancestor + ".")
