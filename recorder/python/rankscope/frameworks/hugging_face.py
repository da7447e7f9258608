"""Hugging Face's Transformers, whose models are placed as plain PyTorch's."""

from typing import Any

import torch

from .._conventions import TensorNames
from .._interface import Framework, StepCounter
from ..layout import OperationClass


def _expert_rows(experts: torch.nn.Module, choices: torch.Tensor) -> Any:
    implementation = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    if implementation == "batched_mm":
        return torch.arange(choices.numel(), device=choices.device).view_as(choices)
    if implementation == "grouped_mm":
        # The very sort that the experts use, since it need not be stable.
        return choices.reshape(-1).sort().indices.argsort().view_as(choices)
    return None


def _steps_done(_handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> int:
    return int(state.global_step)


FRAMEWORK = Framework(
    packages=("accelerate", "transformers"),
    step_counters=(
        StepCounter(
            "transformers.trainer_callback", "CallbackHandler", "on_train_begin", _steps_done
        ),
    ),
    transposed_layers=("Conv1D",),
    whole_embeddings=("transformers.",),
    top_k_attributes=("num_experts_per_tok",),
    expert_row_finders=(_expert_rows,),
    operation_classes={
        "transformers.activations.ClippedGELUActivation": OperationClass.SMOOTH_RELU
    },
    checked_arguments={"cu_seq_lens_q": TensorNames.CU_SEQLENS},
)
