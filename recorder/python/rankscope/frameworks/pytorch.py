"""Plain PyTorch, whose layout takes any model: alone, or under wrappers such as DDP and FSDP2."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet, ref

from torch import Tensor, nn

from .._abi import MAX_AXES
from .._conventions import LayoutKeys, TensorNames
from .._interface import Framework, Host, Layout, Model, NamedParameter, Wrapping
from .._torch_private import WRAPPERS, children_of, own_parameters
from ..layout import Axis, AxisRole, ModuleCall, OperationClass, Placed, Placement
from ..placements import routers
from ..placements.activations import Activations, Split, holds_lengths, is_output
from ..placements.axes import chunk_blocks, local_piece, unknown_piece, weight_axes
from ..placements.batch import Batch, TokenShape, data_name, name_arguments, positional_names
from ..placements.dtensor import is_dtensor, local_of
from ..placements.experts import ExpertRows
from ..placements.grid import Grid
from ..placements.names import class_names, walk

# For each parameter of a module, the axes that are cut although the parameter does not say so.
Cuts = dict[str, dict[int, Axis]]


class TorchLayout(Layout):
    """`_source` says where the placements come from:

    - `torch` and `rules`: every rank is accounted for.
    - `assumed`: nothing says what the ranks do. Activations are placed as if each rank had samples
      of its own, and `diff` checks that against the other run before it relies on it.
    - `unknown`: the weights are cut, and further ranks do something unknown.
    """

    def __init__(self, host: Host, root: nn.Module) -> None:
        self._host = host
        self._source = ""
        self._placer = Activations(host, Grid(host, {}))
        self._signatures: dict[int, list[str]] = {}
        # For each parameter whose placement is known: its module's id, and its cuts.
        self._weights: dict[int, tuple[int, dict[int, Axis]]] = {}
        self._in_experts: set[int] = set()
        self._expert_lists: WeakSet[nn.Module] = WeakSet()
        # Each router's top-k, if it returns no choices itself.
        self._routers: dict[int, int | None] = {}
        self._scores: tuple[Any, TokenShape] | None = None
        self._choices: tuple[Any, TokenShape] | None = None  # As the latest router returned them.
        self._unscored: tuple[ModuleCall, Tensor] | None = None  # Returned before their scores.
        # The latest router's weights for its choices, and the outputs of modules that pass them on.
        self._choice_weights: Callable[[], Tensor | None] = lambda: None
        self._passed_on: set[tuple[int, str]] = set()
        # By the id of a call of a stack of experts, which is kept so that its id stays its own.
        self._expert_rows: dict[int, tuple[ModuleCall, ExpertRows | None]] = {}
        # For each stack of experts that `tp` cuts, the axes at which it does.
        self._expert_cuts: dict[int, set[int]] = {}

    @property
    def _accounts_for_all_ranks(self) -> bool:
        return self._source in ("torch", "rules")

    def add_model(self, root: nn.Module) -> Model:
        host, wrapping = self._host, Wrapping()
        for find in host.frameworks.wrapping_finders:
            find(host, root, wrapping)
        if not self._accounts_for_all_ranks:
            self._find_grid(wrapping)
        modules = walk(root, self._rename, host.frameworks.wrappers)
        sites = [(module, site) for module, site, _ in modules]
        self._signatures[id(root)] = positional_names([m for m, site in sites if not site][-1])
        # A second model beside a wrapped one may be a replica, or this rank's own.
        everything = self._source == "rules" or host.world_size == 1
        everything |= bool(wrapping.tensor) and not wrapping.data
        named: dict[int, NamedParameter] = {}
        for module, site, parent in modules:
            self._placer.forget(module)
            cuts = self._find_split(module, site, wrapping) if self._placer.scatter[0] > 1 else {}
            self._find_experts(module, site, parent)
            for name, parameter in own_parameters(module).items():
                if parameter is None:
                    continue
                named.setdefault(key := id(parameter), (parameter, site, name))
                known = everything or key in wrapping.averaged or is_dtensor(parameter)
                if (
                    known
                    and key not in wrapping.opaque
                    and (cuts.get(name) or key not in self._weights)
                ):
                    self._weights[key] = id(module), cuts.get(name, {})
        if not self._accounts_for_all_ranks:
            self._weights.clear()
        return sites, list(named.values())

    def _find_groups(self, wrapping: Wrapping) -> tuple[str, dict[str, list[int]]]:
        """The source, which is empty if another layout describes the process, and the groups."""
        if any(layout.describes_process() for layout in self._host.frameworks.layouts):
            return "", {}
        groups = {"dp": wrapping.data, "tp": wrapping.tensor}
        size = math.prod(len(ranks) or 1 for ranks in groups.values())
        if size == self._host.world_size and not wrapping.unknown:
            return "torch", groups
        return "unknown" if wrapping.tensor or wrapping.unknown else LayoutKeys.ASSUMED, {}

    def _find_grid(self, wrapping: Wrapping) -> None:
        source, groups = self._find_groups(wrapping)
        self._source = source or ("unknown" if self._host.world_size > 1 else "torch")
        grid = Grid(self._host, groups)
        self._placer = Activations(self._host, grid)
        averaged = self._placer.gradient_scale = float(len(wrapping.data) or 1)
        # Hand-written code may sum or average its gradients. `diff` finds out which.
        is_open = source == LayoutKeys.ASSUMED or grid.size("dp") * grid.size("cp") > averaged
        if source:
            scale = LayoutKeys.OPEN if is_open else "known"
            grid.describe({LayoutKeys.PLACEMENTS: source, LayoutKeys.GRADIENT_SCALE: scale})

    def _rename(self, site: str, container: nn.Module, key: str, child: nn.Module) -> str:
        return key

    def _is_transposed(self, module: nn.Module) -> bool:
        return not class_names(module).isdisjoint(self._host.frameworks.transposed_layers)

    def _find_split(self, module: nn.Module, site: str, wrapping: Wrapping) -> Cuts:
        """Notes how `tp` cuts a layer."""
        placements = {
            id(p): (p, p.placements[wrapping.tensor_dimension[id(p)]])
            for p in own_parameters(module).values()
            if id(p) in wrapping.tensor_dimension
        }
        stacks = (how for p, how in placements.values() if p.ndim == 3)
        self._expert_cuts[id(module)] = {how.dim for how in stacks if hasattr(how, "dim")}
        weight, how = placements.get(id(own_parameters(module).get("weight")), (None, None))
        if (cut := getattr(how, "dim", None)) is not None and weight.ndim == 2:
            by_inputs = "vocabulary" if "Embedding" in class_names(module) else "row"
            kind = "column" if cut == int(self._is_transposed(module)) else by_inputs
            size = weight.shape[cut]
            blocks = getattr(how, "split_factor", 1)
            ranges = chunk_blocks(((0, size),), blocks, *self._placer.scatter)
            axis = Axis(AxisRole.COLUMN, size, ranges)
            self._placer.splits[id(module)] = Split(kind, axis)
        return {}

    def _find_experts(self, module: nn.Module, site: str, parent: nn.Module) -> None:
        self._in_experts.discard(id(module))
        self._routers.pop(id(module), None)
        *_, container, name = ["", "", *site.split(".")]
        # A whole block, with its router, may bear that name too.
        is_listed = container == "experts" and "experts" not in children_of(parent)
        if id(parent) in self._in_experts or is_listed or parent in self._expert_lists:
            self._in_experts.add(id(module))
            return
        top_k = self._top_k_of(parent)
        experts = routers.experts_beside(module, parent) if top_k or self._top_k_of(module) else []
        # Under expert parallelism a rank holds fewer experts than it scores, so only names tell.
        if experts or (name in ("gate", "router") and "experts" in children_of(parent)):
            self._expert_lists.update(experts)
            self._routers[id(module)] = top_k if "Linear" in class_names(module) else None

    def _top_k_of(self, module: nn.Module) -> int | None:
        sizes = (getattr(module, key, None) for key in self._host.frameworks.top_k_attributes)
        return next((size for size in sizes if isinstance(size, int)), None)

    def begin_microbatch(
        self, call: ModuleCall, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        placer, grid = self._placer, self._placer.grid
        names = self._signatures.get(id(call.module)) or positional_names(call.module)
        placer.arguments = name_arguments(names, args, kwargs)
        tensors = (tensor for tensor in placer.arguments.values() if tensor.ndim > 0)
        first = placer.arguments.get(TensorNames.TOKENS, next(tensors, None))
        if first is None or first.numel() == 0 or first.ndim == 0 or self._source == "unknown":
            placer.begin_unknown()
            return
        positions = None
        if first.ndim == (3 if first.is_floating_point() else 2):
            positions = self._positions(first.shape[1])
        elif grid.size("cp") > 1:
            placer.begin_unknown()
            return
        replicas = grid.size("dp"), grid.index("dp")
        if self._source == LayoutKeys.ASSUMED:
            replicas = self._host.world_size, self._host.rank
        placer.begin(call.module, first.shape[0], positions, replicas)

    def _positions(self, length: int) -> Axis:
        return Axis(AxisRole.POSITION, length, ((0, length),))

    def activation(self, call: ModuleCall, name: str, tensor: Tensor) -> Placed | None:
        placer, batch = self._placer, self._placer.batch
        is_data = call.parent is None and not is_output(name) and not tensor.requires_grad
        if (rows := self._rows_within(call.parent)) is not None:
            return self._place_expert_rows(call, rows, local_of(tensor))
        if tensor.ndim == 0 or holds_lengths(name) or id(call.module) in self._in_experts:
            return local_piece(local_of(tensor))
        if batch is None:
            return unknown_piece(local_of(tensor))
        form = self._form(batch, tensor.shape) or self._form_of_mask(batch, tensor)
        if form is None and placer.grid.size("cp") > 1:
            piece = self._place_whole_sequence(batch, local_of(tensor))
        elif form and id(call.module) in self._routers and is_output(name):
            piece = self._place_routing(call, name, tensor, form)
        elif form and is_output(name) and tensor is self._choice_weights():
            self._passed_on.add((id(call.module), name))
            piece = placer.piece(routers.in_order(tensor), form)
        else:
            piece = placer.place(call, name, tensor, form)
        return piece._replace(name=data_name(placer.arguments, tensor, name)) if is_data else piece

    def _form(self, batch: Batch, shape: Sequence[int]) -> TokenShape | None:
        # Attention maps, and heads as many as positions, leave open which axis is which.
        if len(shape) > 3 and list(shape[1:]).count(batch.length) > 1:
            return None
        form = batch.form(shape, False, self._placer.scatter)
        return form or (batch.form_by_sample(shape) if self._placer.grid.size("cp") == 1 else None)

    def _form_of_mask(self, batch: Batch, tensor: Tensor) -> TokenShape | None:
        """Booleans by sample, head, query and key, which are the same for all heads."""
        shape = (1, batch.length, batch.length)
        if tensor.is_floating_point() or tensor.shape[1:] != shape or batch.positions is None:
            return None
        if len(tensor) not in (1, batch.size) or self._placer.grid.size("cp") > 1:
            return None
        axes = (batch.samples, Axis(), batch.positions, Axis())
        return TokenShape(axes, shared=None if len(tensor) == batch.size else 0)

    def _rows_within(self, call: ModuleCall | None) -> ExpertRows | None:
        """None unless the call is of a stack of experts whose order of rows is known."""
        if call is None or call.module not in self._expert_lists:
            return None
        if id(call) not in self._expert_rows:
            latest, self._choices, rows = self._choices, None, None
            # Under expert parallelism, a rank has only some of a token's rows.
            if latest is not None and 0 not in self._expert_cuts.get(id(call.module), ()):
                finders = self._host.frameworks.expert_row_finders
                found = (find(call.module, latest[0]) for find in finders)
                rows = next((ExpertRows(r, latest[1]) for r in found if r is not None), None)
            self._expert_rows[id(call)] = call, rows
        return self._expert_rows[id(call)][1]

    def _place_expert_rows(self, call: Any, rows: ExpertRows, tensor: Tensor) -> Placed:
        if (sums := rows.by_token(tensor)) is None:
            return local_piece(tensor)
        cut = self._expert_cuts.get(id(call.parent.module))
        return (self._placer.heads if cut else self._placer.piece)(sums, rows.form)

    def _place_whole_sequence(self, batch: Batch, tensor: Tensor) -> Placed:
        """Under CP, a tensor that does not have this rank's share of the positions."""
        return local_piece(tensor)

    def _place_routing(self, call: ModuleCall, name: str, tensor: Any, form: TokenShape) -> Placed:
        placer, local = self._placer, local_of(tensor)
        if name == TensorNames.OUTPUT and local.is_floating_point() and not is_dtensor(tensor):
            self._scores = local.detach().float(), form
            top_k = self._routers[id(call.module)]
            if top_k and top_k <= local.shape[-1]:
                chosen = self._host.dictate(local, local.topk(top_k).indices)
                choices = self._record_routing(call.site, chosen)
                if choices is not None:
                    self._host.record_forward(choices, TensorNames.CHOICES, call.site)
            return placer.place(call, name, tensor, form)
        if is_dtensor(tensor):
            return local_piece(local)
        if local.is_floating_point():
            caller, unscored = self._unscored or (None, local)
            if caller is call and local.shape[-1] > unscored.shape[-1]:
                self._scores, self._unscored = (local.detach().float(), form), None
                if (choices := self._record_routing(call.site, unscored)) is not None:
                    self._host.record_forward(choices, TensorNames.CHOICES, call.site)
            else:
                self._choice_weights = ref(tensor)
            return placer.piece(routers.in_order(local), form)
        self._choices = local, form
        self._unscored = (call, local) if name == TensorNames.OUTPUT else None
        return self._record_routing(call.site, local) or local_piece(local)

    def _record_routing(self, site: str, choices: Tensor) -> Placed | None:
        if self._scores is None:
            return None
        (scores, form), self._scores = self._scores, None
        if scores.shape[:-1] != choices.shape[:-1] or scores.shape[-1] <= choices.shape[-1]:
            return None
        margin = routers.margin_of(scores, choices.long().clamp(0, scores.shape[-1] - 1))
        return self._placer.record_routing(site, form, choices.sort().values.int(), margin)

    def activation_gradient(
        self, call: ModuleCall, name: str, forward: Placement, gradient: Tensor
    ) -> Placed:
        if forward.row_projections and (rows := self._rows_within(call.parent)) is not None:
            gradient = rows.by_token(local_of(gradient))
        elif (id(call.module), name) in self._passed_on or (
            id(call.module) in self._routers and is_output(name) and name != TensorNames.OUTPUT
        ):
            gradient = routers.in_order(local_of(gradient))
        return self._placer.gradient(forward, gradient)

    def parameter(self, parameter: Tensor) -> list[Placed]:
        return [self._place_weight(parameter, parameter)]

    def beside(self, parameter: Tensor, tensor: Tensor) -> Placed:
        if tensor.shape != parameter.shape or is_dtensor(tensor) != is_dtensor(parameter):
            return unknown_piece(local_of(tensor))
        return self._place_weight(parameter, tensor)

    def gradient(self, parameter: Tensor, gradient: Tensor | None) -> list[Placed]:
        if gradient is None:
            grad = parameter.grad
            return [] if grad is None or grad.is_sparse else [self._place_weight(parameter, grad)]
        placer, grid = self._placer, self._placer.grid
        if not self._accounts_for_all_ranks:
            return [unknown_piece(local_of(gradient)).with_placement(scale=placer.gradient_scale)]
        # FSDP's gathered copy of a parameter is not among the weights.
        module, cuts = self._weights.get(id(parameter), (None, {}))
        if is_dtensor(gradient):
            piece = placer.dtensors.place(gradient, weight_axes(gradient.ndim))
            if not {"dp", "cp"} & set(grid.groups) <= set(placer.dtensors.outside(gradient)):
                return []
        elif grid.size("tp") > 1 and not cuts and (module is None or module in placer.saw_shards):
            return []
        else:
            replicas = "" if cuts else grid.names("tp")
            piece = Placed(gradient, Placement(weight_axes(gradient.ndim, cuts), replicas))
        placement = piece.placement
        groups = ",".join(filter(None, (placement.partial_over, grid.names("cp", "dp"))))
        scale = placement.scale * placer.gradient_scale
        return [piece.with_placement(partial_over=groups, scale=scale)]

    def _place_weight(self, parameter: Tensor, tensor: Tensor) -> Placed:
        """Places a parameter, or its reduced gradient."""
        known = id(parameter) in self._weights or self._host.world_size == 1
        if not known or tensor.ndim > MAX_AXES:
            return unknown_piece(local_of(tensor))
        _, cuts = self._weights.get(id(parameter), (0, {}))
        piece = Placed(tensor, Placement(weight_axes(tensor.ndim, cuts)))
        others: Sequence[str] = ("tp", "cp", "dp")
        if is_dtensor(tensor):
            piece = self._placer.dtensors.place(tensor, piece.placement.axes)
            others = self._placer.dtensors.outside(tensor)
        if piece.placement.unknown:
            return piece
        names = self._placer.grid.names(*(name for name in others if name != "tp" or not cuts))
        groups = ",".join(filter(None, (piece.placement.replicated_over, names)))
        return piece.with_placement(replicated_over=groups)

    def is_router(self, module: nn.Module) -> bool:
        return id(module) in self._routers

    def tokens_of(self, shape: Sequence[int]) -> tuple[Batch, TokenShape] | None:
        return self._placer.tokens_of(shape, sequence_first=False)

    def batch(self) -> Batch | None:
        return self._placer.batch

    def vocabulary(self, module: nn.Module) -> int | None:
        split = self._placer.splits.get(id(module))
        if split is not None and split.kind == "vocabulary":
            return split.axis.extent
        if "Embedding" not in class_names(module):
            return None
        # Another `forward` may look up positions. Transformers' scaled ones look up the ids.
        if type(module).forward is not nn.Embedding.forward and not hasattr(module, "embed_scale"):
            return None
        # Without rules, an embedding of its own class may hold one rank's share of the ids.
        whole = type(module).__module__.startswith(self._host.frameworks.whole_embeddings)
        return int(module.num_embeddings) if whole or self._accounts_for_all_ranks else None

    def end_step(self) -> None:
        self._placer.end_step()
        self._expert_rows.clear()
        self._choices = self._unscored = None
        self._passed_on.clear()


FRAMEWORK = Framework(
    # Its warm-up takes unwritten memory for gradients.
    dry_runs={module: ["make_graphed_callables"] for module in ("torch.cuda", "torch.cuda.graphs")},
    packages=("flash-attn", "flash-attn-3", "numpy", "triton"),
    wrappers=WRAPPERS,
    layouts=(TorchLayout,),
    transposed_layers=("Embedding",),
    whole_embeddings=("torch.",),
    top_k_attributes=("top_k", "topk", "k", "num_experts_per_token"),
    operation_classes={
        "torch.nn.ReLU6": OperationClass.RELU,
        "torch.nn.attention.flex_attention": OperationClass.ATTENTION,
        "flash_attn.flash_attn_interface": OperationClass.ATTENTION,
        "flash_attn_interface": OperationClass.ATTENTION,
    },
    checked_arguments={
        name: name
        for name in (TensorNames.CU_SEQLENS, TensorNames.CU_SEQLENS_PADDED, TensorNames.LOSS_MASK)
    },
)
