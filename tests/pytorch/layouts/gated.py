"""A small transformer with a choice of rectifier, and faults that are no common factor."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tests.pytorch.layouts.hugging_face import sum_products_in_halves
from tests.pytorch.layouts.planted import plant

VOCAB, WIDTH, SEQUENCE, BATCH = 100, 64, 32, 16
RECTIFIERS = {
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "in place": lambda: nn.ReLU(inplace=True),
    "hardtanh": nn.Hardtanh,
}
# As a group's last owner, DDP joins gloo's threads while it holds the GIL that they need.
KEPT_GROUPS = []


class Block(nn.Module):
    def __init__(self, rectifier):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.post_attention_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = RECTIFIERS[rectifier]()
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1))
        return x + self.down(self.act(self.up(self.post_attention_norm(x))))


class Model(nn.Module):
    def __init__(self, rectifier, pooled):
        super().__init__()
        self.pooled = pooled
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(Block(rectifier), Block(rectifier))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        x = self.norm(self.blocks(self.embedding(tokens)))
        return self.head(x[:, :1] if self.pooled else x)


def train(
    rectifier="gelu",
    dtype="float32",
    pooled=False,
    batch=BATCH,
    other_kernels=False,
    fault=None,
    slow_bias=False,
):
    dist.init_process_group("gloo")
    KEPT_GROUPS.append(dist.group.WORLD)
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    if other_kernels:
        sum_products_in_halves()
    model = Model(rectifier, pooled).to(getattr(torch, dtype))
    if fault:
        plant(model, *fault)
    groups = [{"params": [weight]} for weight in model.parameters()]
    for group, (name, _) in zip(groups, model.named_parameters(), strict=True):
        group["lr"] = 5e-3 if slow_bias and name.endswith("qkv.bias") else 1e-2
    optimizer = torch.optim.SGD(groups)
    tokens, labels = torch.randint(VOCAB, (2, batch, SEQUENCE))[:, rank::size]
    wrapped = nn.parallel.DistributedDataParallel(model)
    logits = wrapped(tokens).float()
    functional.cross_entropy(logits.mT, labels[:, : logits.shape[1]]).backward()
    optimizer.step()
    dist.destroy_process_group()
