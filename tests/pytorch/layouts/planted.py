"""A small error in one module of one rank, to show that `equivalent` could have been otherwise."""

import torch
import torch.distributed as dist


def plant(model, rank, site, phase, factor):
    """Scales the module's first result, or the gradient that it passes on."""
    if dist.get_rank() != rank:
        return
    module = model.get_submodule(site)
    forward = module.forward

    def wrong_result(*args, **kwargs):
        result = forward(*args, **kwargs)
        return result * factor if torch.is_tensor(result) else (result[0] * factor, *result[1:])

    def wrong_gradient(x, *args, **kwargs):
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient * factor)
        return forward(x, *args, **kwargs)

    module.forward = wrong_result if phase == "forward" else wrong_gradient
