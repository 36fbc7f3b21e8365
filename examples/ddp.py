"""Healthy DDP training, in which rank 2 is slow. With `--norm` it also reduces a gradient norm in each step."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(6):
    time.sleep(0.05 if dist.get_rank() == 2 else 0)
    loss = model(torch.randn(4, 16)).pow(2).mean()
    loss.backward()
    if "--norm" in sys.argv:
        dist.all_reduce(nn.utils.clip_grad_norm_(model.parameters(), 1.0), op=dist.ReduceOp.MAX)
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
