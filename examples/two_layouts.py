"""Trains on the same 16 samples a step, alone or under DDP. With several ranks, its gradients are too small."""

import os

import torch
import torch.distributed as dist
from torch import nn

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
if world > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for batch in torch.randn(4, 16, 8):
    own = batch.chunk(world)[rank]
    loss = (model(own) - own.sum(1, keepdim=True)).square().mean()
    (loss / world).backward()
    optimizer.step()
    optimizer.zero_grad()
