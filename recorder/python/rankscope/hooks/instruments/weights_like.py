"""--weights-like: each step begins with the weights that another run had then."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...layout import Placed
from ...load import Tensor
from ...placements.names import class_names
from ..context import Context
from ..models import Models, Weight, all_optimizers
from ..optimizers import parameters_of
from ..values import is_readable, plain, storage_id
from .reference import Reference, indices_of

_HOW_TO_RECORD = "record all its ranks, sites and steps with --keep-weights or --level full"


def _follow(master: torch.Tensor, weight: torch.Tensor) -> None:
    """A master weight keeps its further bits wherever it still rounds to the weight."""
    weight = weight.to(master.device)
    master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight.to(master.dtype)))


class WeightsLike:
    def __init__(self, context: Context, models: Models):
        self._context = context
        self._models = models
        self._reference = Reference("--weights-like", context.settings.weights_like)
        self._step: int | None = None
        self._values: dict[tuple[str, str], Tensor] = {}
        self._taken_in: dict[Weight, int] = {}
        self._masters: dict[Weight, torch.Tensor] = {}

    def take(self) -> None:
        """Sets the weights that have not been set in this step."""
        step = self._context.step
        if not (due := [w for w in self._models.weights if self._taken_in.get(w) != step]):
            return
        self._reshard()
        if self._step != step:
            self._check_all_were_taken()
            self._step, self._values = step, self._read(step)
        self._find_masters([w for w in due if w in self._masters or w not in self._taken_in])
        for weight in due:
            if (parameter := weight.current()) is not None:
                self._take(weight, parameter)
                self._taken_in[weight] = step

    def _read(self, step: int) -> dict[tuple[str, str], Tensor]:
        found = {(one.site, one.name): one for one in self._reference.read(step, "none")}
        if not found:
            self._reference.refuse(f"holds no weights of step {step}; {_HOW_TO_RECORD}")
        return found

    def _reshard(self) -> None:
        """After a pass without a backward pass, FSDP2 may still hold gathered copies."""
        for root in self._models.roots:
            for module in root.modules():
                if "FSDPModule" in class_names(module):
                    module.reshard()

    def _find_masters(self, weights: Sequence[Weight]) -> None:
        """Hand-written master weights are an optimizer's tensors that round to the model's.

        They are paired anew in each step, since biases and norms all begin alike.
        """
        if not weights:
            return
        # A distributed optimizer holds views of the weights themselves.
        known = [p for weight in self._models.weights if (p := weight.current()) is not None]
        known += [self._masters[weight] for weight in self._masters.keys() - set(weights)]
        storages = {storage_id(plain(tensor)) for tensor in known}
        held = {id(p): p for one in all_optimizers() for p in parameters_of(one)}
        copies = [copy for copy in map(plain, held.values()) if storage_id(copy) not in storages]
        for weight in weights:
            parameter = weight.current()
            if parameter is None or id(parameter) in held or not parameter.requires_grad:
                continue
            if self._context.layouts.of_parameter(parameter).master(parameter) is not None:
                continue
            own = plain(parameter)
            for index, copy in enumerate(copies):
                if copy.shape == own.shape and torch.equal(copy.to(own), own):
                    self._masters[weight] = copies.pop(index)
                    break

    def _take(self, weight: Weight, parameter: Any) -> None:
        name = f"{weight.site.decode()}.{weight.name}"
        whole = self._values.get((weight.site.decode(), weight.name))
        if whole is None and not parameter.requires_grad and weight in self._taken_in:
            return  # A frozen weight is recorded once.
        if whole is None or whole.missing is not None:
            self._reference.refuse(
                f"lacks {'' if whole is None else 'some values of '}{name} at step {self._step}. "
                f"It must be a run of the same model; {_HOW_TO_RECORD}"
            )
        if whole.rank is not None:
            self._reference.refuse(f"does not say how its pieces of {name} fit together")
        layout = self._context.layouts.of_parameter(parameter)
        for piece in layout.parameter(parameter):
            self._set(name, piece, whole.values)
        if (kept := layout.master(parameter)) is not None:
            _follow(*kept)
        elif weight in self._masters:
            _follow(self._masters[weight], plain(parameter))

    def _set(self, name: str, piece: Placed, whole: Any) -> None:
        tensor = piece.tensor
        if piece.placement.unknown or not is_readable(tensor):
            self._reference.refuse(
                f"cannot set {name}: it is unknown which part of it this rank holds. "
                "Describe hand-written parallel code with --rules"
            )
        axes = list(zip(piece.placement.axes, tensor.shape, strict=True))
        shape = tuple(axis.extent or size for axis, size in axes)
        if shape != whole.shape:
            self._reference.refuse(f"has {name} of shape {whole.shape}, but this run has {shape}")
        own = whole[np.ix_(*(indices_of(axis, size) for axis, size in axes))]
        tensor.copy_(torch.from_numpy(np.array(own)))

    def check_pass(self, saw_forward: bool) -> None:
        if not saw_forward:
            self._reference.refuse(
                f"cannot set the weights of step {self._context.step}: its forward pass was not "
                "seen to begin. Compile no more than the model, and train in training mode"
            )

    def _check_all_were_taken(self) -> None:
        """Only one process surely holds the whole model, and all of it is known after a step."""
        own = {(weight.site.decode(), weight.name) for weight in self._taken_in}
        if self._context.world_size == 1 and (others := self._values.keys() - own):
            self._reference.refuse(f"has {'.'.join(min(others))}, which this run lacks")

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """An update of a copy that was not set would undo the taking, or drift by itself."""
        parameters = [p for weight in self._taken_in if (p := weight.current()) is not None]
        masters = (self._context.layouts.of_parameter(p).master(p) for p in parameters)
        tensors = [*parameters, *self._masters.values(), *(pair[0] for pair in masters if pair)]
        known = {storage_id(plain(tensor)) for tensor in tensors}
        for tensor in parameters_of(optimizer):
            if (
                tensor.grad is not None
                and tensor.numel()
                and storage_id(plain(tensor)) not in known
            ):
                self._reference.refuse(
                    f"cannot set a tensor of shape {tuple(tensor.shape)} that "
                    f"{type(optimizer).__name__} updates: it is no module's parameter, and no "
                    "master copy of one"
                )
