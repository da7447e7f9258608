"""megatron_job.py as it is, or with one habit or mistake that real Megatron jobs have."""

import sys

import torch

from tests.pytorch.layouts import megatron_job as job
from tests.pytorch.layouts.planted import plant


def state():
    from megatron.core import parallel_state

    return parallel_state


def after(owner, name, change):
    """Passes the result of `owner.name` through `change`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def blind_stages():
    """Only the first stage gets tokens, and only the last gets labels."""
    forward_step = job.forward_step

    def blinded(batches, model):
        def call(tokens, positions, mask, labels):
            first, last = state().is_pipeline_first_stage(), state().is_pipeline_last_stage()
            tokens, positions = (tokens, positions) if first else (None, None)
            return model(tokens, positions, mask, labels=labels if last else None)

        return forward_step(batches, call)

    job.forward_step = blinded


def identical_prompts():
    """All samples are equal but for their last label, which is no input of the model."""

    def repeat(batches):
        prompt = torch.arange(job.SEQUENCE).expand(job.MICRO_BATCH, -1)
        return [torch.cat([prompt, batch[:, -1:]], dim=1) for batch in batches]

    after(job, "micro_batches", repeat)


def loss_times_tp():
    def scaled(result):
        output, mean_loss = result
        size = state().get_tensor_model_parallel_world_size()
        return output, lambda losses: mean_loss(losses * size)

    after(job, "forward_step", scaled)


def expert_gradients_times_ep():
    def scale_after_reduction(model):
        def scale(loss):
            for name, parameter in model.named_parameters():
                if "local_experts" in name:
                    parameter.main_grad *= state().get_expert_model_parallel_world_size()
            return loss

        after(job, "global_loss", scale)
        return model

    after(job, "build_model", scale_after_reduction)


def norms_not_summed_over_tp():
    def unmark(model):
        model.decoder.layers[1].pre_mlp_layernorm.weight.sequence_parallel = False
        return model

    after(job, "build_model", unmark)


def reduced_twice():
    def reduce_again(model):
        from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as reduce

        after(model.decoder.layers[2].mlp.linear_fc2, "forward", lambda y: (reduce(y[0]), y[1]))
        return model

    after(job, "build_model", reduce_again)


def gate_and_up_swapped():
    """As a converter does that cuts the fused matrix without regard to its halves."""
    initialise = job.initialise_by_name

    def load(model):
        initialise(model)
        if state().get_tensor_model_parallel_rank() == 1:
            weight = model.decoder.layers[1].mlp.linear_fc1.weight
            weight.data = weight.data.roll(len(weight) // 2, 0)

    job.initialise_by_name = load


def tied_gradients_not_summed():
    finalize = sys.modules["megatron.core.distributed.finalize_model_grads"]
    finalize._allreduce_word_embedding_grads = lambda *args, **kwargs: None


def expert_rows_reversed():
    """The second expert-parallel rank sorts the tokens that it received the wrong way round."""

    def reverse(model):
        if state().get_expert_model_parallel_rank() == 1:
            experts = model.decoder.layers[1].mlp.experts
            experts.register_forward_pre_hook(lambda _, args: (args[0].flip(0), *args[1:]))
        return model

    after(job, "build_model", reverse)


def train(flags="", change=None, fault=None):
    if fault:
        after(job, "build_model", lambda model: plant(model, *fault) or model)
    if change is not None:
        globals()[change]()
    sys.argv = ["megatron_job.py", "--steps", "2", *flags.split()]
    job.main()
