"""Hands each model to the layout that understands it."""

from torch import Tensor, nn

from .._interface import Host, Layout


class Layouts:
    def __init__(self, host: Host):
        self._host = host
        self._kinds = sorted(host.frameworks.layouts, key=lambda kind: -kind.precedence)
        self._of_modules: dict[int, Layout] = {}
        self._made: list[Layout] = []  # By precedence.

    def _fitting(self, root: nn.Module | None) -> Layout:
        kind = next(kind for kind in self._kinds if kind.fits(self._host, root))
        layout = next((made for made in self._made if type(made) is kind), None)
        if layout is None:
            layout = kind(self._host, root)
            self._made = sorted([*self._made, layout], key=lambda made: -made.precedence)
        return layout

    def choose(self, root: nn.Module) -> Layout:
        layout = self._fitting(root)
        self._of_modules.update(dict.fromkeys(map(id, root.modules()), layout))
        return layout

    def of_module(self, module: nn.Module | None) -> Layout:
        """What belongs to no model, such as a loss, works on the tensors of the foremost layout."""
        layout = self._of_modules.get(id(module))
        return layout or (self._made[0] if self._made else self._fitting(None))

    def of_parameter(self, parameter: Tensor) -> Layout:
        for layout in self._made:
            if layout.holds(parameter):
                return layout
        return self._fitting(None)

    def end_step(self) -> None:
        for layout in self._made:
            layout.end_step()
