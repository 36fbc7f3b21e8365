"""One rank catches an out-of-memory error and redoes its batch in smaller pieces, syncing only on the last."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn


def accumulate(model, pieces):
    for index, piece in enumerate(pieces, 1):
        if len(piece) > 16:
            raise torch.OutOfMemoryError("out of memory")
        with contextlib.nullcontext() if index == len(pieces) else model.no_sync():
            (model(piece).pow(2).mean() / len(pieces)).backward()


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
sizes = torch.full((dist.get_world_size(), 8), 12)
sizes[1, 4] = 48
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for size in sizes[rank].tolist():
    batch = torch.randn(size, 8)
    opt.zero_grad()
    try:
        accumulate(model, [batch])
    except torch.OutOfMemoryError:
        accumulate(model, batch.chunk(4))
    opt.step()
dist.barrier()
dist.destroy_process_group()
