"""Finds out from DDP, FSDP and DTensor parameters which ranks share the data and the weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rankscope.placements.dtensor import is_dtensor, ranks_along
from rankscope.placements.names import class_names


@dataclass
class Wrapping:
    """Ranks and parameter ids."""

    data: list[int] = field(default_factory=list)
    tensor: list[int] = field(default_factory=list)
    # Those whose gradients a wrapper averages over `data`.
    averaged: set[int] = field(default_factory=set)
    # Flattened, or exempted from the wrapper's care.
    opaque: set[int] = field(default_factory=set)
    # The mesh dimension of `tensor`, for each parameter that lies on one.
    tensor_dimension: dict[int, int] = field(default_factory=dict)


def _ranks_of(group: Any) -> list[int]:
    import torch.distributed as dist

    return list(dist.get_process_group_ranks(group))


def _fsdp_meshes(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    groups = [state._fsdp_param_group] if groups is None else groups
    return [group.mesh_info for group in groups if group is not None]


def find_wrapping(root: Any) -> Wrapping:
    found = Wrapping()
    for module in root.modules():
        classes = class_names(module)
        data: list[int] = []
        if "FSDPModule" in classes:
            for info in _fsdp_meshes(module):
                both = (info.replicate_mesh_dim, info.shard_mesh_dim)
                ranks = ranks_along(info.mesh, [i for i in both if i is not None])
                data = max(data, ranks, key=len)
            found.averaged.update(id(p) for p in module.parameters() if is_dtensor(p))
        elif "DistributedDataParallel" in classes and hasattr(module, "process_group"):
            data = _ranks_of(module.process_group)
            for name, parameter in module.module.named_parameters():
                ignored = name in module.parameters_to_ignore
                (found.opaque if ignored else found.averaged).add(id(parameter))
        elif "FullyShardedDataParallel" in classes:
            data = _ranks_of(module.process_group)
            found.opaque.update(map(id, module.parameters()))
        found.data = max(found.data, data, key=len)

    along: dict[Any, tuple[int, list[int]] | None] = {}
    for parameter in filter(is_dtensor, root.parameters()):
        mesh = parameter.device_mesh
        if mesh not in along:
            lines = ((i, ranks_along(mesh, [i])) for i in range(mesh.ndim))
            others = [line for line in lines if len(set(line[1]) - set(found.data)) > 0]
            along[mesh] = next((line for line in reversed(others) if len(line[1]) > 1), None)
        if (line := along[mesh]) is not None:
            found.tensor_dimension[id(parameter)], found.tensor = line
    return found
