"""ranks: 4. All forward passes come first. The two end stages share a table, and the last reports the loss."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, stages = dist.get_rank(), dist.get_world_size()
# HELPERS
ends = dist.new_group([0, stages - 1])
torch.manual_seed(rank)


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_first, self.is_last = rank == 0, rank == stages - 1
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(1 + rank % 2)))

    def fill(self):
        passes = []
        for _ in range(2):
            x = torch.randn(3, 4)
            if not self.is_first:
                dist.recv(x, rank - 1)  # SYNC 10 ranks 1 2 3
            passes.append((x, self.layers(x.requires_grad_())))
            if not self.is_last:
                dist.send(passes[-1][1].detach(), rank + 1)  # SYNC 10 twice ranks 0 1 2
        return passes

    def drain(self, passes):
        for x, y in reversed(passes):
            if self.is_last:
                y.square().mean().backward()
            else:
                gradient = torch.zeros(3, 4)
                dist.recv(gradient, rank + 1)  # SYNC 10 ranks 0 1 2
                y.backward(gradient)
            if not self.is_first:
                dist.send(x.grad, rank - 1)  # SYNC 10 ranks 1 2 3


stage, table, loss = Stage(), torch.ones(5), torch.zeros(1)
optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
for _step in range(5):
    stage.drain(stage.fill())
    if stage.is_first or stage.is_last:
        dist.all_reduce(table, group=ends)  # SYNC 5 twice ranks 0 3
    optimizer.step()
    optimizer.zero_grad()
    dist.broadcast(loss, stages - 1)  # SYNC 5
dist.destroy_process_group()
