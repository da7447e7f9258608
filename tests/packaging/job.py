"""A user's program, unaware of Rankscope. Its argument scales the last layer's input."""

import json
import sys
from pathlib import Path

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Tanh(), torch.nn.Linear(16, 50))
model[1].forward = lambda x: x.tanh() * float(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    tokens = torch.randint(50, (4, 8))
    torch.nn.functional.cross_entropy(model(tokens).mT, tokens).backward()
    optimizer.step()
    optimizer.zero_grad()

mappings = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
print(json.dumps(sorted({fields[5] for fields in mappings if len(fields) == 6})))
