"""ranks: 3. No two stages run the same code, and their tensors have different sizes."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
# HELPERS
layer = nn.Linear(*[(4, 8), (8, 6), (6, 1)][rank])
optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)


def encode():
    hidden, gradient = layer(torch.randn(2, 4)), torch.zeros(2, 8)
    dist.send(hidden.detach(), 1)  # SYNC 12 ranks 0
    dist.recv(gradient, 1)  # SYNC 12 ranks 0
    hidden.backward(gradient)


def transform():
    x, gradient = torch.zeros(2, 8), torch.zeros(2, 6)
    dist.recv(x, 0)  # SYNC 12 ranks 1
    hidden = layer(x.requires_grad_())
    dist.send(hidden.detach(), 2)  # SYNC 12 ranks 1
    dist.recv(gradient, 2)  # SYNC 12 ranks 1
    hidden.backward(gradient)
    dist.send(x.grad, 0)  # SYNC 12 ranks 1


def score():
    x = torch.zeros(2, 6)
    dist.recv(x, 1)  # SYNC 12 ranks 2
    layer(x.requires_grad_()).square().mean().backward()
    dist.send(x.grad, 1)  # SYNC 12 ranks 2


for _step in range(6):
    for _ in range(2):
        [encode, transform, score][rank]()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()  # SYNC 6 twice
dist.destroy_process_group()
