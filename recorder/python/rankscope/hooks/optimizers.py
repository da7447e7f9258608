"""What optimizers hold for each weight: its settings, its state and the tensor that they update."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._conventions import MetricNames, ScopeKeys, TensorNames
from .._writer import attributes_of
from ..layout import Phase, Placed, Value
from ..placements.axes import unknown_piece
from .context import Context
from .devices import on_host
from .models import Weight, all_optimizers
from .values import is_readable, plain

# They choose a kernel or serve a scheduler, and do not decide this update.
_NO_SETTINGS = frozenset(
    ("foreach", "fused", "capturable", "differentiable", "initial_lr", "max_lr", "min_lr", "step")
)
# Replicas agree in these. Other state may be a rank's own, as an error feedback is.
_SHARED_STATE = (TensorNames.FIRST_MOMENT, TensorNames.SECOND_MOMENT, TensorNames.MOMENTUM_BUFFER)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _number(value: Any) -> int | float | None:
    """None also for a number that only a device knows."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 and on_host(value) else None
    if isinstance(value, int):
        return int(value)
    return float(value) if isinstance(value, float) else None


def _settings_of(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> dict[str, Value]:
    given = {key: value for key, value in group.items() if key not in _NO_SETTINGS}
    if isinstance(betas := given.get("betas"), tuple | list):
        given.update(zip((ScopeKeys.BETA1, ScopeKeys.BETA2), betas, strict=False))
    given[ScopeKeys.EPSILON] = given.pop("eps", None)
    numbers = {str(key): n for key, value in given.items() if (n := _number(value)) is not None}
    return {ScopeKeys.OPTIMIZER: type(optimizer).__name__, **numbers}


class Held(NamedTuple):
    tensor: torch.Tensor  # The weight, or its master.
    optimizer: torch.optim.Optimizer
    settings: dict[str, Value]


class Optimizers:
    def __init__(self, context: Context):
        self._context = context
        self._held: dict[Weight, Held] = {}  # Until the weight's update is recorded.
        self._attributes: dict[Any, Any] = {}
        self._has_rate = False
        self._seen_any = False

    def _updated_for(self, parameter: torch.Tensor) -> torch.Tensor:
        master = self._context.layouts.of_parameter(parameter).master(parameter)
        return parameter if master is None else master[0]

    def hold(
        self, optimizer: torch.optim.Optimizer, weights: Iterable[tuple[Weight, Any]]
    ) -> list[tuple[Weight, Any, Any]]:
        """It is about to step. Returns its weights, each with its parameter and its gradient."""
        self._seen_any = True
        self._record_rate(optimizer)
        settings_by_id: dict[int, dict[str, Value]] = {}
        for group in optimizer.param_groups:
            settings = _settings_of(optimizer, group)
            settings_by_id.update(dict.fromkeys(map(id, group["params"]), settings))
        found = []
        for weight, parameter in weights:
            tensor = parameter if id(parameter) in settings_by_id else self._updated_for(parameter)
            if id(tensor) in settings_by_id:
                self._held[weight] = Held(tensor, optimizer, settings_by_id[id(tensor)])
                weight.is_left_out = False
                found.append((weight, parameter, tensor.grad))
        return found

    def _record_rate(self, optimizer: torch.optim.Optimizer) -> None:
        context = self._context
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        if self._has_rate or rate is None:
            return
        self._has_rate = True
        if isinstance(rate, torch.Tensor):
            context.read_metric(MetricNames.LR, rate)
        elif (number := _number(rate)) is not None:
            context.writer.metric(context.at(Phase.NONE), MetricNames.LR, number)

    def find_left_out(self, weights: list[tuple[Weight, Any]]) -> None:
        """Searches the heap, so once for each weight. An optimizer of copies may serve any."""
        unknown = [w for w, p in weights if w.is_left_out is None and p.requires_grad]
        if not unknown or not self._seen_any:
            return
        # Wrappers and half-built optimizers have no groups of their own.
        optimizers = [one for one in all_optimizers() if vars(one).get("param_groups")]
        held = {id(tensor) for one in optimizers for tensor in parameters_of(one)}
        ids = {w: {id(p), id(self._updated_for(p))} for w, p in weights}
        has_copies = not held <= set().union(*ids.values())
        for weight in unknown:
            weight.is_left_out = not has_copies and held.isdisjoint(ids[weight])

    def attributes(self, weight: Weight) -> Any:
        """For the operation that has updated it."""
        facts: dict[str, Value] = {}
        if (held := self._held.get(weight)) is not None:
            state = held.optimizer.state.get(held.tensor, {})
            count = _number(state.get("step")) if isinstance(state, Mapping) else None
            facts = held.settings | ({} if count is None else {ScopeKeys.UPDATE_NUMBER: int(count)})
        elif weight.is_left_out:
            facts[ScopeKeys.OPTIMIZER] = ScopeKeys.NO_OPTIMIZER
        if weight.other_names:
            facts[ScopeKeys.TIED] = ",".join(sorted(weight.other_names))
        key = tuple(facts.items())
        if key not in self._attributes:
            self._attributes[key] = attributes_of(facts)
        return self._attributes[key]

    def take_state(self, weight: Weight, parameter: torch.Tensor) -> Iterator[tuple[str, Placed]]:
        if (held := self._held.pop(weight, None)) is None:
            return
        layout = self._context.layouts.of_parameter(parameter)
        if held.tensor is not parameter:
            yield TensorNames.MASTER, layout.beside(parameter, held.tensor)
        state = held.optimizer.state.get(held.tensor, {})
        for kind, tensor in state.items() if isinstance(state, Mapping) else ():
            if not isinstance(tensor, torch.Tensor) or kind == "step":
                continue
            if not (tensor.is_floating_point() and is_readable(plain(tensor))):
                continue
            shared = kind in _SHARED_STATE
            piece = layout.beside(parameter, tensor) if shared else unknown_piece(plain(tensor))
            yield str(kind).replace(".", "_"), piece

    def end_step(self) -> None:
        self._held.clear()
        self._attributes.clear()
        self._has_rate = False
