"""Places the parameters of a Megatron-Core model, and their gradients."""

import re
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...layout import Placed, Placement
from ...placements.axes import flat_share, unknown_piece, weight_axes
from ...placements.dtensor import is_dtensor, local_of
from ...placements.grid import Grid
from .activations import Kind, MegatronActivations


class PlacedWeight(NamedTuple):
    site: str
    name: str
    placement: Placement
    # That of one backward pass's gradient, where autograd delivers it.
    term: Placement | None


class MegatronWeights:
    def __init__(self, grid: Grid, placer: MegatronActivations) -> None:
        self._grid = grid
        self._placer = placer
        self._weights: dict[int, PlacedWeight] = {}
        # For a distributed optimizer: the elements that this rank owns, and whether the others'
        # are stale after its step.
        self._owned: dict[int, tuple[int, int, bool]] = {}

    def add(self, module: Any, site: str, name: str, parameter: Any, tied: bool) -> tuple[str, str]:
        """Returns its global site and name. The module's traits and split must be known by now."""
        weight = self._weight_of(module, site, name, parameter)
        if tied and getattr(parameter, "shared_embedding", False):
            weight = self._tie(weight)
        self._weights[id(parameter)] = weight
        return weight.site, weight.name

    def holds(self, parameter: Tensor) -> bool:
        return id(parameter) in self._weights

    def find_owned(self, module: nn.Module) -> None:
        for parameter, group in getattr(module, "param_to_bucket_group", {}).items():
            if not group.ddp_config.use_distributed_optimizer:
                continue
            bucket = next(one for one in group.buckets if parameter in one.param_to_index)
            start, end = bucket.param_to_index[parameter]
            share = bucket.grad_data.numel() // group.intra_distributed_optimizer_instance_size
            first = share * group.intra_distributed_optimizer_instance_rank
            self._owned[id(parameter)] = (
                max(first, start) - start,
                max(min(first + share, end) - start, 0),
                group.ddp_config.overlap_param_gather,
            )

    def _weight_of(self, module: Any, site: str, name: str, parameter: Tensor) -> PlacedWeight:
        grid, config, traits = self._grid, self._placer.config, self._placer.traits[id(module)]
        expert = traits.kind is Kind.EXPERT
        tensor, data = ("etp", ["edp"]) if expert else ("tp", ["cp", "dp"])
        split = self._placer.splits.get(id(module))
        # Grouped experts are numbered in their parameters' names.
        numbered = re.fullmatch(r"(weight|bias)(\d*)", name)
        grouped = expert and "local_experts" not in site
        if numbered and numbered[2] and grouped and hasattr(module, "num_gemms"):
            name, grouped = f"{numbered[1]}{int(numbered[2]) + traits.expert}", False
        cuts = {}
        if split and numbered and (split.kind == "column" or numbered[1] == "weight"):
            cuts[int(split.kind == "row")] = split.axis
        cut_somehow = traits.kind is Kind.OPAQUE or (
            not cuts and getattr(parameter, "tensor_model_parallel", False) and split is None
        )
        if (
            (cut_somehow and grid.size(tensor) > 1)
            or (grouped and grid.size("tp_ep") > 1)
            or is_dtensor(parameter)
        ):
            return PlacedWeight(site, name, Placement(unknown=True), None)
        axes = weight_axes(parameter.ndim, cuts)
        copies = [] if cuts else [tensor]
        placement = Placement(axes, grid.names(*copies, *data))
        # A fused kernel adds a matrix's gradient to `main_grad`, and hands autograd a dummy.
        fused = config.gradient_accumulation_fusion and parameter.ndim > 1
        if fused or (expert and grid.names(*copies)):
            return PlacedWeight(site, name, placement, None)
        scattered = config.sequence_parallel and traits.kind is not Kind.BATCH_FIRST
        if scattered or traits.kind is Kind.HEADS:
            copies, data = [], copies + data
        term = Placement(axes, grid.names(*copies), grid.names(*data), self._placer.gradient_scale)
        return PlacedWeight(site, name, placement, term)

    def _tie(self, weight: PlacedWeight) -> PlacedWeight:
        """The last stage's copy of a tied embedding takes the embedding's name."""

        def with_stages(groups: str) -> str:
            return ",".join(filter(None, (groups, self._grid.names("embedding"))))

        placement, term = weight.placement, weight.term
        return PlacedWeight(
            re.sub(r"output_layer$", "embedding.word_embeddings", weight.site),
            weight.name,
            placement._replace(replicated_over=with_stages(placement.replicated_over)),
            term and term._replace(partial_over=with_stages(term.partial_over)),
        )

    def parameter(self, parameter: Tensor) -> list[Placed]:
        owned = self._owned.get(id(parameter))
        return self._place(parameter, parameter, owned if owned and owned[2] else None)

    def master(self, parameter: Tensor) -> tuple[Tensor, Tensor] | None:
        if (main := getattr(parameter, "main_param", None)) is None:
            return None
        owned = self._owned.get(id(parameter))
        return main, parameter if owned is None else parameter.view(-1)[owned[0] : owned[1]]

    def beside(self, parameter: Tensor, tensor: Tensor) -> Placed:
        if id(parameter) in self._owned or tensor.shape != parameter.shape:
            return unknown_piece(local_of(tensor))
        return self._place(parameter, tensor, None)[0]

    def gradient(self, parameter: Tensor, gradient: Tensor | None) -> list[Placed]:
        if gradient is not None:
            term = self._weights[id(parameter)].term
            return [] if term is None else [Placed(gradient, term)]
        owned = self._owned.get(id(parameter))
        # A plain optimizer reads `grad`. Megatron's own leave it empty, and read `main_grad`.
        reduced = None if owned else parameter.grad
        reduced = getattr(parameter, "main_grad", None) if reduced is None else reduced
        return [] if reduced is None else self._place(parameter, reduced, owned)

    def _place(
        self, parameter: Tensor, tensor: Tensor, owned: tuple[int, int, bool] | None
    ) -> list[Placed]:
        placement = self._weights[id(parameter)].placement
        if owned is None and placement.unknown:
            return [unknown_piece(local_of(tensor))]
        if owned is None:
            return [Placed(tensor, placement)]
        first, last, _ = owned
        if placement.unknown:
            return [unknown_piece(tensor.reshape(-1)[first:last])]
        # Other ranks' buckets may be cut at other places, so no copy is declared.
        return flat_share(Placed(tensor, placement._replace(replicated_over="")), first, last)
