"""The layout of an ordinary PyTorch model: one process, DDP, FSDP2, DTensor, or a rules file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rankscope.layout import Axis, AxisRole, Call, Host, Phase, Piece, Placement
from rankscope.placements import routers
from rankscope.placements.activations import Activations, Split, holds_lengths, is_output
from rankscope.placements.axes import (
    MOST_AXES,
    chunk,
    local_piece,
    split_blocks,
    split_sequence,
    unknown_piece,
    weight_axes,
)
from rankscope.placements.batch import Batch, Form, data_name, name_arguments, positional_names
from rankscope.placements.dtensor import is_dtensor, local_of
from rankscope.placements.grid import Grid, groups_in_order
from rankscope.placements.names import class_names, is_within, walk
from rankscope.placements.rules import Rules, RulesError, SiteRule
from rankscope.placements.wrappers import Wrapping, find_wrapping

_TOP_K_NAMES = ("top_k", "topk", "k", "num_experts_per_tok", "num_experts_per_token")


class TorchLayout:
    """`source` says where the placements come from:

    - `torch` and `rules`: every rank is accounted for.
    - `assumed`: nothing says what the ranks do. Activations are placed as if each rank had samples
      of its own, and `diff` checks that against the other run before it relies on it.
    - `unknown`: the weights are cut, and further ranks do something unknown.
    """

    def __init__(self, host: Host, rules: Rules | None, silent: bool) -> None:
        self._host = host
        self._rules = rules
        # Another layout describes this process.
        self._silent = silent
        self._source = ""
        self._flow = Activations(host, Grid(host, {}))
        self._signatures: dict[int, list[str]] = {}
        self._sites: dict[int, list[tuple[Any, str]]] = {}
        # For each parameter whose placement is known: its module's id, and the axes that
        # rules cut.
        self._weights: dict[int, tuple[int, dict[int, Axis]]] = {}
        self._in_experts: set[int] = set()
        # Each router's top-k, if it returns no choices itself.
        self._routers: dict[int, int | None] = {}
        self._scores: tuple[Any, Form] | None = None
        # Containers of a pipeline's layers, whose inputs and outputs differ from stage to stage.
        self._around_stages: set[int] = set()

    def add_model(self, root: Any) -> Iterable[tuple[Any, str]]:
        wrapping = find_wrapping(root)
        first = not self._source
        if self._source not in ("torch", "rules"):
            self._find_grid(wrapping)
        modules = list(walk(root, self._rename))
        sites = self._sites[id(root)] = [(module, site) for module, site, _ in modules]
        if self._rules and first and self._flow.grid.size("pp") == 1:
            self._rules.check_sites([site for _, site in sites])
        self._signatures[id(root)] = positional_names([m for m, site in sites if not site][-1])
        # A second model beside a wrapped one may be a replica, or this rank's own.
        everything = self._source == "rules" or self._host.world_size == 1
        everything |= bool(wrapping.tensor) and not wrapping.data
        for module, site, parent in modules:
            self._forget(module)
            rule = self._rules.match(site) if self._rules else None
            if rule and rule.kind == "layers" and self._flow.grid.size("pp") > 1:
                self._around_stages.update(id(m) for m, outer in sites if is_within(site, outer))
            cuts = self._find_split(module, site, rule, wrapping)
            self._find_experts(module, site, parent)
            for name, parameter in module._parameters.items():
                known = everything or id(parameter) in wrapping.averaged or is_dtensor(parameter)
                if not known or id(parameter) in wrapping.opaque or parameter is None:
                    continue
                if cuts.get(name) or id(parameter) not in self._weights:
                    self._weights[id(parameter)] = id(module), cuts.get(name, {})
        if self._source not in ("torch", "rules"):
            self._weights.clear()
        return sites

    def _forget(self, module: Any) -> None:
        self._flow.forget(module)
        self._in_experts.discard(id(module))
        self._routers.pop(id(module), None)

    def _find_grid(self, wrapping: Wrapping) -> None:
        host = self._host
        groups: dict[str, list[int]] = {"dp": wrapping.data, "tp": wrapping.tensor}
        if self._silent:
            self._source, groups = "unknown" if host.world_size > 1 else "torch", {}
        elif self._rules:
            self._source = "rules"
            groups = groups_in_order(self._rules.sizes(host.world_size), host.rank)
        elif math.prod(len(ranks) or 1 for ranks in groups.values()) == host.world_size:
            self._source = "torch"
        else:
            self._source, groups = "unknown" if wrapping.tensor else "assumed", {}
        grid = Grid(host, groups)
        self._flow = Activations(host, grid)
        self._flow.gradient_scale = float(len(wrapping.data) or 1)
        # Hand-written code may sum or average its gradients. `diff` finds out which.
        open_scale = self._source == "assumed" or (
            grid.size("dp") * grid.size("cp") > self._flow.gradient_scale
        )
        if not self._silent:
            scale = "open" if open_scale else "known"
            grid.describe({"placements": self._source, "gradient_scale": scale})

    def _rename(self, site: str, container: Any, key: str, child: Any) -> str:
        rule = self._rules.match(site) if self._rules else None
        if rule is None or rule.kind != "layers" or not rule.flag or not key.isdigit():
            return key
        return str(int(key) + self._flow.grid.index("pp") * len(container._modules))

    def _find_split(
        self, module: Any, site: str, rule: SiteRule | None, wrapping: Wrapping
    ) -> dict[str, dict[int, Axis]]:
        """Notes how `tp` cuts a layer. Returns the cuts that its parameters do not know of."""
        count, index = self._flow.scatter
        weight = module._parameters.get("weight")
        ruled = rule is not None and rule.kind != "layers"
        if count == 1:
            return {}
        if weight is None or weight.ndim != 2:
            if rule and ruled:
                raise RulesError(f"{rule.where}: {site} has no matrix named `weight` of its own")
            return {}
        lookup = "Embedding" in class_names(module)
        # These hold their output features in the second axis.
        transposed = lookup or "Conv1D" in class_names(module)
        if id(weight) in wrapping.tensor_dimension:
            cut = getattr(weight.placements[wrapping.tensor_dimension[id(weight)]], "dim", None)
            if cut is not None:
                kind = "column" if cut == int(transposed) else "vocabulary" if lookup else "row"
                size = weight.shape[cut]
                axis = Axis(AxisRole.COLUMN, size, chunk(((0, size),), count, index))
                self._flow.splits[id(module)] = Split(kind, axis)
            return {}
        if rule is None or not ruled:
            return {}
        cut = 0 if rule.kind == "vocabulary" else int((rule.kind == "column") == transposed)
        unit, rest = divmod(weight.shape[cut], sum(rule.blocks))
        if rest != 0:
            raise RulesError(
                f"{rule.where}: the {weight.shape[cut]} local features of {site} do not divide "
                f"into blocks of {':'.join(map(str, rule.blocks))}"
            )
        axis = split_blocks([unit * block for block in rule.blocks], count, index)
        self._flow.splits[id(module)] = Split(rule.kind, axis, partial=rule.flag)
        return {"weight": {cut: axis}, "bias": {0: axis} if rule.kind == "column" else {}}

    def _find_experts(self, module: Any, site: str, parent: Any) -> None:
        *_, container, name = ["", "", *site.split(".")]
        if id(parent) in self._in_experts or container == "experts":
            self._in_experts.add(id(module))
        elif name in ("gate", "router") and "experts" in parent._modules:
            sizes = (getattr(parent, key, None) for key in _TOP_K_NAMES)
            top_k = next((size for size in sizes if isinstance(size, int)), None)
            self._routers[id(module)] = top_k if "Linear" in class_names(module) else None

    def parameters(self, root: Any) -> Iterable[tuple[Any, str, str]]:
        seen = set()
        for module, site in self._sites.pop(id(root)):
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield parameter, site, name

    def begin_microbatch(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        flow, grid = self._flow, self._flow.grid
        names = self._signatures.get(id(call.module)) or positional_names(call.module)
        flow.arguments = name_arguments(names, args, kwargs)
        tensors = (tensor for tensor in flow.arguments.values() if tensor.ndim > 0)
        first = flow.arguments.get("tokens", next(tensors, None))
        if first is None or first.numel() == 0 or first.ndim == 0 or self._source == "unknown":
            flow.begin_unknown()
            return
        positions = None
        if first.ndim == (3 if first.is_floating_point() else 2):
            positions = self._positions(first.shape[1])
        elif grid.size("cp") > 1:
            flow.begin_unknown()
            return
        replicas = grid.size("dp"), grid.index("dp")
        if self._source == "assumed":
            replicas = self._host.world_size, self._host.rank
        flow.begin(call.module, first.shape[0], positions, replicas)

    def _positions(self, length: int) -> Axis:
        count, rules = self._flow.grid.size("cp"), self._rules
        if count == 1 or rules is None:
            return Axis(AxisRole.POSITION, length, ((0, length),))
        whole = length if rules.split_in_model else length * count
        ranges = split_sequence(rules.sequence, 0, whole, count, self._flow.grid.index("cp"))
        if ranges is None:
            raise RulesError(
                f"{rules.ranks_line}: a sequence of {whole} tokens cannot be cut "
                f"{rules.sequence} for {count} ranks"
            )
        return Axis(AxisRole.POSITION, whole, ranges)

    def activation(self, call: Call, name: str, tensor: Any) -> Piece | None:
        flow, grid, batch = self._flow, self._flow.grid, self._flow.batch
        is_data = call.parent is None and not is_output(name) and not tensor.requires_grad
        if id(call.module) in self._around_stages:
            edge = grid.size("pp") - 1 if is_output(name) else 0
            if grid.index("pp") != edge and (is_output(name) or tensor.is_floating_point()):
                return None
        if tensor.ndim == 0 or holds_lengths(name) or id(call.module) in self._in_experts:
            return local_piece(local_of(tensor))
        if batch is None:
            return unknown_piece(local_of(tensor))
        form = self._form(batch, tensor.shape)
        if form is None and grid.size("cp") > 1:
            piece = self._place_whole_sequence(batch, local_of(tensor))
        elif form and id(call.module) in self._routers and is_output(name):
            piece = self._place_routing(call, name, tensor, form)
        else:
            piece = flow.place(call, name, tensor, form)
        return piece._replace(name=data_name(flow.arguments, tensor, name)) if is_data else piece

    def _form(self, batch: Batch, shape: Sequence[int]) -> Form | None:
        # Attention maps, and heads as many as positions, leave open which axis is which.
        if len(shape) > 3 and list(shape[1:]).count(batch.length) > 1:
            return None
        form = batch.form(shape, False, self._flow.scatter)
        return form or (batch.form_by_sample(shape) if self._flow.grid.size("cp") == 1 else None)

    def _place_whole_sequence(self, batch: Batch, tensor: Any) -> Piece:
        """Before the model splits the sequence, every rank of the CP group holds all of it."""
        extent = batch.positions.extent if batch.positions else 0
        whole = Axis(AxisRole.POSITION, extent, ((0, extent),))
        form = batch._replace(positions=whole, length=extent).form(tensor.shape, False)
        if form is None or tensor.ndim > 3 or not (self._rules and self._rules.split_in_model):
            return local_piece(tensor)
        piece = self._flow.piece(tensor, form)
        groups = self._flow.grid.names("tp", "cp")
        return piece._replace(placement=piece.placement._replace(replicated_over=groups))

    def _place_routing(self, call: Call, name: str, tensor: Any, form: Form) -> Piece:
        flow, local = self._flow, local_of(tensor)
        if name == "output" and local.is_floating_point() and not is_dtensor(tensor):
            self._scores = local.detach().float(), form
            top_k = self._routers[id(call.module)]
            if top_k and top_k <= local.shape[-1]:
                choices = self._record_routing(call.site, local.topk(top_k).indices)
                if choices is not None:
                    self._host.record(choices, "choices", call.site, Phase.FORWARD)
            return flow.place(call, name, tensor, form)
        # What is listed by choice changes places when two chosen experts tie.
        choices = None if local.is_floating_point() else self._record_routing(call.site, local)
        return choices or local_piece(local)

    def _record_routing(self, site: str, choices: Any) -> Piece | None:
        if self._scores is None:
            return None
        (scores, form), self._scores = self._scores, None
        if scores.shape[:-1] != choices.shape[:-1] or scores.shape[-1] <= choices.shape[-1]:
            return None
        margin = routers.margin_of(scores, choices.long().clamp(0, scores.shape[-1] - 1))
        return self._flow.record_routing(site, form, choices.sort().values.int(), margin)

    def activation_gradient(
        self, call: Call, name: str, forward: Placement, gradient: Any
    ) -> Piece | None:
        split = self._flow.splits.get(id(call.module))
        # Whether these are reduced yet depends on where the program does that.
        by_hand = self._source == "rules" and split and split.kind == "column"
        if (by_hand and not is_output(name)) or "cp" in forward.replicated_over.split(","):
            return local_piece(local_of(gradient))
        return self._flow.gradient(forward, gradient)

    def parameter(self, parameter: Any) -> Piece | None:
        return self._place_weight(parameter, parameter)

    def gradient(self, parameter: Any, gradient: Any | None) -> Piece | None:
        if gradient is None:
            grad = parameter.grad
            return None if grad is None or grad.is_sparse else self._place_weight(parameter, grad)
        flow, grid = self._flow, self._flow.grid
        if self._source not in ("torch", "rules"):
            piece = unknown_piece(local_of(gradient))
            return piece._replace(placement=piece.placement._replace(scale=flow.gradient_scale))
        # FSDP's gathered copy of a parameter is not among the weights.
        module, cuts = self._weights.get(id(parameter), (None, {}))
        if is_dtensor(gradient):
            piece = flow.dtensors.place(gradient, weight_axes(gradient.ndim))
            if not {"dp", "cp"} & set(grid.groups) <= set(flow.dtensors.outside(gradient)):
                return None
        elif grid.size("tp") > 1 and not cuts and (module is None or module in flow.saw_shards):
            return None
        else:
            replicas = "" if cuts else grid.names("tp")
            piece = Piece(gradient, Placement(weight_axes(gradient.ndim, cuts), replicas))
        placement = piece.placement
        groups = ",".join(filter(None, (placement.partial_over, grid.names("cp", "dp"))))
        scale = placement.scale * flow.gradient_scale
        return piece._replace(placement=placement._replace(partial_over=groups, scale=scale))

    def _place_weight(self, parameter: Any, tensor: Any) -> Piece | None:
        """Places a parameter, or its reduced gradient."""
        known = id(parameter) in self._weights or self._host.world_size == 1
        if not known or tensor.ndim > MOST_AXES:
            return unknown_piece(local_of(tensor))
        _, cuts = self._weights.get(id(parameter), (0, {}))
        piece = Piece(tensor, Placement(weight_axes(tensor.ndim, cuts)))
        others: Sequence[str] = ("tp", "cp", "dp")
        if is_dtensor(tensor):
            piece = self._flow.dtensors.place(tensor, piece.placement.axes)
            others = self._flow.dtensors.outside(tensor)
        if piece.placement.unknown:
            return piece
        names = self._flow.grid.names(*(name for name in others if name != "tp" or not cuts))
        groups = ",".join(filter(None, (piece.placement.replicated_over, names)))
        return piece._replace(placement=piece.placement._replace(replicated_over=groups))

    def vocabulary(self, module: Any) -> int | None:
        split = self._flow.splits.get(id(module))
        if split is not None and split.kind == "vocabulary":
            return split.axis.extent
        if "Embedding" not in class_names(module):
            return None
        # Without rules, an embedding of its own class may hold one rank's share of the ids.
        own_class = not type(module).__module__.startswith(("torch.", "transformers."))
        if own_class and self._source not in ("torch", "rules"):
            return None
        return int(module.num_embeddings)

    def end_step(self) -> None:
        self._flow.end_step()
