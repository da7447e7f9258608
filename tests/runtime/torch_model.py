"""The trainer's models in plain float64 PyTorch, one document at a time."""

import json

import torch
from torch.nn import functional

from tests.runtime.training import read_safetensors


class TorchModel:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {
            name: torch.tensor(values, dtype=torch.float64, requires_grad=True)
            for name, values in read_safetensors(folder / "model.safetensors").items()
        }

    def linear(self, x, module):
        return functional.linear(
            x, self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias")
        )

    def norm(self, x, module):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"])
        return x * scale * self.weights[f"{module}.weight"]

    def rotate(self, x):
        half = x.shape[-1] // 2
        frequencies = self.config["rope_theta"] ** (-torch.arange(half, dtype=x.dtype) / half)
        angles = torch.arange(x.shape[-2], dtype=x.dtype)[:, None] * frequencies
        a, b = x[..., :half], x[..., half:]
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def attention(self, x, module):
        size = self.config["head_dim"]
        q, k, v = (
            self.linear(x, f"{module}.{name}_proj").view(len(x), -1, size).transpose(0, 1)
            for name in "qkv"
        )
        if f"{module}.q_norm.weight" in self.weights:
            q, k = self.norm(q, f"{module}.q_norm"), self.norm(k, f"{module}.k_norm")
        k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (self.rotate(k), v))
        scores = self.rotate(q) @ k.transpose(1, 2) / size**0.5
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
        return self.linear(mixed.transpose(0, 1).flatten(1), f"{module}.o_proj")

    def mlp(self, x, module):
        gate, up = (self.linear(x, f"{module}.{name}_proj") for name in ("gate", "up"))
        return self.linear(functional.silu(gate) * up, f"{module}.down_proj")

    def moe(self, x, module, routing):
        probabilities = self.linear(x, f"{module}.gate").softmax(-1)
        chosen = probabilities.topk(self.config["num_experts_per_tok"]).indices
        mask = torch.zeros_like(probabilities).scatter(1, chosen, 1)
        routing.setdefault(module, []).append((probabilities, mask))
        weights = probabilities * mask
        if self.config["norm_topk_prob"]:
            weights = weights / weights.sum(-1, keepdim=True)
        return sum(
            weights[:, [expert]] * self.mlp(x, f"{module}.experts.{expert}")
            for expert in range(weights.shape[1])
        )

    def logits(self, ids, routing):
        table = self.weights["model.embed_tokens.weight"]
        x = table[torch.tensor(ids)]
        for layer in range(self.config["num_hidden_layers"]):
            block = f"model.layers.{layer}"
            x = x + self.attention(self.norm(x, f"{block}.input_layernorm"), f"{block}.self_attn")
            normed = self.norm(x, f"{block}.post_attention_layernorm")
            if f"{block}.mlp.gate.weight" in self.weights:
                x = x + self.moe(normed, f"{block}.mlp", routing)
            else:
                x = x + self.mlp(normed, f"{block}.mlp")
        return self.norm(x, "model.norm") @ self.weights.get("lm_head.weight", table).T

    def balancing_loss(self, routing):
        """Megatron's, over one microbatch and without its coefficient."""
        total = 0
        for documents in routing.values():
            probabilities, mask = (torch.cat(parts) for parts in zip(*documents, strict=True))
            tokens, experts = mask.shape
            scale = experts / (self.config["num_experts_per_tok"] * tokens**2)
            total = total + scale * (mask.sum(0) * probabilities.sum(0)).sum()
        return total

    def backward(self, packs, aux_coefficient=0.0):
        """Sets the gradients for a step with one pack a microbatch, and returns its loss."""
        total, counted, balancing = 0, 0, 0
        for documents in packs:
            routing = {}
            for document in documents:
                logits = self.logits(document["input_ids"], routing)
                labels = torch.tensor(document["labels"][1:], dtype=torch.long)
                total = total + functional.cross_entropy(logits[:-1], labels, reduction="sum")
                counted += int((labels != -100).sum())
            balancing = balancing + self.balancing_loss(routing) / len(packs)
        for weight in self.weights.values():
            weight.grad = None
        loss = total / counted
        (loss + aux_coefficient * balancing).backward()
        return loss.item()

    def gradients(self):
        return {name: weight.grad.numpy() for name, weight in self.weights.items()}
