"""The layout of a Megatron-Core model: TP, SP, CP, PP with virtual stages, DP and EP."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rankscope.layout import Call, Host, Piece, Placement
from rankscope.placements.activations import Split
from rankscope.placements.axes import split_blocks
from rankscope.placements.batch import name_arguments, positional_names
from rankscope.placements.grid import Grid
from rankscope.placements.megatron_activations import Kind, MegatronActivations, Traits
from rankscope.placements.megatron_weights import MegatronWeights
from rankscope.placements.names import class_names, is_within, walk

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


def parallel_state() -> Any:
    """Megatron's module of that name, once the job has made its groups; otherwise None."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state if getattr(state, "_TENSOR_MODEL_PARALLEL_GROUP", None) is not None else None


def config_of(root: Any) -> Any:
    """None unless the model is built of Megatron's modules."""
    for module in root.modules():
        config = getattr(module, "config", None)
        if hasattr(config, "tensor_model_parallel_size") and any(
            cls.__module__.startswith("megatron.core") for cls in type(module).__mro__
        ):
            return config
    return None


def _find_groups(state: Any, config: Any) -> dict[str, list[int]]:
    import torch.distributed as dist

    groups = {}
    for name, description in GROUPS.items():
        group = getattr(state, f"_{description}", None)
        if group is not None and dist.get_rank(group) >= 0:
            groups[name] = list(dist.get_process_group_ranks(group))
    # An expert's rows come from these ranks, in this order.
    sources, slices = groups.get("tp_ep", []), len(groups.get("etp", [])) or 1
    dispatcher = getattr(config, "moe_token_dispatcher_type", None)
    if getattr(config, "num_moe_experts", None) and dispatcher in ("allgather", "alltoall"):
        by_slice = [rank for first in range(slices) for rank in sources[first::slices]]
        groups["expert_sources"] = sources if dispatcher == "allgather" else by_slice
    return groups


class MegatronLayout:
    def __init__(self, host: Host, config: Any) -> None:
        self._host = host
        self._grid = Grid(host, _find_groups(parallel_state(), config))
        self._flow = MegatronActivations(host, self._grid, config)
        self._signatures: dict[int, list[str]] = {}
        self._later_blocks: dict[int, list[weakref.ref[Any]]] = {}
        self._parameters: dict[int, dict[int, Any]] = {}
        self._weights = MegatronWeights(self._grid, self._flow)
        self._stepping = False
        self._grid.describe(
            {
                "placements": "megatron",
                "sp": int(bool(config.sequence_parallel)),
                "virtual_stages": config.virtual_pipeline_model_parallel_size or 1,
            }
        )
        host.when_imported("megatron.core.transformer.moe.router", self._watch_routers)

    def _watch_routers(self, module: Any) -> None:
        """A router returns no logits, and they hold the margins of its choices."""
        routing = module.TopKRouter.routing

        @functools.wraps(routing)
        def watched(router: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
            result = routing(router, logits, *args, **kwargs)
            self._flow.logits = logits.detach(), result[1]
            return result

        module.TopKRouter.routing = watched

    def _watch_optimizers(self) -> None:
        """These step on copies of the weights, after unscaling and clipping the gradients."""
        module = sys.modules.get("megatron.core.optimizer.optimizer")
        classes = [module.MegatronOptimizer] if module else []
        for cls in classes:
            classes += cls.__subclasses__()
            step = vars(cls).get("step")
            if step is not None and not hasattr(step, "rankscope_watches"):
                cls.step = self._around_step(step)

    def _around_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._stepping:
                return step(*args, **kwargs)
            self._host.gradients_reduced()
            self._stepping = True
            try:
                result = step(*args, **kwargs)
            finally:
                self._stepping = False
            self._host.end_step()
            return result

        vars(watched)["rankscope_watches"] = True
        return watched

    def inside_step(self) -> bool:
        return self._stepping

    def continues_model(self, root: Any) -> bool:
        return bool(self._later_blocks.get(id(root)))

    def _rename(self, site: str, container: Any, key: str, child: Any) -> str:
        number = getattr(child, "layer_number", None)
        if key.isdigit() and site.rpartition(".")[2] == "layers" and isinstance(number, int):
            return str(number - 1)
        if key.isdigit() and site.endswith("local_experts"):
            return str(int(key) + self._grid.index("ep") * len(container._modules))
        return key

    def add_model(self, root: Any) -> Iterable[tuple[Any, str]]:
        self._watch_optimizers()
        modules = list(walk(root, self._rename))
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
        parameters = self._parameters[id(root)] = {}
        for module, site, parent in modules:
            held = [block for block, within in blocks if is_within(within, site)]
            traits = self._traits_of(module, site, parent)._replace(
                reads_batch=not held or any(block.pre_process for block in held),
                ends_model=all(block.post_process for block in held),
            )
            # A language model, and its wrappers, take and return the samples first.
            if "LanguageModule" in class_names(module if site else inner):
                traits = traits._replace(kind=Kind.BATCH_FIRST)
            self._flow.forget(module)
            self._flow.traits[id(module)] = traits
            self._find_split(module, site, parent, traits)
            self._weights.find_owned(module)
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in parameters:
                    parameters[id(parameter)] = parameter
                    self._weights.add(module, site, name, parameter, traits, tied=tied)
        return [(module, site) for module, site, _ in modules]

    def _traits_of(self, module: Any, site: str, parent: Any) -> Traits:
        classes, name = class_names(module), site.rpartition(".")[2]
        outer = self._flow.traits.get(id(parent), Traits())
        if name == "experts" and hasattr(parent, "local_expert_indices"):
            return Traits(Kind.EXPERT, expert=parent.local_expert_indices[0])
        if outer.kind is Kind.EXPERT:
            return Traits(Kind.EXPERT, expert=int(name) if name.isdigit() else outer.expert)
        if "IdentityOp" in classes:
            return Traits(Kind.IDLE)
        mixer = type(parent).__module__.startswith("megatron.core.ssm") and hasattr(
            parent, "in_proj"
        )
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

    def _find_split(self, module: Any, site: str, parent: Any, traits: Traits) -> None:
        group = "etp" if traits.kind is Kind.EXPERT else "tp"
        weight = module._parameters.get("weight", module._parameters.get("weight0"))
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
        self._flow.splits[id(module)] = Split(kind, axis, group)

    def parameters(self, root: Any) -> Iterable[tuple[Any, str, str]]:
        for parameter in self._parameters.pop(id(root)).values():
            yield parameter, *self._weights.site_and_name(parameter)

    def holds(self, parameter: Any) -> bool:
        return self._weights.holds(parameter)

    def begin_microbatch(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        names = self._signatures.get(id(call.module), [])
        self._flow.arguments = name_arguments(names, args, kwargs)
        blocks = self._later_blocks.get(id(call.module), [])
        received = getattr(blocks[0](), "input_tensor", None) if blocks else None
        self._flow.begin_stage(
            call.module, received, {**dict(zip(names, args, strict=False)), **kwargs}
        )

    def activation(self, call: Call, name: str, tensor: Any) -> Piece | None:
        return self._flow.activation(call, name, tensor)

    def activation_gradient(
        self, call: Call, name: str, forward: Placement, gradient: Any
    ) -> Piece | None:
        return self._flow.gradient(forward, gradient)

    def parameter(self, parameter: Any) -> Piece | list[Piece] | None:
        return self._weights.parameter(parameter)

    def gradient(self, parameter: Any, gradient: Any | None) -> Piece | list[Piece] | None:
        return self._weights.gradient(parameter, gradient)

    def vocabulary(self, module: Any) -> int | None:
        if class_names(module).isdisjoint(("VocabParallelEmbedding", "Embedding")):
            return None
        padded = int(module.num_embeddings)
        # Only the training script's tokenizer knows where the padding begins.
        settings = sys.modules.get("megatron.training.global_vars")
        real = getattr(getattr(settings, "_GLOBAL_TOKENIZER", None), "vocab_size", None)
        words = hasattr(module, "vocab_start_index")
        return min(real, padded) if words and isinstance(real, int) else padded

    def end_step(self) -> None:
        self._flow.end_step()
