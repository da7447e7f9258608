"""A PyTorch job whose second layer launches a kernel with a bad `grid`, or a bad `address`."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def double_rows(values, stride):
    row = values + tl.program_id(1).to(tl.int64) * stride
    tl.store(row, tl.load(row) * 2)


class Doubling(torch.nn.Module):
    def forward(self, x):
        rows, stride = (x.numel(), 1) if sys.argv[1] == "grid" else (2, 1 << 40)
        double_rows[(1, rows)](x, stride)
        return x


model = torch.nn.Sequential(torch.nn.Linear(8, 1), Doubling()).cuda()
model(torch.ones(70000, 8, device="cuda")).sum().item()
