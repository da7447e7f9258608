"""Hugging Face's Transformers, whose models are placed as plain PyTorch's."""

from .._conventions import TensorNames
from .._interface import Framework
from ..layout import OperationClass

FRAMEWORK = Framework(
    packages=("accelerate", "transformers"),
    transposed_layers=("Conv1D",),
    whole_embeddings=("transformers.",),
    top_k_attributes=("num_experts_per_tok",),
    operation_classes={
        "transformers.activations.ClippedGELUActivation": OperationClass.SMOOTH_RELU
    },
    checked_arguments={"cu_seq_lens_q": TensorNames.CU_SEQLENS},
)
