"""A top-1 mixture of experts."""

import torch
import torch.distributed as dist
from torch import nn


class Moe(nn.Module):
    def __init__(self, width, n_experts):
        super().__init__()
        self.router = nn.Linear(width, n_experts, bias=False)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(n_experts))

    def forward(self, tokens):
        gate, choice = self.router(tokens).softmax(-1).max(-1)
        load = choice.bincount(minlength=len(self.experts)).tolist()
        busy = [e for e, n in enumerate(load) if n > 0]
        out = torch.zeros_like(tokens)
        for e in busy:
            rows = (choice == e).nonzero().flatten()
            out = out.index_add(0, rows, gate[rows, None] * self.experts[e](tokens[rows]))
        return out


def run(steps):
    torch.manual_seed(11 + dist.get_rank())
    moe = nn.parallel.DistributedDataParallel(Moe(6, 3))
    opt = torch.optim.RMSprop(moe.parameters(), lr=1e-3)
    while (steps := steps - 1) >= 0:
        tokens = torch.randn(48, 6)
        opt.zero_grad()
        nn.functional.smooth_l1_loss(moe(tokens), tokens.flip(1)).backward()
        opt.step()


dist.init_process_group("gloo")
run(5)
dist.barrier()
dist.destroy_process_group()
