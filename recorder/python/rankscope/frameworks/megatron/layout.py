"""The layout of a Megatron-Core model: TP, SP, CP, PP with virtual stages, DP and EP."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..._conventions import EXPERT_SOURCES_GROUP, LayoutKeys
from ..._imports import find_imported
from ..._interface import Host, Layout, Model, NamedParameter
from ..._torch_private import children_of, own_parameters
from ...layout import ModuleCall, Placed, Placement
from ...placements.activations import Split
from ...placements.axes import split_blocks
from ...placements.batch import Batch, TokenShape, name_arguments, positional_names
from ...placements.grid import Grid
from ...placements.names import class_names, is_within, walk
from .activations import Kind, MegatronActivations, Traits
from .weights import MegatronWeights

# Each group's name here, and how Megatron describes it.
GROUPS = {
    "tp": "TENSOR_MODEL_PARALLEL_GROUP",
    "cp": "CONTEXT_PARALLEL_GROUP",
    "dp": "DATA_PARALLEL_GROUP",
    "pp": "PIPELINE_MODEL_PARALLEL_GROUP",
    "ep": "EXPERT_MODEL_PARALLEL_GROUP",
    "etp": "EXPERT_TENSOR_PARALLEL_GROUP",
    "edp": "EXPERT_DATA_PARALLEL_GROUP",
    "tp_ep": "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP",
    "dp_cp": "DATA_PARALLEL_GROUP_WITH_CP",
    "embedding": "EMBEDDING_GROUP",
}


def _group(name: str) -> dist.ProcessGroup | None:
    return find_imported(f"megatron.core.parallel_state._{GROUPS[name]}")


def _config_of(root: nn.Module) -> Any:
    """None unless the model is built of Megatron's modules."""
    for module in root.modules():
        config = getattr(module, "config", None)
        if hasattr(config, "tensor_model_parallel_size") and any(
            cls.__module__.startswith("megatron.core") for cls in type(module).__mro__
        ):
            return config
    return None


def _find_groups(config: Any) -> dict[str, list[int]]:
    groups = {}
    for name in GROUPS:
        group = _group(name)
        if group is not None and dist.get_rank(group) >= 0:
            groups[name] = list(dist.get_process_group_ranks(group))
    # An expert's rows come from these ranks, in this order.
    sources, slices = groups.get("tp_ep", []), len(groups.get("etp", [])) or 1
    dispatcher = getattr(config, "moe_token_dispatcher_type", None)
    if getattr(config, "num_moe_experts", None) and dispatcher in ("allgather", "alltoall"):
        by_slice = [rank for first in range(slices) for rank in sources[first::slices]]
        groups[EXPERT_SOURCES_GROUP] = sources if dispatcher == "allgather" else by_slice
    return groups


class MegatronLayout(Layout):
    precedence = 2

    @staticmethod
    def describes_process() -> bool:
        return _group("tp") is not None

    @staticmethod
    def fits(host: Host, root: nn.Module) -> bool:
        return root is not None and _group("tp") is not None and _config_of(root) is not None

    def __init__(self, host: Host, root: nn.Module) -> None:
        config = _config_of(root)
        self._host = host
        self._grid = Grid(host, _find_groups(config))
        self._placer = MegatronActivations(host, self._grid, config)
        self._signatures: dict[int, list[str]] = {}
        self._later_blocks: dict[int, list[weakref.ref[Any]]] = {}
        self._weights = MegatronWeights(self._grid, self._placer)
        self._grid.describe(
            {
                LayoutKeys.PLACEMENTS: "megatron",
                "sp": int(bool(config.sequence_parallel)),
                "virtual_stages": config.virtual_pipeline_model_parallel_size or 1,
            }
        )

    def continues_model(self, root: nn.Module) -> bool:
        return bool(self._later_blocks.get(id(root)))

    def _rename(self, site: str, container: nn.Module, key: str, child: nn.Module) -> str:
        number = getattr(child, "layer_number", None)
        if key.isdigit() and site.rpartition(".")[2] == "layers" and isinstance(number, int):
            return str(number - 1)
        if key.isdigit() and site.endswith("local_experts"):
            return str(int(key) + self._grid.index("ep") * len(children_of(container)))
        return key

    def add_model(self, root: nn.Module) -> Model:
        modules = walk(root, self._rename, self._host.frameworks.wrappers)
        inner = [module for module, site, _ in modules if not site][-1]
        self._signatures[id(root)] = positional_names(inner)
        blocks = [
            (m, site)
            for m, site, _ in modules
            if hasattr(m, "input_tensor")
            and all(hasattr(m, flag) for flag in ("layers", "pre_process", "post_process"))
        ]
        self._later_blocks[id(root)] = [weakref.ref(m) for m, _ in blocks if not m.pre_process]
        tied = getattr(inner, "share_embeddings_and_output_weights", False)
        named: dict[int, NamedParameter] = {}
        for module, site, parent in modules:
            held = [block for block, within in blocks if is_within(within, site)]
            traits = self._traits_of(module, site, parent)._replace(
                reads_batch=not held or any(block.pre_process for block in held),
                ends_model=all(block.post_process for block in held),
            )
            # A language model, and its wrappers, take and return the samples first.
            if "LanguageModule" in class_names(module if site else inner):
                traits = traits._replace(kind=Kind.BATCH_FIRST)
            self._placer.forget(module)
            self._placer.traits[id(module)] = traits
            self._find_split(module, site, parent, traits)
            self._weights.find_owned(module)
            for name, parameter in own_parameters(module).items():
                if parameter is not None and id(parameter) not in named:
                    names = self._weights.add(module, site, name, parameter, tied)
                    named[id(parameter)] = parameter, *names
        return [(module, site) for module, site, _ in modules], list(named.values())

    def _traits_of(self, module: nn.Module, site: str, parent: nn.Module) -> Traits:
        classes, name = class_names(module), site.rpartition(".")[2]
        outer = self._placer.traits.get(id(parent), Traits())
        if name == "experts" and hasattr(parent, "local_expert_indices"):
            return Traits(Kind.EXPERT, expert=parent.local_expert_indices[0])
        if outer.kind is Kind.EXPERT:
            return Traits(Kind.EXPERT, expert=int(name) if name.isdigit() else outer.expert)
        if "IdentityOp" in classes:
            return Traits(Kind.IDLE)
        in_ssm = type(parent).__module__.startswith("megatron.core.ssm")
        mixer = in_ssm and hasattr(parent, "in_proj")
        if outer.kind is Kind.OPAQUE or (mixer and self._grid.size("tp") > 1):
            return Traits(Kind.OPAQUE)
        per_head = name in ("q_layernorm", "k_layernorm") and hasattr(parent, "linear_qkv")
        if name == "core_attention" or per_head or outer.kind is Kind.HEADS:
            return Traits(Kind.HEADS)
        if "Router" in classes:
            return Traits(Kind.ROUTER)
        if any("Rotary" in cls for cls in classes):
            return Traits(Kind.ROTARY)
        lookup = not classes.isdisjoint(("VocabParallelEmbedding", "Embedding"))
        if lookup and not getattr(module, "reduce_scatter_embeddings", False):
            return Traits(Kind.BATCH_FIRST)
        return Traits()

    def _find_split(self, module: nn.Module, site: str, parent: nn.Module, traits: Traits) -> None:
        group = "etp" if traits.kind is Kind.EXPERT else "tp"
        weight = own_parameters(module).get("weight", own_parameters(module).get("weight0"))
        if self._grid.size(group) == 1 or weight is None or weight.ndim != 2:
            return
        classes = " ".join(class_names(module))
        blocks = 1
        if "ColumnParallel" in classes:
            kind, width = "column", weight.shape[0]
            gated = getattr(getattr(parent, "config", None), "gated_linear_unit", False)
            fused = 2 if gated and site.endswith("linear_fc1") else 1
            blocks = max(fused, getattr(weight, "partition_stride", 1))
        elif "RowParallel" in classes:
            kind, width = "row", weight.shape[1]
        elif "VocabParallelEmbedding" in classes:
            kind, width = "vocabulary", weight.shape[0]
        else:
            return
        widths = [width // blocks] * blocks
        axis = split_blocks(widths, self._grid.size(group), self._grid.index(group))
        self._placer.splits[id(module)] = Split(kind, axis, group)

    def holds(self, parameter: Tensor) -> bool:
        return self._weights.holds(parameter)

    def begin_microbatch(
        self, call: ModuleCall, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        names = self._signatures.get(id(call.module), [])
        self._placer.arguments = name_arguments(names, args, kwargs)
        blocks = self._later_blocks.get(id(call.module), [])
        received = getattr(blocks[0](), "input_tensor", None) if blocks else None
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        self._placer.begin_stage(call.module, received, arguments)

    def activation(self, call: ModuleCall, name: str, tensor: Tensor) -> Placed | None:
        return self._placer.activation(call, name, tensor)

    def activation_gradient(
        self, call: ModuleCall, name: str, forward: Placement, gradient: Tensor
    ) -> Placed:
        return self._placer.gradient(forward, gradient)

    def parameter(self, parameter: Tensor) -> list[Placed]:
        return self._weights.parameter(parameter)

    def master(self, parameter: Tensor) -> tuple[Tensor, Tensor] | None:
        return self._weights.master(parameter)

    def beside(self, parameter: Tensor, tensor: Tensor) -> Placed:
        return self._weights.beside(parameter, tensor)

    def gradient(self, parameter: Tensor, gradient: Tensor | None) -> list[Placed]:
        return self._weights.gradient(parameter, gradient)

    def is_router(self, module: nn.Module) -> bool:
        return self._placer.traits.get(id(module), Traits()).kind is Kind.ROUTER

    def tokens_of(self, shape: Sequence[int]) -> tuple[Batch, TokenShape] | None:
        return self._placer.tokens_of(shape, sequence_first=True)

    def batch(self) -> Batch | None:
        return self._placer.batch

    def vocabulary(self, module: nn.Module) -> int | None:
        if class_names(module).isdisjoint(("VocabParallelEmbedding", "Embedding")):
            return None
        padded = int(module.num_embeddings)
        # Only the training script's tokenizer knows where the padding begins.
        tokenizer = find_imported("megatron.training.global_vars._GLOBAL_TOKENIZER")
        real = getattr(tokenizer, "vocab_size", None)
        words = hasattr(module, "vocab_start_index")
        return min(real, padded) if words and isinstance(real, int) else padded

    def end_step(self) -> None:
        self._placer.end_step()
