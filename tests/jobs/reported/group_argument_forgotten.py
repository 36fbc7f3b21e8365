"""The last pipeline stage averages its loss over the whole world instead of its data-parallel group."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
replicas, _ = dist.new_subgroups(2)
torch.manual_seed(rank)
stage = nn.parallel.DistributedDataParallel(nn.Linear(8, 8), process_group=replicas)
opt = torch.optim.SGD(stage.parameters(), lr=0.1)
for step in range(1, 7):
    opt.zero_grad()
    if rank < 2:
        hidden, grad = stage(torch.randn(4, 8)), torch.empty(4, 8)
        dist.send(hidden.detach(), rank + 2)
        dist.recv(grad, rank + 2)
        hidden.backward(grad)
    else:
        hidden = torch.empty(4, 8)
        dist.recv(hidden, rank - 2)
        loss = stage(hidden.requires_grad_()).pow(2).mean()
        loss.backward()
        dist.send(hidden.grad, rank - 2)
        if step % 4 == 0:  # CAUSE
            total = loss.detach()
            dist.all_reduce(total)  # CAUSE
            print("step", step, total.item() / 2)
    opt.step()
dist.barrier()
dist.destroy_process_group()
