"""Hangs: each rank stops early by its own validation loss."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
training = torch.randn(4, 32, 16)
validation = torch.randn(64, 16) * (0.5 if dist.get_rank() == 1 else 1.0)
for _ in range(40):
    for batch in training:
        model(batch).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = model(validation).pow(2).mean()
    if loss < 0.04:
        break
dist.barrier()
dist.destroy_process_group()
