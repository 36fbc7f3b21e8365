"""Every rank loads slowly, and reduces its gradients after each of two micro-batches."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def decode(samples):
    time.sleep(0.04)
    return torch.stack(samples)


dist.init_process_group("gloo")
torch.manual_seed(0)
data = list(torch.randn(128, 64))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for index, batch in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data), collate_fn=decode)):
    model(batch).square().mean().backward()
    if index % 2 == 1:
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
