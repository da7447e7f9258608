"""Records a PyTorch job, and loads traces as NumPy arrays. docs/recording.md is the guide.

`rankscope record` needs none of this in the job. Where nothing records, `tensor`, `scope` and
`step` do nothing, so they can stay in the code.
"""

import importlib
import sys
import types
from typing import Any

from ._api import record, scope, step, tensor

__all__ = ["load", "record", "scope", "step", "tensor"]


class _Package(types.ModuleType):
    """Keeps `load` a function although a submodule has its name, and imports NumPy only for it."""

    @property
    def load(self) -> Any:
        return importlib.import_module("rankscope.load").load

    @load.setter
    def load(self, submodule: Any) -> None:
        pass


sys.modules[__name__].__class__ = _Package
