"""One worker leaves after the first phase, and the others build a smaller default group with new rank numbers."""

import torch
import torch.distributed as dist
from torch import nn


def train(net, steps):
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(steps, 4, 8):
        opt.zero_grad()
        model(batch).pow(2).mean().backward()
        opt.step()


store, rank, world = next(dist.rendezvous("env://"))
torch.manual_seed(rank)
net = nn.Linear(8, 1)
for phase, members in enumerate([list(range(world)), [0, *range(2, world)]]):
    if rank not in members:
        break
    phase_store = dist.PrefixStore(f"phase{phase}", store)
    dist.init_process_group("gloo", store=phase_store, rank=members.index(rank), world_size=len(members))
    train(net, 3 + 2 * phase)
    dist.barrier()
    dist.destroy_process_group()
