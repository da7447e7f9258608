"""A small language model and its training loop, written as a user would."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, LENGTH, BATCH, STEPS = 50, 32, 2, 10, 12, 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def attend(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(self.attend(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def apply_block(self, block, x):
        return block(x)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.apply_block(block, x)
        return self.head(x)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ddp(model, **options):
    dist.init_process_group("gloo")
    return nn.parallel.DistributedDataParallel(model, **options)


def whole_batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (BATCH, LENGTH), generator=generator)


def batch(step):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return whole_batch(step)[rank() :: ranks].contiguous()


def cross_entropy(logits, tokens, **options):
    logits = logits[:, :-1].flatten(0, 1).float()
    return functional.cross_entropy(logits, tokens[:, 1:].flatten(), **options)


def train(model, loss_of=None, after_step=None, optimizer=None):
    """Returns the losses. `loss_of(step)` replaces the forward pass."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    losses = []
    for step in range(STEPS):
        loss = loss_of(step) if loss_of else cross_entropy(model(batch(step)), batch(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if after_step:
            after_step(step)
    return losses


def plain():
    return train(Model())
