"""One module for each framework. `_interface.Framework` says what it defines."""

import functools
import importlib
import pkgutil
from typing import Any

from .._interface import Framework


def _join(first: Any, second: Any) -> Any:
    return first | second if isinstance(first, dict) else first + second


@functools.cache
def all_frameworks() -> Framework:
    """What all the modules of this folder declare, as one."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    each = [importlib.import_module(name).FRAMEWORK for name in names]
    return Framework(*(functools.reduce(_join, fields) for fields in zip(*each, strict=True)))
