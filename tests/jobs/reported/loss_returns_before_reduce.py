"""A detection loss returns early on a batch without objects, before it all-reduces its normaliser."""

import torch
import torch.distributed as dist
from torch import nn


def box_loss(boxes, positive):
    count = positive.sum().float()
    if count == 0:  # CAUSE
        return boxes.sum() * 0  # CAUSE
    dist.all_reduce(count)
    return boxes[positive].abs().sum() / count.clamp(min=1)


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
positives = torch.ones(dist.get_world_size(), 6, 5, dtype=torch.bool)
positives[3, 3] = False
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step, positive in enumerate(positives[rank]):
    opt.zero_grad()
    loss = box_loss(model(torch.randn(5, 8)), positive)
    loss.backward()
    opt.step()
    if rank == 0:
        print("step", step, loss.item())
dist.barrier()
dist.destroy_process_group()
