"""Says where each recorded tensor lies in the whole, in any layout. See docs/placements.md."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rankscope.layout import Call, Host, Layout, Piece, Placement
from rankscope.placements import megatron, rules
from rankscope.placements.pytorch import TorchLayout


class _Layouts:
    """Hands each model to the layout that understands it."""

    def __init__(self, host: Host, given: rules.Rules | None) -> None:
        self._host = host
        self._rules = given
        self._megatron: megatron.MegatronLayout | None = None
        self._torch: TorchLayout | None = None
        self._torch_modules: set[int] = set()

    def _torch_layout(self) -> TorchLayout:
        if self._torch is None:
            beside_megatron = megatron.parallel_state() is not None and self._rules is None
            self._torch = TorchLayout(self._host, self._rules, silent=beside_megatron)
        return self._torch

    def _of_module(self, module: Any) -> megatron.MegatronLayout | TorchLayout:
        """What belongs to no model, such as a loss, is taken to work on Megatron's tensors."""
        if self._megatron is not None and id(module) not in self._torch_modules:
            return self._megatron
        return self._torch_layout()

    def _of_parameter(self, parameter: Any) -> megatron.MegatronLayout | TorchLayout:
        if self._megatron is not None and self._megatron.holds(parameter):
            return self._megatron
        return self._torch_layout()

    def add_model(self, root: Any) -> Iterable[tuple[Any, str]]:
        config = megatron.config_of(root) if megatron.parallel_state() else None
        if config is None:
            self._torch_modules.update(map(id, root.modules()))
            return self._torch_layout().add_model(root)
        if self._megatron is None:
            self._megatron = megatron.MegatronLayout(self._host, config)
        self._torch_modules.difference_update(map(id, root.modules()))
        return self._megatron.add_model(root)

    def continues_model(self, root: Any) -> bool:
        return self._megatron is not None and self._megatron.continues_model(root)

    def inside_step(self) -> bool:
        return self._megatron is not None and self._megatron.inside_step()

    def parameters(self, root: Any) -> Iterable[tuple[Any, str, str]]:
        return self._of_module(root).parameters(root)

    def begin_microbatch(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._of_module(call.module).begin_microbatch(call, args, kwargs)

    def activation(self, call: Call, name: str, tensor: Any) -> Piece | None:
        return self._of_module(call.module).activation(call, name, tensor)

    def activation_gradient(
        self, call: Call, name: str, forward: Placement, gradient: Any
    ) -> Piece | None:
        return self._of_module(call.module).activation_gradient(call, name, forward, gradient)

    def parameter(self, parameter: Any) -> Piece | list[Piece] | None:
        return self._of_parameter(parameter).parameter(parameter)

    def gradient(self, parameter: Any, gradient: Any | None) -> Piece | list[Piece] | None:
        return self._of_parameter(parameter).gradient(parameter, gradient)

    def group_name(self, group: Any) -> str | None:
        """Members must agree, also before some of them have called a model."""
        description = getattr(group, "group_desc", None)
        return next((name for name, known in megatron.GROUPS.items() if known == description), None)

    def vocabulary(self, module: Any) -> int | None:
        return self._of_module(module).vocabulary(module)

    def end_step(self) -> None:
        for layout in (self._megatron, self._torch):
            if layout is not None:
                layout.end_step()


def create(host: Host, rules_path: str | None) -> Layout:
    return _Layouts(host, rules.load(rules_path) if rules_path else None)
