"""A PyTorch job whose second layer launches a kernel with a grid that no GPU accepts."""

import torch
import triton
import triton.language as tl


@triton.jit
def double_rows(values):
    row = values + tl.program_id(1)
    tl.store(row, tl.load(row) * 2)


class Doubling(torch.nn.Module):
    def forward(self, x):
        double_rows[(1, x.numel())](x)
        return x


model = torch.nn.Sequential(torch.nn.Linear(8, 1), Doubling()).cuda()
model(torch.ones(70000, 8, device="cuda")).sum().item()
