"""Adds Megatron and Transformers to what the server of `launch` imports before it forks."""

import importlib
import importlib.util
import os
import sys
import types
import warnings
from unittest import mock

# As megatron_job.py has it while it imports Megatron. Its changes to torch stay in each rank.
if importlib.util.find_spec("triton") is None:
    name = "megatron.core.transformer.moe.ops.paged_stash"
    sys.modules[name] = kernels = types.ModuleType(name)
    kernels.GLOBAL_BLOCK_SIZE = None
    kernels.paged_stash_copy_kernel = kernels.paged_stash_pop_kernel = None

with warnings.catch_warnings(), mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
    warnings.simplefilter("ignore")
    for name in (
        "megatron.core.models.gpt.gpt_layer_specs",
        "megatron.core.optimizer",
        "megatron.core.pipeline_parallel",
        "transformers.models.llama.modeling_llama",
    ):
        importlib.import_module(name)
