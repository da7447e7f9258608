"""Public bugs as ordinary programs. Each takes `bug`, and is healthy without it."""

import ctypes
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.pytorch.healthy_jobs import a_pipeline_schedule
from tests.pytorch.tiny import (
    BATCH,
    LENGTH,
    STEPS,
    VOCABULARY,
    WIDTH,
    Model,
    batch,
    cross_entropy,
    ddp,
    rank,
    train,
    whole_batch,
)


class Expected(NamedTuple):
    world: int
    command: str
    kind: str
    ranks: list
    step: int
    phase: str | None
    site: str
    says: str = ""


BUGS = {}


def found(*args, **kwargs):
    def register(program):
        BUGS[program] = Expected(*args, **kwargs)
        return program

    return register


class Clock:
    """Counts a model's forward passes."""

    def __init__(self, model):
        self.step = -1
        model.register_forward_pre_hook(lambda *_: setattr(self, "step", self.step + 1))

    def at(self, own_rank, step):
        return (rank(), self.step) == (own_rank, step)


@found(2, "explain", "index-out-of-range", [1], 1, "forward", "embedding", "50256 at sample 5, pos")
def data_from_another_tokenizer(bug):
    model = ddp(Model())

    def loss_of(step):
        tokens = batch(step)
        if bug and (rank(), step) == (1, 1):
            tokens[2, 7] = 50256
        return cross_entropy(model(tokens), tokens)

    return train(model, loss_of)


@found(2, "explain", "non-finite", [1], 1, "forward", "loss")
def a_rank_divides_by_its_own_count_of_no_tokens(bug):
    model = ddp(Model())

    def loss_of(step):
        losses = cross_entropy(model(batch(step)), batch(step), reduction="none")
        mask = torch.full_like(losses, (rank(), step) != (1, 1))
        count = mask.sum()
        if not bug:
            dist.all_reduce(count)
        return (losses * mask).sum() / count

    return train(model, loss_of)


def train_with_labels(change):
    model = ddp(Model())

    def loss_of(step):
        labels = batch(step)
        labels[:, :3] = -100
        if (rank(), step) == (1, 1):
            change(labels)
        return cross_entropy(model(batch(step)), labels)

    return train(model, loss_of)


@found(2, "explain", "non-finite", [1], 1, "forward", "loss", "no counted token")
def truncation_leaves_only_the_prompts(bug):
    return train_with_labels(lambda labels: labels[not bug :].fill_(-100))


@found(2, "explain", "index-out-of-range", [1], 1, "forward", "loss", "Label -1 at index 8 of")
def padding_is_labelled_minus_one(bug):
    return train_with_labels(lambda labels: labels[:, -1].fill_(-1 if bug else -100))


@found(2, "explain", "non-finite", [1], 1, "forward", "0.mlp.0")
def a_later_stage_sends_nan_back(bug):
    def spoil(stage, step):
        if bug and (rank(), step) == (1, 1):
            stage[0].mlp[0].register_forward_hook(lambda _, __, y: y / 0)

    return a_pipeline_schedule(spoil)


@found(2, "explain", "non-finite", [0], 2, "forward", "blocks.1.attn", "NaN")
def a_fully_masked_row(bug):
    model = Model()
    clock = Clock(model)

    def attend(query, key, value):
        hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        hidden[:, 0] = clock.at(0, 2)  # Left padding, which leaves the first query no key.
        floor = -torch.inf if bug else -1e9
        return (query @ key.mT).masked_fill(hidden, floor).softmax(-1) @ value

    model.blocks[1].attn.attend = attend
    return train(ddp(model))


@found(2, "explain", "non-finite", [1], 1, "backward", "blocks.0.mlp.1")
def the_root_of_zero_has_no_gradient(bug):
    model = Model()
    clock = Clock(model)

    class SignedRoot(nn.Module):
        def forward(self, x):
            x = x * (not clock.at(1, 1))
            return x.sign() * (x.abs() + (0 if bug else 1e-6)).sqrt()

    model.blocks[0].mlp[1] = SignedRoot()
    return train(ddp(model))


@found(2, "explain", "non-finite", [1], 2, "forward", "blocks.1.mlp.2", "overflows fp16")
def an_activation_leaves_the_range_of_fp16(bug):
    model = Model()
    clock = Clock(model)
    mlp = model.blocks[1].mlp
    nn.init.constant_(mlp[2].weight, 0.5)
    mlp[1].register_forward_hook(lambda _, __, y: y * (2e4 if bug and clock.at(1, 2) else 1))
    model = ddp(model)

    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            return cross_entropy(model(batch(step)), batch(step))

    return train(model, loss_of)


@found(3, "explain", "non-finite", [2], 1, "forward", "blocks.0.mlp")
def a_nan_is_all_reduced_before_any_module_returns_it(bug):
    model = Model()
    clock = Clock(model)

    class Centred(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            counted = y.detach()[: 0 if bug and clock.at(2, 1) else None]
            mean = counted.mean((0, 1))
            dist.all_reduce(mean)
            return y - mean / 3

    model.blocks[0].mlp = Centred(*model.blocks[0].mlp)
    return train(ddp(model))


class Statistics(nn.Module):
    """Sums a statistic over the ranks, as a load balancer would."""

    def __init__(self, size_of):
        super().__init__()
        self.size_of = size_of

    def forward(self, x):
        if size := self.size_of():
            dist.all_reduce(x.detach().flatten()[:size].clone())
        return x


@found(3, "explain", "collective-mismatch", [1], 1, "forward", "blocks.0.mlp.3", "skipped")
def one_rank_skips_a_collective(bug):
    model = Model()
    clock = Clock(model)
    model.blocks[0].mlp.append(Statistics(lambda: 0 if bug and clock.at(1, 1) else 15))
    return train(ddp(model))


@found(3, "explain", "collective-mismatch", [2], 1, "forward", "blocks.0.mlp.3", "sizes")
def one_rank_sends_14_elements_and_the_others_15(bug):
    model = Model()
    clock = Clock(model)
    model.blocks[0].mlp.append(Statistics(lambda: 14 if bug and clock.at(2, 1) else 15))
    return train(ddp(model))


@found(2, "explain", "contract", [0, 1], 1, "data", "batch", "same tokens")
def replicas_read_the_same_data(bug):
    model = ddp(Model())

    def loss_of(step):
        tokens = whole_batch(step)[: BATCH // 2] if bug else batch(step)
        return cross_entropy(model(tokens), tokens)

    return train(model, loss_of)


@found(3, "explain", "update", [0], 0, "optimizer", "optimizer", "learning rate")
def only_the_first_rank_schedules_its_learning_rate(bug):
    model = ddp(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if rank() == 0 or not bug:
        torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    return train(model, optimizer=optimizer)


@found(3, "explain", "replica-mismatch", [0], 2, "optimizer", "head")
def only_the_first_rank_clamps_a_weight(bug):
    model = ddp(Model())

    def clamp(step):
        if step == 1 and (rank() == 0 or not bug):
            model.module.head.weight.data.clamp_(-0.1, 0.1)

    return train(model, after_step=clamp)


@found(1, "explain", "replica-mismatch", [0], 0, "forward", "blocks.1.mlp.1", "Recomputing")
def recomputation_draws_other_dropout(bug):
    model = Model()
    model.blocks[1].mlp[1] = nn.Dropout(0.5)
    model.apply_block = lambda block, x: checkpoint(
        block, x, use_reentrant=False, preserve_rng_state=not bug
    )
    return train(model)


class Packed(Model):
    """Takes boundaries and a loss mask, and hands them on to the modules that use them."""

    class Kernel(nn.Module):
        def forward(self, x, cu_seqlens):
            parts = x.flatten(0, 1).split(cu_seqlens.diff().tolist())
            return torch.cat([part - part.mean(0) for part in parts]).view_as(x)

    class Loss(nn.Module):
        def forward(self, logits, tokens, loss_mask):
            losses = cross_entropy(logits, tokens, reduction="none")
            return (losses * loss_mask[:, 1:].flatten()).mean()

    def __init__(self, meddle):
        super().__init__()
        self.kernel, self.loss, self.meddle = self.Kernel(), self.Loss(), meddle

    def forward(self, tokens, cu_seqlens, loss_mask):
        x = self.blocks[1](self.blocks[0](self.embedding(tokens)))
        x = self.kernel(x, self.meddle(cu_seqlens, loss_mask))
        return self.loss(self.head(x), tokens, loss_mask)


def train_packed(meddle):
    model = ddp(Packed(meddle))

    def loss_of(step):
        tokens = batch(step)
        boundaries = torch.arange(0, tokens.numel() + 1, LENGTH // 2, dtype=torch.int32)
        return model(tokens, boundaries, torch.ones(tokens.shape))

    return train(model, loss_of)


@found(2, "explain", "contract", [1], 0, "forward", "kernel", "cu_seqlens")
def packed_samples_attend_to_each_other(bug):
    return train_packed(lambda given, _: given[::2] if bug and rank() == 1 else given.clone())


@found(2, "explain", "contract", [1], 0, "forward", "loss", "loss mask")
def the_loss_mask_is_used_as_scratch(bug):
    def meddle(boundaries, loss_mask):
        scratch = loss_mask if bug and rank() == 1 else torch.empty_like(loss_mask)
        scratch[0].normal_()
        return boundaries

    return train_packed(meddle)


@found(3, "explain", "crash", [1], 1, "forward", "blocks.1.attn", "SIGSEGV")
def one_rank_crashes_in_a_kernel(bug):
    model = Model()
    clock = Clock(model)
    attend = model.blocks[1].attn.attend

    def native_kernel(*heads):
        if bug and clock.at(1, 1):
            ctypes.string_at(8)
        return attend(*heads)

    model.blocks[1].attn.attend = native_kernel
    return train(ddp(model))


@found(2, "explain", "exception", [1], 2, "forward", "blocks.0.attn_norm", "normalized_shape")
def one_rank_raises(bug):
    model = Model()
    clock = Clock(model)
    model.apply_block = lambda block, x: block(x[..., 1:] if bug and clock.at(1, 2) else x)
    return train(ddp(model))


@found(3, "explain", "hang", [2], 1, "backward", "blocks.0.mlp.1")
def one_rank_hangs_in_its_backward_pass(bug):
    model = Model()
    clock = Clock(model)

    class Stall(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            time.sleep(600 * (bug and clock.at(2, 1)))
            return gradient

    model.blocks[0].mlp[1].forward = lambda x: functional.gelu(Stall.apply(x))
    return train(ddp(model))


@found(1, "explain", "no-backend", [0], 0, "forward", "blocks.0.attn", "flash")
def the_requested_attention_has_no_dropout(bug):
    model = Model()

    def attend(*heads):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(*heads, dropout_p=0.1 * bug)

    model.blocks[0].attn.attend = attend
    return train(model)


def accumulate(model, wipe=False, clipped=None, divisor=2):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(STEPS):
        for index, tokens in enumerate(batch(step).chunk(2)):
            if index == 0 or wipe:
                optimizer.zero_grad()
            loss = cross_entropy(model(tokens), tokens) / divisor
            loss.backward()
            losses.append(loss.item())
        nn.utils.clip_grad_norm_((clipped or model).parameters(), 0.5)
        optimizer.step()
    return losses


@found(2, "diff", "divergence", [0, 1], 0, "backward", "head")
def accumulation_is_wiped(bug):
    return accumulate(ddp(Model()), wipe=bug)


@found(2, "diff", "divergence", [0, 1], 0, "optimizer", "optimizer", "total_norm")
def the_gradient_norm_omits_parameters(bug):
    model = ddp(Model())
    return accumulate(model, clipped=model.module.blocks if bug else None)


@found(2, "diff", "divergence", [0, 1], 0, "forward", "loss", "0.500 times")
def the_loss_is_divided_by_the_world_size_again(bug):
    return accumulate(ddp(Model()), divisor=4 if bug else 2)


@found(2, "diff", "divergence", [0, 1], 0, None, "embedding", "another order")
def a_checkpoint_is_loaded_with_its_shards_swapped(bug):
    model = Model()
    shards = list(model.embedding.weight.detach().chunk(2))
    loaded = torch.cat(shards[::-1] if bug else shards).view(VOCABULARY, WIDTH)
    model.embedding.load_state_dict({"weight": loaded})
    return train(ddp(model))
