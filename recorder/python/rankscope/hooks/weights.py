"""Parameters before the first step and after each, and their gradients after reduction."""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch

from .._abi import TENSOR_KEEP_VALUES, Where
from .._conventions import MetricNames, TensorNames
from .._torch_private import version_of
from ..layout import OperationClass, Phase, Placed, Reduction, Role
from ..placements.dtensor import is_dtensor
from .context import Context
from .devices import on_host
from .models import Models, Weight
from .optimizers import Optimizers
from .references import reference_to
from .values import is_readable, plain, unplaced

# PyTorch's CPU norm adds in sequence, and beyond this rounds by more than the check allows.
_LONGEST_EXACT_NORM = 1 << 20
_PROBES = 4
_PROBE_BYTES = 4096


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(version_of(tensor))


def _first_bytes(tensor: torch.Tensor) -> bytes:
    local = plain(tensor)
    if not (on_host(local) and is_readable(local) and local.is_contiguous() and local.numel()):
        return b""
    return ctypes.string_at(local.data_ptr(), min(local.nbytes, _PROBE_BYTES))


class Weights:
    def __init__(self, context: Context, models: Models):
        self._context = context
        self._models = models
        self._probes: list[tuple[Any, int, bytes]] = []
        self._held: list[Any] = []
        self._norms: list[int] = []
        self._optimizers = Optimizers(context)

    def _existing(self, among: Iterable[Any] | None = None) -> list[tuple[Weight, Any]]:
        """Those among the given parameters; all, if an optimizer holds copies of its own."""
        pairs = [(weight, weight.current()) for weight in self._models.weights]
        pairs = [(w, p) for w, p in pairs if p is not None and not torch.nn.parameter.is_lazy(p)]
        chosen = {id(parameter) for parameter in among or ()}
        return [(w, p) for w, p in pairs if id(p) in chosen] or pairs

    def _record_weight(
        self, at: Where, weight: Weight, parameter: torch.Tensor, flags: int = 0
    ) -> None:
        context = self._context
        pieces = context.layouts.of_parameter(parameter).parameter(parameter)
        ids = [
            context.record(at, weight.name, piece, Role.PARAMETER, flags=flags) for piece in pieces
        ]
        weight.id, weight.recorded_in = max(ids, default=0), context.step
        weight.recorded, weight.version = reference_to(parameter), _version(parameter)

    def record_initial(self, numbered: bool) -> None:
        """Whatever the step before has not recorded. Frozen weights are recorded once.

        A run that takes another's weights, and one that can give them, record them in each step.
        So does one with `numbered` steps, since a run that resumes at any of them records its own.
        """
        context, settings = self._context, self._context.settings
        gives = bool(settings.keep_weights) or settings.level == "full"
        flags = TENSOR_KEEP_VALUES * gives
        with context.in_one_batch():
            for weight, parameter in self._existing():
                frozen = weight.id != 0 and not parameter.requires_grad
                at = context.at(Phase.NONE, weight.site)
                if frozen or weight.recorded_in >= context.step:
                    continue
                if not context.writer.wants_tensors(at):
                    continue
                if weight.recorded_in < context.step - 1 or settings.weights_like:
                    self._record_weight(at, weight, parameter, flags)
                elif gives or numbered:
                    self._record_carried(at, weight, parameter, flags)

    def _record_carried(self, at: Where, weight: Weight, parameter: Any, flags: int) -> None:
        writer = self._context.writer
        # After an evaluation, FSDP2 may leave a gathered copy in the place of its shard.
        if is_dtensor(last := weight.recorded()) and type(parameter) is not type(last):
            parameter = last
        at.scope = writer.begin_operation(at, b"carry", weight.operation_class, [weight.id])
        self._record_weight(at, weight, parameter, flags)
        writer.end(at, at.scope)

    def record_reduced(self, among: Iterable[Any] | None = None, scaled: bool = False) -> None:
        context = self._context
        with context.in_one_batch():
            for weight, parameter in self._existing(among):
                at = context.at(Phase.BACKWARD, weight.site)
                if weight.gradient is not None or not parameter.requires_grad:
                    continue
                if self._is_its_only_term(weight, parameter):
                    weight.gradient = weight.terms[0]
                elif context.writer.wants_tensors(at) and (
                    pieces := context.layouts.of_parameter(parameter).gradient(parameter, None)
                ):
                    at.scope = context.writer.begin_operation(
                        at, b"reduction", weight.operation_class, weight.terms[-64:]
                    )
                    name, role = f"{weight.name}.grad", Role.PARAMETER_GRADIENT
                    ids = [
                        context.record(
                            at, name, piece, role, reduction=Reduction.AFTER, loss_scaled=scaled
                        )
                        for piece in pieces
                    ]
                    weight.gradient = ids[0]
                    context.writer.end(at, at.scope)

    def _is_its_only_term(self, weight: Weight, parameter: torch.Tensor) -> bool:
        gradient = parameter.grad
        return (
            self._context.world_size == 1
            and len(weight.terms) == 1
            and type(gradient) is torch.Tensor
            and is_readable(gradient)
            and weight.only_term == (gradient.data_ptr(), version_of(gradient))
        )

    def record_received(self, optimizer: torch.optim.Optimizer, scaled: bool) -> None:
        """The gradients after whatever unscaled and clipped them."""
        context = self._context
        held = self._optimizers.hold(optimizer, self._existing())
        with context.in_one_batch():
            for weight, parameter, gradient in held:
                at = context.at(Phase.OPTIMIZER, weight.site)
                if weight.received or gradient is None or not is_readable(plain(gradient)):
                    continue
                if not context.writer.wants_tensors(at):
                    continue
                inputs = [*self._gradients_of(weight), *self._norms]
                at.scope = context.writer.begin_operation(
                    at, b"clipping", weight.operation_class, inputs
                )
                piece = context.layouts.of_parameter(parameter).beside(parameter, gradient)
                name, role = f"{weight.name}.received_grad", Role.PARAMETER_GRADIENT
                weight.received = context.record(at, name, piece, role, loss_scaled=scaled)
                context.writer.end(at, at.scope)

    @staticmethod
    def _gradients_of(weight: Weight) -> list[int]:
        return [weight.gradient] if weight.gradient else weight.terms[-64:]

    def record_updated(self, among: Iterable[Any] | None = None) -> None:
        context = self._context
        with context.in_one_batch():
            for weight, parameter in self._existing(among):
                at = context.at(Phase.OPTIMIZER, weight.site)
                if weight.updated or not parameter.requires_grad:
                    continue
                weight.updated = True
                if not context.writer.wants_tensors(at):
                    continue
                inputs = [weight.id, *self._gradients_of(weight), *self._norms]
                inputs += [weight.received] * bool(weight.received)
                settings = self._optimizers.attributes(weight)
                at.scope = context.writer.begin_operation(
                    at, b"update", weight.operation_class, inputs, attributes=settings
                )
                self._record_weight(at, weight, parameter)
                for kind, piece in self._optimizers.take_state(weight, parameter):
                    context.record(at, f"{weight.name}.{kind}", piece, Role.OPTIMIZER_STATE)
                context.writer.end(at, at.scope)

    def record_rest(self) -> None:
        """As the step ends: the weights that no optimizer has updated, or that changed after."""
        self._optimizers.find_left_out(self._existing())
        self.record_updated()
        self._record_changed()

    def _record_changed(self) -> None:
        """Once more, as call 1, those that the job has changed since their update."""
        context = self._context
        with context.in_one_batch():
            for weight in self._models.weights:
                last = weight.recorded()
                if not weight.updated or last is None or _version(last) == weight.version:
                    continue
                at = context.at(Phase.OPTIMIZER, weight.site)
                at.call = 1
                if not (context.writer.wants_tensors(at) and is_readable(plain(last))):
                    continue
                kind = weight.operation_class
                at.scope = context.writer.begin_operation(at, b"change", kind, [weight.id])
                self._record_weight(at, weight, last)
                context.writer.end(at, at.scope)

    def record_norm(self, norm: torch.Tensor, clipped: list[Any], norm_type: float) -> None:
        """Only a norm of all gradients is named `grad_norm`, which is checked against them."""
        context = self._context
        at = context.at(Phase.OPTIMIZER, b"optimizer")
        if type(norm) is not torch.Tensor or not context.writer.wants_tensors(at):
            return
        chosen = {id(parameter) for parameter in clipped}
        with_gradients = [(w, p) for w, p in self._existing() if p.grad is not None]
        whole = (
            all(
                id(p) in chosen and w.gradient not in (0, None, *w.terms) for w, p in with_gradients
            )
            and len(with_gradients) == sum(p.grad is not None for p in clipped)
            and all(p.grad.dtype == torch.float32 for _, p in with_gradients)
        )
        context.number_repeat(at, "norm")
        inputs = [w.gradient or 0 for w, p in with_gradients if id(p) in chosen]
        length = max((p.numel() for p in clipped), default=0)
        at.scope = context.writer.begin_operation(at, b"clip", OperationClass.OTHER, inputs, length)
        piece = unplaced(norm)
        exact = norm_type == 2 and (length <= _LONGEST_EXACT_NORM or not on_host(norm))
        if whole and exact and at.call == 0:
            context.record(at, TensorNames.GRAD_NORM, piece, Role.LOCAL)
        placed = Placed(norm, piece.placement._replace(unknown=False))
        self._norms.append(context.record(at, "total_norm", placed, Role.ACTIVATION))
        context.writer.end(at, at.scope)
        if at.call == 0:
            context.read_metric(MetricNames.GRAD_NORM, norm)

    def were_written(self) -> bool:
        """Since they were last recorded, as by a job that has an optimizer and does not use it."""
        return any(w.recorded() is p and _version(p) != w.version for w, p in self._existing())

    def watch_for_updates(self) -> None:
        """For a job without an optimizer, whose model may also be gone when it exits."""
        trained = [(weight, p) for weight, p in self._existing() if p.requires_grad]
        self._held = [weight.module() for weight, _ in trained]
        self._probes = [(p, version_of(p), _first_bytes(p)) for _, p in trained[-_PROBES:]]

    def were_updated_or_reset(self) -> bool:
        """Writes through `.data` raise no version, so some values are looked at too."""
        if any((version_of(p), _first_bytes(p)) != (v, start) for p, v, start in self._probes):
            return True
        # Sharded parameters, and those with a `main_grad`, accumulate elsewhere.
        gradients = [
            p.grad
            for p, _, _ in self._probes
            if type(p) is torch.nn.Parameter and not hasattr(p, "main_grad")
        ]
        return bool(gradients) and all(
            gradient is None or set(_first_bytes(gradient)) == {0} for gradient in gradients
        )

    def end_step(self) -> None:
        self._probes, self._held, self._norms = [], [], []
        self._optimizers.end_step()
        for weight in self._models.weights:
            weight.begin_step()
