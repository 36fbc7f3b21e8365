"""ranks: 3. Each stage warms up for another number of micro-batches, and then alternates."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, stages = dist.get_rank(), dist.get_world_size()
# HELPERS
layer = nn.Linear(6, 6)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
waiting, sending = [], []


def forward():
    x = torch.randn(2, 6)
    if rank > 0:
        dist.recv(x, rank - 1)  # SYNC 20 ranks 1 2
    y = layer(x.requires_grad_())
    waiting.append((x, y))
    if rank < stages - 1:
        sending.append(dist.isend(y.detach(), rank + 1))  # SYNC 20 ranks 0 1


def backward():
    x, y = waiting.pop(0)
    gradient = torch.ones_like(y)
    if rank < stages - 1:
        dist.recv(gradient, rank + 1)  # SYNC 20 ranks 0 1
    y.backward(gradient)
    if rank > 0:
        sending.append(dist.isend(x.grad, rank - 1))  # SYNC 20 ranks 1 2


for _step in range(5):
    warm_up = stages - 1 - rank
    for _ in range(warm_up):
        forward()
    for _ in range(4 - warm_up):
        forward()
        backward()
    for _ in range(warm_up):
        backward()
    while sending:
        sending.pop().wait()
    square = layer.weight.grad.square().sum()
    dist.all_reduce(square)  # SYNC 5 twice
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
