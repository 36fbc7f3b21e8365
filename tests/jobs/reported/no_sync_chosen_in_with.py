"""A conditional expression picks no_sync by the rank's own batch size."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Linear(5, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    batch = torch.randn(1 if (rank, step) == (2, 4) else 6, 5)
    guard = model.no_sync if len(batch) < 2 else nullcontext  # CAUSE
    with guard():  # CAUSE
        model(batch).abs().mean().backward()
    if len(batch) >= 2:
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
