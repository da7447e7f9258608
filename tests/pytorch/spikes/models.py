"""Networks with few modules and weights, since the recorder's cost is per tensor."""

import torch
from torch import nn
from torch.nn import functional

from tests.pytorch.spikes import data
from tests.pytorch.spikes.cases import LANGUAGES

EXPERTS, HEADS = 4, 2


class Mlp(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.up = nn.Linear(job.width, 2 * job.width)
        self.act = getattr(nn, job.activation)()
        self.down = nn.Linear(2 * job.width, job.width, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Attention(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.qkv = nn.Linear(job.width, 3 * job.width, bias=False)
        self.proj = nn.Linear(job.width, job.width, bias=False)
        self.fused = job.attention == "sdpa"
        self.causal = job.task != "tagging"

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(
                query, key, value, is_causal=self.causal
            )
        else:
            logits = query @ key.mT * key.shape[-1] ** -0.5
            if self.causal:
                logits = logits + torch.full_like(logits, -torch.inf).triu(1)
            mixed = logits.softmax(-1) @ value
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Parameter(torch.randn(width, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(width, width) * width**-0.5)

    def forward(self, x):
        return functional.gelu(x @ self.up) @ self.down


class Experts(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.router = nn.Linear(job.width, EXPERTS)
        self.experts = nn.ModuleList(Expert(job.width) for _ in range(EXPERTS))
        self.top_k = job.top_k
        self.skips_idle = job.wrapper != "fsdp"  # Its ranks must all have the same gradients.

    def forward(self, x):
        tokens = x.flatten(0, -2)
        scores = self.router(tokens).float().softmax(-1)
        gates, choices = scores.topk(self.top_k)
        self.shares = choices.flatten().bincount(minlength=EXPERTS) / choices.numel()
        self.imbalance = EXPERTS * (self.shares * scores.mean(0)).sum()
        result = torch.zeros_like(tokens, dtype=torch.float32)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(choices == number)
            if len(rows) or not self.skips_idle:
                result = result.index_add(0, rows, expert(tokens[rows]) * gates[rows, slots, None])
        return result.view_as(x)


class Block(nn.Module):
    def __init__(self, job, kind):
        super().__init__()
        self.kind = kind
        self.norm = getattr(nn, job.norm)(job.width) if job.norm else None
        self.add_module(kind, {"mlp": Mlp, "attention": Attention, "experts": Experts}[kind](job))
        self.dropout = nn.Dropout(job.dropout) if job.dropout else None

    def forward(self, x):
        change = getattr(self, self.kind)(self.norm(x) if self.norm else x)
        return x + (self.dropout(change) if self.dropout else change)


class Network(nn.Module):
    def __init__(self, job, outputs):
        super().__init__()
        if job.task in LANGUAGES:
            self.stem = nn.Embedding(data.VOCABULARY, job.width)
        else:
            self.stem = nn.Linear(data.FEATURES, job.width)
        self.positions = None
        if "attention" in job.blocks:
            self.positions = nn.Parameter(0.3 * torch.randn(data.LENGTH, job.width))
        self.blocks = nn.ModuleList(Block(job, kind) for kind in job.blocks)
        self.norm = nn.RMSNorm(job.width) if job.final_norm else None
        self.head = nn.Linear(job.width, outputs, bias=False)

    def forward(self, inputs):
        x = self.stem(inputs)
        if self.positions is not None:
            x = x + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x) if self.norm else x)


class Classifier(nn.Module):
    def __init__(self, outputs):
        import transformers

        super().__init__()
        # With dropout, SDPA falls back on a CPU, and `explain` rightly warns of that.
        self.bert = transformers.AutoModel.from_pretrained(
            data.PRETRAINED, add_pooling_layer=False, attn_implementation="eager"
        )
        self.head = nn.Linear(self.bert.config.hidden_size, outputs)

    def forward(self, input_ids):
        return self.head(self.bert(input_ids).last_hidden_state.mean(1))


class Lora(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.lora_a = nn.Parameter(torch.randn(base.in_features, rank) * base.in_features**-0.5)
        self.lora_b = nn.Parameter(torch.zeros(rank, base.out_features))

    def forward(self, x):
        return self.base(x) + x @ self.lora_a @ self.lora_b


def _adapt(part, names):
    part.requires_grad_(False)
    for module in list(part.modules()):
        for name, child in list(module.named_children()):
            if name in names:
                setattr(module, name, Lora(child))


def build(job, outputs):
    if job.task == "pretrained":
        network = Classifier(outputs)
        network.bert.requires_grad_(False)
        layers = network.bert.encoder.layer
        if job.tuning == "lora":
            _adapt(layers[-2:], ("query", "value"))
        else:
            layers[-1].requires_grad_(True)
        return network.train()
    network = Network(job, outputs)
    if job.tuning:
        network.stem.requires_grad_(False)
    if job.tuning == "lora":
        _adapt(network.blocks, ("up", "down", "qkv", "proj"))
    elif job.tuning == "frozen" and job.blocks[1:]:
        network.blocks[0].requires_grad_(False)
    return network
