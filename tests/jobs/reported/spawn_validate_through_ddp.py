"""Rank 0 of a spawned job validates through the DDP wrapper, whose forward broadcasts the BatchNorm buffers."""

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn


@torch.no_grad()
def validate(net):
    net.eval()
    return net(torch.ones(4, 8)).abs().mean().item()  # CAUSE


def work(rank, world):
    dist.init_process_group("gloo", rank=rank, world_size=world)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        model.train()
        for batch in torch.randn(3, 4, 8):
            opt.zero_grad()
            model(batch).pow(2).mean().backward()
            opt.step()
        if rank == 0:  # CAUSE
            print("epoch", epoch, validate(model))  # CAUSE
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(work, args=(3,), nprocs=3)
