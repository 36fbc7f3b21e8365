"""Hangs at the end: one rank skipped the step in which its loss was not a number."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = torch.randn(12, 4, 16)
if dist.get_rank() == 2:
    batches[4, 0, 0] = torch.nan
for batch in batches:
    loss = model(batch).pow(2).mean()
    if loss.isnan():
        continue
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
