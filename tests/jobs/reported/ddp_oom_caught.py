"""A training loop catches an out-of-memory error and goes on to the next batch."""

import torch
import torch.distributed as dist
from torch import nn


class Encoder(nn.Linear):
    def forward(self, tokens):
        if len(tokens) > 32:  # CAUSE
            raise torch.OutOfMemoryError("out of memory")  # CAUSE
        return super().forward(tokens)


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
lengths = torch.randint(8, 24, (dist.get_world_size(), 10))
lengths[2, 5] = 48
model = nn.parallel.DistributedDataParallel(Encoder(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for length in lengths[rank].tolist():
    opt.zero_grad()
    try:
        loss = model(torch.randn(length, 8)).pow(2).mean()  # CAUSE
    except torch.OutOfMemoryError:  # CAUSE
        continue  # CAUSE
    loss.backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
