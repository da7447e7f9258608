"""Places the tensors that flow between Megatron-Core's modules."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._conventions import EXPERT_SOURCES_GROUP, TensorNames
from ..._interface import Host
from ..._torch_private import children_of, own_parameters
from ...layout import Axis, AxisRole, ModuleCall, Placed, Placement
from ...placements import routers
from ...placements.activations import Activations, holds_lengths, is_output
from ...placements.axes import Ranges, local_piece, split_sequence, unknown_piece
from ...placements.batch import Batch, TokenShape, data_name
from ...placements.dtensor import local_of
from ...placements.grid import Grid

# The logits and the routing map of the latest router, until its output is placed.
_routing: list[Any] = []


def keep_router_logits(
    host: Host, route: Callable[..., Any], router: Any, logits: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A router returns no logits, and they hold the margins of its choices."""

    def keep() -> None:
        _routing[:] = logits.detach(), result[1]

    result = route(router, logits, *args, **kwargs)
    host.run(keep)
    return result


class Kind(Enum):
    PLAIN = auto()
    IDLE = auto()  # Passes its input on.
    BATCH_FIRST = auto()
    HEADS = auto()  # Works on this rank's attention heads.
    ROTARY = auto()
    ROUTER = auto()
    EXPERT = auto()
    OPAQUE = auto()  # Cut over `tp` in a way of its own.


class Traits(NamedTuple):
    kind: Kind = Kind.PLAIN
    # False for what holds a pipeline stage's layers, unless it is the first or the last stage.
    reads_batch: bool = True
    ends_model: bool = True
    # The first of the experts whose tokens it works on.
    expert: int = 0


class MegatronActivations(Activations):
    def __init__(self, host: Host, grid: Grid, config: Any) -> None:
        super().__init__(host, grid)
        self.config = config
        self.traits: dict[int, Traits] = {}
        self._packed = False
        if not config.calculate_per_token_loss:
            self.gradient_scale = float(grid.size("dp") * grid.size("cp"))

    def begin_stage(self, model: nn.Module, received: Tensor, kwargs: Mapping[str, Any]) -> None:
        """`received` is what the stage before sent, if there is one."""
        shape = self._batch_shape(received)
        packing = kwargs.get("packed_seq_params")
        self._packed = getattr(packing, "qkv_format", None) == "thd"
        ranges = self._positions(shape[1], packing) if shape else None
        if shape is None or not ranges:
            self.begin_unknown()
            return
        positions = Axis(AxisRole.POSITION, shape[1] * self.grid.size("cp"), ranges)
        self.begin(model, shape[0], positions, (self.grid.size("dp"), self.grid.index("dp")))

    def _batch_shape(self, received: Tensor) -> tuple[int, int] | None:
        tokens = self.arguments.get(TensorNames.TOKENS)
        if received is None and tokens is not None and tokens.ndim == 2:
            return tokens.shape[0], tokens.shape[1]
        for hidden in (received, *self.arguments.values()):
            if hidden is not None and hidden.ndim == 3 and hidden.is_floating_point():
                shares = self.grid.size("tp") if self.config.sequence_parallel else 1
                return hidden.shape[1], hidden.shape[0] * shares
        return None

    def _positions(self, length: int, packing: Any) -> Ranges | None:
        count, index = self.grid.size("cp"), self.grid.index("cp")
        if count == 1:
            return ((0, length),)
        offsets = [0, length * count]
        if self._packed:
            boundaries = packing.cu_seqlens_q_padded
            boundaries = packing.cu_seqlens_q if boundaries is None else boundaries
            if boundaries is None or boundaries.device.type != "cpu":
                why = "cu_seqlens is on the device"
                self.host.omit("the positions of packed sequences under CP", why)
                return None
            offsets = boundaries.flatten().tolist()
        if offsets[:1] + offsets[-1:] != [0, length * count] or offsets != sorted(offsets):
            return None
        ranges: list[tuple[int, int]] = []
        for start, end in pairwise(offsets):
            share = split_sequence("zigzag", start, end - start, count, index)
            if share is None:
                return None
            ranges += share
        return tuple(ranges)

    def activation(self, call: ModuleCall, name: str, tensor: Tensor) -> Placed | None:
        traits = self._traits_of(call)
        output = is_output(name)
        known_as = None
        if call.parent is None and not output:
            known_as = data_name(self.arguments, tensor, name)
        if not self._is_wanted(traits, output, known_as, tensor):
            return None
        tensor = local_of(tensor)
        if tensor.ndim == 0 or holds_lengths(name):
            return local_piece(tensor)
        if traits.kind is Kind.EXPERT:
            return self._place_expert_rows(call, output, tensor, traits.expert)
        batch = self.batch
        if batch is None or traits.kind is Kind.OPAQUE:
            return unknown_piece(tensor)._replace(name=known_as)
        if traits.kind is Kind.ROUTER and output:
            return self._place_routing(call, name, tensor, batch)
        if not call.site and traits.kind is Kind.BATCH_FIRST and output and tensor.ndim == 2:
            known_as = TensorNames.TOKEN_LOSSES
        return self._place(call, name, tensor, traits.kind, batch)._replace(name=known_as)

    def _traits_of(self, call: ModuleCall) -> Traits:
        """A module that is made during the pass works on the same shards as its caller."""
        if id(call.module) in self.traits or call.parent is None:
            return self.traits.get(id(call.module), Traits())
        outer = self._traits_of(call.parent)
        return outer if outer.kind in (Kind.HEADS, Kind.EXPERT, Kind.OPAQUE) else Traits()

    @staticmethod
    def _is_wanted(traits: Traits, output: bool, known_as: str | None, tensor: Tensor) -> bool:
        # Linear layers return their bias, for a later kernel to add.
        if traits.kind is Kind.IDLE or "Parameter" in type(tensor).__name__:
            return False
        # Stages that have no use for a part of the batch get none, or any stand-in.
        if output or known_as in (TensorNames.LABELS, TensorNames.LOSS_MASK):
            return traits.ends_model
        return traits.reads_batch or known_as == TensorNames.ATTENTION_MASK

    def _place(self, call: ModuleCall, name: str, tensor: Any, kind: Kind, batch: Batch) -> Placed:
        shape = tensor.shape
        is_mask = not tensor.is_floating_point()
        if tensor.ndim == 4 and (is_mask or (kind is Kind.HEADS and _is_in_core(call))):
            # Samples, heads, queries and keys.
            if batch.positions is None or shape[2] != batch.length:
                return local_piece(tensor)
            axes = (batch.samples, Axis(), batch.positions, Axis())
            if shape[0] not in (1, batch.size):
                return local_piece(tensor)
            scores = TokenShape(axes, shared=None if shape[0] == batch.size else 0)
            piece = self.piece(tensor, scores) if is_mask else self.heads(tensor, scores)
            return piece.with_placement(infinity_allowed=not is_mask)
        table = kind is Kind.ROTARY or name.startswith("rotary")
        if table and (self._packed or tensor.ndim != 4):
            return local_piece(tensor)
        batch_first = kind is Kind.BATCH_FIRST or is_mask
        scatter = self.scatter if self.config.sequence_parallel else (1, 0)
        form = batch.form(shape, not batch_first, scatter)
        if form is None or table:
            return local_piece(tensor) if form is None else self.piece(tensor, form)
        if kind is not Kind.HEADS or is_mask:
            return self.place(call, name, tensor, form)
        # With fewer key heads than ranks, several ranks hold each.
        if (self.config.num_query_groups or 0) < self.grid.size("tp") and (
            not is_output(name) or "core_attention" not in call.site
        ):
            return local_piece(tensor)
        return self.heads(tensor, form)

    def _place_routing(
        self, call: ModuleCall, name: str, tensor: Any, batch: Batch
    ) -> Placed | None:
        form = batch.form(tensor.shape, True, self.scatter)
        if form is None:
            return local_piece(tensor)
        if not tensor.is_floating_point():
            return None
        decided, _routing[:] = _routing[:], []
        if name == TensorNames.OUTPUT and decided:
            logits, routing_map = decided
            top_k = self.config.moe_router_topk
            margin = self._margin(call.module, logits.reshape(routing_map.shape).float())
            choices = routers.chosen_experts(routing_map, top_k)
            piece = self.record_routing(call.site, form, choices, margin)
            self.host.record_forward(piece, TensorNames.CHOICES, call.site)
        return self.piece(tensor, form)

    def _margin(self, router: nn.Module, logits: Tensor) -> Any:
        config = self.config
        bias = getattr(router, "expert_bias", None)
        scores = logits
        if bias is not None or config.moe_router_group_topk:
            soft = config.moe_router_score_function == "softmax"
            if soft and config.moe_router_pre_softmax:
                scores = logits.softmax(-1)
            elif not soft:
                scores = logits.sigmoid() + (0 if bias is None else bias)
        if not config.moe_router_group_topk:
            return routers.gap(scores, config.moe_router_topk)
        groups = config.moe_router_num_groups, config.moe_router_group_topk
        return routers.margin_within_groups(scores, config.moe_router_topk, *groups)

    def _place_expert_rows(
        self, call: ModuleCall, output: bool, tensor: Any, expert: int
    ) -> Placed:
        """An expert cannot know whose tokens it got. The reader finds them from the choices."""
        if tensor.ndim > 2 or not tensor.is_floating_point():
            return local_piece(tensor)
        if EXPERT_SOURCES_GROUP not in self.grid.groups and self.grid.size("tp_ep") > 1:
            return unknown_piece(tensor)
        first = Axis(AxisRole.ROW, self.config.num_moe_experts, ((expert, 1),))
        axes = [first, Axis(AxisRole.UNKEYED), Axis()][: tensor.ndim + 1]
        placement = Placement(tuple(axes), row_projections=True)
        if self.grid.size("etp") > 1:
            split = self.splits.get(id(call.module))
            if split is not None and split.kind == ("column" if output else "row"):
                placement = placement._replace(axes=(*axes[:2], split.axis))
            elif split is None and not (children_of(call.module) or own_parameters(call.module)):
                return local_piece(tensor)
            elif output:
                placement = placement._replace(partial_over="etp")
            else:
                placement = placement._replace(replicated_over="etp")
        return Placed(tensor.unsqueeze(0), placement)

    def gradient(self, forward: Placement, gradient: Tensor) -> Placed:
        piece = super().gradient(forward, gradient)
        if forward.replicated_over != "etp" or piece.role is not None:
            return piece
        # The dispatcher sums it, outside the experts.
        return piece.with_placement(replicated_over="", partial_over="etp")


def _is_in_core(call: ModuleCall) -> bool:
    """Inside the attention core, tensors are attention maps."""
    return (
        call.parent is not None
        and "core_attention" in call.parent.site
        and ("attention" not in call.site.rpartition(".")[2] or "dropout" in call.site)
    )
