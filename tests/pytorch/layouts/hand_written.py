"""A small GPT with data, context, tensor and pipeline parallelism written by hand."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tests.pytorch.layouts.planted import plant

LAYERS, HIDDEN, HEADS, VOCAB, SEQUENCE, BATCH = 2, 48, 4, 96, 24, 4
HEAD = HIDDEN // HEADS


def zigzag(length, size, rank):
    chunks = torch.arange(length).chunk(2 * size)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def summed(tensor, group):
    tensor = tensor.contiguous().clone()
    dist.all_reduce(tensor, group=group)
    return tensor


class Gather(torch.autograd.Function):
    """Joins the members' tensors along the first axis."""

    @staticmethod
    def forward(context, tensor, group):
        context.group = group
        pieces = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(group.size())]
        dist.all_gather(pieces, tensor.contiguous(), group=group)
        return torch.cat(pieces)

    @staticmethod
    def backward(context, gradient):
        group = context.group
        return summed(gradient, group).chunk(group.size())[group.rank()], None


class Sum(torch.autograd.Function):
    """Sums over a group in one pass, and does nothing in the other."""

    @staticmethod
    def forward(context, tensor, group, in_forward):
        context.group = None if in_forward else group
        return summed(tensor, group) if in_forward else tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        return gradient if context.group is None else summed(gradient, context.group), None, None


class Rotary(nn.Module):
    def forward(self, x, positions):
        angles = (positions[:, None] * 100 ** -torch.linspace(0, 1, HEAD // 2))[:, None]
        first, second = x.chunk(2, dim=-1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, groups, bug):
        super().__init__()
        self.groups, self.bug = groups, bug
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN // groups["tp"].size())
        self.rope = Rotary()
        self.proj = nn.Linear(HIDDEN // groups["tp"].size(), HIDDEN, bias=False)

    def forward(self, x):
        tp, cp = self.groups["tp"], self.groups["cp"]
        everyone = [zigzag(SEQUENCE, cp.size(), rank) for rank in range(cp.size())]
        own = everyone[cp.rank()]
        q, k, v = (
            t.unflatten(-1, (-1, HEAD)) for t in self.qkv(Sum.apply(x, tp, False)).chunk(3, -1)
        )
        positions = torch.arange(len(own)) if self.bug == "rope offsets lost" else own
        q, k = self.rope(q, positions), self.rope(k, positions)
        k, v = (Gather.apply(t.transpose(0, 1), cp).permute(1, 2, 0, 3) for t in (k, v))
        visible = own[:, None] >= torch.cat(everyone)
        mixed = functional.scaled_dot_product_attention(q.transpose(1, 2), k, v, visible)
        return Sum.apply(self.proj(mixed.transpose(1, 2).flatten(2)), tp, True)


class Mlp(nn.Module):
    def __init__(self, groups, bug):
        super().__init__()
        self.tp, self.bug = groups["tp"], bug
        self.up = nn.Linear(HIDDEN, 2 * HIDDEN // self.tp.size())
        self.act = nn.GELU()
        self.down = nn.Linear(2 * HIDDEN // self.tp.size(), HIDDEN, bias=False)

    def forward(self, x):
        if self.bug != "backward all-reduce missing":
            x = Sum.apply(x, self.tp, False)
        y = self.down(self.act(self.up(x)))
        return y if self.bug == "all-reduce missing" else Sum.apply(y, self.tp, True)


class Block(nn.Module):
    def __init__(self, groups, bug):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(HIDDEN), Attention(groups, bug)
        self.norm2, self.mlp = nn.LayerNorm(HIDDEN), Mlp(groups, bug)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Gpt(nn.Module):
    """One pipeline stage, whose blocks are numbered from 0. A bug is in the last block only."""

    def __init__(self, groups, bug):
        super().__init__()
        pp = groups["pp"]
        count = LAYERS // pp.size()
        self.numbers = range(pp.rank() * count, (pp.rank() + 1) * count)
        self.embed = nn.Embedding(VOCAB, HIDDEN) if pp.rank() == 0 else None
        self.blocks = nn.ModuleList(
            Block(groups, bug if number == LAYERS - 1 else None) for number in self.numbers
        )
        self.head = nn.Linear(HIDDEN, VOCAB) if pp.rank() == pp.size() - 1 else None

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks:
            x = block(x)
        return self.head(x) if self.head else x


class Alone:
    def size(self):
        return 1

    def rank(self):
        return 0


def load(model, tp):
    """Takes this rank's share of the weights of one whole model."""
    torch.manual_seed(0)
    whole = Gpt(dict.fromkeys(("tp", "cp", "pp"), Alone()), None).state_dict()
    for name, parameter in model.named_parameters():
        words = name.split(".")
        if words[0] == "blocks":
            words[1] = str(model.numbers[int(words[1])])
        weight = whole[".".join(words)]
        if weight.shape != parameter.shape:
            axis = int(words[-2] in ("proj", "down"))
            blocks = weight.chunk(3 if words[-2] == "qkv" else 1)
            weight = torch.cat([block.chunk(tp.size(), axis)[tp.rank()] for block in blocks])
        parameter.data.copy_(weight)


def run_stage(model, pp, tokens, loss_of):
    received = tokens
    if pp.rank() > 0:
        received = torch.empty(*tokens.shape, HIDDEN)
        dist.recv(received, group=pp, group_src=pp.rank() - 1)
        received.requires_grad_()
    output = model(received)
    if pp.rank() == pp.size() - 1:
        loss_of(output).backward()
    else:
        dist.send(output.detach(), group=pp, group_dst=pp.rank() + 1)
        gradient = torch.empty_like(output)
        dist.recv(gradient, group=pp, group_src=pp.rank() + 1)
        output.backward(gradient)
    if pp.rank() > 0:
        dist.send(received.grad, group=pp, group_dst=pp.rank() - 1)


def train(tp=1, cp=1, dp=1, pp=1, bug=None, dtype="float32", average=True, fault=None):
    """With `average`, each rank's loss is a mean and the gradients are averaged. Otherwise sums."""
    dist.init_process_group("gloo")
    names = ("pp", "dp", "cp", "tp")
    mesh = dist.device_mesh.init_device_mesh("cpu", (pp, dp, cp, tp), mesh_dim_names=names)
    groups = {name: mesh.get_group(name) for name in names}
    model = Gpt(groups, bug)
    load(model, groups["tp"])
    model.to(getattr(torch, dtype))
    if fault:
        plant(model, *fault)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    own = zigzag(SEQUENCE, cp, groups["cp"].rank())
    for step in range(2):
        generator = torch.Generator().manual_seed(step)
        batch = torch.randint(VOCAB, (BATCH, SEQUENCE + 1), generator=generator)
        batch = batch.chunk(dp)[groups["dp"].rank()]
        tokens, labels = batch[:, own], batch[:, own + 1]
        if bug == "labels shifted after the split":
            labels = torch.cat([tokens[:, 1:], labels[:, -1:]], dim=1)

        def loss_of(logits, labels=labels):
            loss = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
            return loss if average else loss / (dp * cp)

        run_stage(model, groups["pp"], tokens, loss_of)
        for name, parameter in model.named_parameters():
            if bug == "a gradient not reduced" and name == "blocks.1.norm2.weight":
                continue
            for dimension in ("cp", "dp"):
                dist.all_reduce(parameter.grad, group=groups[dimension])
            if average:
                parameter.grad /= dp if bug == "gradients not divided by cp" else dp * cp
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
