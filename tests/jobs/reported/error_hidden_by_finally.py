"""One rank raises on a bad label, and a barrier in the clean-up keeps the error from ever being printed."""

import torch
import torch.distributed as dist
from torch import nn


def train(labels):
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 3))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for target in labels:
        opt.zero_grad()
        logits = model(torch.randn(4, 8))
        loss = nn.functional.cross_entropy(logits, target)  # CAUSE
        loss.backward()
        opt.step()


dist.init_process_group("gloo")
torch.manual_seed(0)
labels = torch.randint(3, (dist.get_world_size(), 8, 4))
labels[1, 4, 2] = 255
try:
    train(labels[dist.get_rank()])
finally:
    dist.barrier()
    dist.destroy_process_group()
