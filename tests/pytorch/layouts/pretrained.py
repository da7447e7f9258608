"""One step of a pretrained model, whose outliers and sharp softmaxes random weights lack."""

from pathlib import Path

import torch
import transformers

from tests.pytorch.layouts.hugging_face import sum_products_in_halves

TEXT = Path(__file__).parents[3] / "LICENSE"


def train(name, head, dtype, start, other_kernels=False):
    if other_kernels:
        sum_products_in_halves()
    model = getattr(transformers, head).from_pretrained(name, dtype=getattr(torch, dtype)).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT.read_text()).input_ids
    batch = torch.tensor(tokens[start:][:128]).view(2, -1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    model(input_ids=batch, labels=batch).loss.backward()
    optimizer.step()
